"""`upswing sweep`."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from tyro.conf import Positional

from upswing.base.progress import format_number
from upswing.base.settings import option
from upswing.cli.flags import names_in, parse, print_json, required
from upswing.cli.train import gather
from upswing.runs.folder import RunFolder
from upswing.runs.json_values import encode
from upswing.training.settings import trusting_flags
from upswing.training.sweeps.sweep import BEST, PICTURE, SweepResult, SweepSettings, listed, resume_sweep, run_sweep

DESCRIPTION = (
    "Search for good settings, confirm the best on fresh seeds, and write them to best.toml. It takes the flags of "
    "upswing train, and a setting that is given is held fixed. The same command goes on with a sweep that stopped."
)


@dataclass(frozen=True)
class Resume:
    """Go on with a sweep that stopped."""

    run: Positional[str] = required("The sweep's folder.")
    json: bool = option(False, "End with the result as one line of JSON.")


def main(arguments: Sequence[str]) -> int:
    given = gather("upswing sweep", DESCRIPTION, arguments, SweepSettings)
    result = run_sweep(given, names_in(arguments))
    if given.get("json"):
        _print_as_json(result)
    else:
        _print_report(result)
    return 0


def resume(arguments: Sequence[str]) -> int:
    """For `upswing resume`."""
    (flags,) = parse("upswing resume", Resume.__doc__ or "", arguments, Resume)
    with RunFolder.open(flags.run) as run:
        (_print_as_json if flags.json else _print_report)(resume_sweep(run))
    return 0


def _counts(result: SweepResult) -> dict[str, int]:
    states = [line["state"] for line in result.trials]
    return {state: states.count(state) for state in ("complete", "pruned", "failed")}


def _print_as_json(result: SweepResult) -> None:
    folder, _, trials, finalists, best = result
    rows = [
        {"trial": each.trial, "mean": each.mean, "scores": each.scores, "in_search": each.found} for each in finalists
    ]
    winner = {"trial": finalists[0].trial, "mean": finalists[0].mean, "settings": encode(best)}
    files = {"run_dir": str(folder), "config": str(folder / BEST), "picture": str(folder / PICTURE)}
    print_json({**winner, "finalists": rows, "trials": len(trials), **_counts(result), **files})


def _print_report(result: SweepResult) -> None:
    folder, start, trials, finalists, best = result
    print(f"{len(trials)} trials: {', '.join(f'{count} {state}' for state, count in _counts(result).items())}.")
    if failed := [line for line in trials if line["state"] == "failed"]:
        print(f"Trial {failed[0]['trial']} was the first to fail: {failed[0]['error']}")
    print(f"\n{'':<12}{'in search':>10}{'fresh mean':>12}   each fresh seed")
    for each in finalists:
        found = "" if each.found is None else format_number(each.found)
        print(f"{each.name:<12}{found:>10}{listed([each.mean]):>12}   {listed(each.scores)}")
    print(f"\nBest ({finalists[0].name}): {', '.join(f'{name} = {value}' for name, value in best.items())}")
    print(f"Picture: {folder / PICTURE}")
    again = ["upswing", "train", "--config", str(folder / BEST), *trusting_flags(start)]
    print(f"Train it with: {shlex.join(again)}")
