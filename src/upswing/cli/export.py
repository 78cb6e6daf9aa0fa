"""`upswing export`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import tyro

from upswing.base.settings import option, validate
from upswing.cli.flags import parse, print_json, required

DESCRIPTION = "Write a trained agent as one ONNX file: raw observations in, the env's actions out."


@dataclass(frozen=True)
class Command:
    run: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="RUN")] = required("The run folder.")
    out: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="OUT.onnx")] = required("The file to write.")
    checkpoint: str = option("last", "Which checkpoint to export.")
    mask: bool = option(False, "Take an action mask even though the env gave none in training.")
    greedy: tyro.conf.DisallowNone[bool | None] = option(
        None, "Take the most likely action, rather than drawing one; by default unless it was trained in a contest."
    )
    policy: str | None = option(None, "Which policy, if the run has several.")
    player: str | None = option(None, "Whose moves to make, if a game's policy tells its players apart.")
    json: bool = option(False, "Print the model's inputs and outputs as one line of JSON.")

    def __post_init__(self) -> None:
        validate(self)


def main(arguments: Sequence[str]) -> int:
    (options,) = parse("upswing export", DESCRIPTION, arguments, Command)

    from upswing.export import export_onnx

    which = {"checkpoint": options.checkpoint, "policy": options.policy, "player": options.player}
    ports = export_onnx(options.run, options.out, mask=options.mask or None, greedy=options.greedy, **which)
    if options.json:
        print_json({"path": options.out, **ports})
        return 0
    print(f"Wrote {options.out}.")
    for side, described in ports.items():
        print(f"{side}:", *(f"  {name:<16} {form}" for name, form in described.items()), sep="\n")
    return 0
