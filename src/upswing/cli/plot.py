"""`upswing plot`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from upswing.base.settings import option, validate
from upswing.cli.flags import parse, print_json, required
from upswing.runs.plots import PICTURE, plot

DESCRIPTION = "Draw learning curves and health metrics. Runs that differ only in their seed share a line and a band."


@dataclass(frozen=True)
class Command:
    runs: Annotated[tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(metavar="RUN...")] = required(
        "Run folders, or folders of runs."
    )
    out: str | None = option(None, "A .png or .svg file; by default curves.png, in the folder if only one is given.")
    metrics: tuple[str, ...] | None = option(None, "The metrics to draw, in place of the usual ones.")
    json: bool = option(False, "Print the picture's path as one line of JSON.")

    def __post_init__(self) -> None:
        validate(self)


def main(arguments: Sequence[str]) -> int:
    (options,) = parse("upswing plot", DESCRIPTION, arguments, Command)
    out = options.out or Path(options.runs[0] if len(options.runs) == 1 else "", PICTURE)
    path = plot(options.runs, out, metrics=options.metrics)
    if options.json:
        print_json({"picture": str(path)})
    else:
        print(path)
    return 0
