"""`upswing doctor`: run a script under watch, or check an env."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from upswing.base.errors import ConfigError
from upswing.cli.flags import parse, print_json
from upswing.config.fields import option

DESCRIPTION = """Run an unmodified PyTorch script and name the cause of its faults, or check an env.

Usage: upswing doctor [OPTIONS] SCRIPT.py [ARGS]. All that follows the script is the script's own.

Exits with 0 if nothing was found, 1 with findings, 2 on bad input, 3 after an unexplained crash."""
EXIT_CODES = {"finished": 0, "crashed": 3, "interrupted": 130}


@dataclass(frozen=True)
class Options:
    env: str | None = option(None, "Check this env instead of a script: a Gymnasium id, or module:callable.")
    updates: int | None = option(None, "Stop the script after this many optimizer steps.")
    report: Path | None = option(None, "Also write the findings to this file, as JSON.")
    json: bool = option(False, "End the output with the findings as one line of JSON.")


def main(arguments: Sequence[str]) -> int:
    flags, command = _split(arguments)
    (options,) = parse("upswing doctor", DESCRIPTION, flags, Options())
    if bool(command) == (options.env is not None):
        raise ConfigError("Give one thing to examine: upswing doctor SCRIPT.py, or upswing doctor --env ENV.")
    if options.report is not None:
        _require_writable(options.report)

    if command:
        from upswing.doctor.script import run_script

        outcome = run_script(Path(command[0]), command[1:], updates=options.updates)
        report, ending = outcome.report, outcome.ending
    else:
        from upswing.doctor import check_env

        report, ending = check_env(options.env), "finished"

    findings = [dataclasses.asdict(finding) for finding in report.findings]
    print(f"\n{report}", flush=True)
    if options.report is not None:
        options.report.write_text(json.dumps(findings, indent=2) + "\n", encoding="utf-8")
    if options.json:
        print_json({"findings": findings, "notes": report.notes, "ending": ending})
    return 1 if findings else EXIT_CODES[ending]


def _split(arguments: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """Our flags, and the script with its arguments."""
    place = 0
    while place < len(arguments) and arguments[place].startswith("-"):
        if arguments[place] == "--":
            return arguments[:place], arguments[place + 1 :]
        place += 2 if arguments[place] in ("--env", "--updates", "--report") else 1
    return arguments[:place], arguments[place:]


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
