"""`upswing doctor`: run a script under watch, or check an env.

It runs in users' own environments, so it imports nothing but torch and the standard library.
"""

import argparse
import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

from upswing.base.errors import ConfigError
from upswing.base.settings import checked

DESCRIPTION = "Run an unmodified PyTorch script and name the cause of its faults, or check an env."
EXITS = "Exits with 0 if nothing was found, 1 with findings, 2 on bad input, 3 after an unexplained crash."
EXIT_CODES = {"finished": 0, "crashed": 3, "interrupted": 130}


def main(arguments: Sequence[str]) -> int:
    options = _parser().parse_args(arguments)
    command = options.script[1:] if options.script[:1] == ["--"] else options.script
    if bool(command) == (options.env is not None):
        raise ConfigError("Give one thing to examine: upswing doctor SCRIPT.py, or upswing doctor --env ENV.")
    updates = checked("--updates", options.updates, int | None, at_least=1)
    if options.report is not None:
        _require_writable(options.report)

    if command:
        from upswing.doctor.script import run_script

        outcome = run_script(Path(command[0]), command[1:], updates=updates, throughout=options.throughout)
        report, ending = outcome.report, outcome.ending
    else:
        from upswing.doctor import check_env

        report, ending = check_env(options.env), "finished"

    result = dataclasses.asdict(report)
    print(f"\n{report}", flush=True)
    if options.report is not None:
        options.report.write_text(json.dumps(result["findings"], indent=2) + "\n", encoding="utf-8")
    if options.json:
        print(json.dumps({**result, "ending": ending}))
    return 1 if report.findings else EXIT_CODES[ending]


def _parser() -> argparse.ArgumentParser:
    usage = "upswing doctor [OPTIONS] SCRIPT.py [ARGS]"
    parser = argparse.ArgumentParser("upswing doctor", usage, DESCRIPTION, EXITS, allow_abbrev=False)
    add = parser.add_argument
    add("script", nargs=argparse.REMAINDER, help="The script. All that follows it is the script's own.")
    add("--env", help="Check this env instead of a script: a Gymnasium id, or module:callable.")
    add("--updates", type=int, metavar="N", help="Stop the script after this many optimizer steps.")
    add("--throughout", action="store_true", help="Never stand back: two to four times the time of a plain run.")
    add("--report", type=Path, metavar="FILE", help="Also write the findings to this file, as JSON.")
    add("--json", action=argparse.BooleanOptionalAction, help="End the output with the report as one line of JSON.")
    return parser


def _require_writable(path: Path) -> None:
    """Refuse now what would lose the report after a long run, or overwrite a script."""
    if path.suffix == ".py":
        raise ConfigError(f"--report would overwrite {path}. Use: upswing doctor --report FILE.json SCRIPT.py")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        existed = path.exists()
        path.open("a").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise ConfigError(f"Cannot write the report to {path}: {error.strerror}. Choose another path.") from None
