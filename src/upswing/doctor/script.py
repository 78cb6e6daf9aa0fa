"""Runs a script as `python SCRIPT ARGS` would, under the doctor's watch."""

import os
import runpy
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from upswing.base.errors import DataError
from upswing.base.sites import RELAY
from upswing.doctor.report import Report
from upswing.doctor.watching import watch

OWN_FOLDER = str(Path(__file__).parent)


@dataclass(frozen=True)
class ScriptOutcome:
    report: Report
    ending: Literal["finished", "crashed", "interrupted"]


def run_script(
    path: Path, arguments: Sequence[str] = (), *, updates: int | None = None, throughout: bool = False
) -> ScriptOutcome:
    """Run the script. If it crashes, its traceback goes to standard error."""
    if not path.is_file() or not os.access(path, os.R_OK):
        raise DataError(f"Cannot read the script {path}. Check the path.")
    if path.suffix == ".ipynb":
        raise DataError(f"{path} is a notebook. In its cell, write: with upswing.doctor.watch() as report:")
    file, watching = str(path.absolute()), watch(updates=updates, throughout=throughout)
    report = None
    try:
        with _as_main(file, arguments), watching as report:
            runpy.run_path(file, run_name="__main__")
    except BaseException as error:
        if report is None:
            raise
        if not isinstance(error, SystemExit):
            _print_traceback(error, report)
            return ScriptOutcome(report, "interrupted" if isinstance(error, KeyboardInterrupt) else "crashed")
        if error.code:
            report.notes.append(f"The script's exit with {error.code!r} is unexplained: it chose to stop.")
            return ScriptOutcome(report, "crashed")
    assert report is not None
    return ScriptOutcome(report, "finished")


@contextmanager
def _as_main(file: str, arguments: Sequence[str]) -> Iterator[None]:
    """The script's own arguments and folder. Being told to terminate counts as an interruption."""
    argv, search_path, folder = sys.argv, sys.path[:], Path.cwd()
    on_main_thread = threading.current_thread() is threading.main_thread()
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler) if on_main_thread else None
    sys.argv = [file, *arguments]
    sys.path.insert(0, str(Path(file).resolve().parent))
    try:
        yield
    finally:
        sys.argv, sys.path[:] = argv, search_path
        os.chdir(folder)
        if handler is not None:
            signal.signal(signal.SIGTERM, handler)


def _print_traceback(error: BaseException, report: Report) -> None:
    """The traceback that Python would have printed: without the doctor's frames, or its note."""
    shown = traceback.TracebackException.from_exception(error)
    shown.__notes__ = [note for note in getattr(error, "__notes__", ()) if note.strip() != str(report)]
    part: traceback.TracebackException | None = shown
    while part is not None:
        part.stack[:] = _without_our_frames(part.stack)
        part = part.__cause__ or part.__context__
    sys.stdout.flush()
    print("".join(shown.format()), end="", file=sys.stderr, flush=True)


def _without_our_frames(stack: traceback.StackSummary) -> list[traceback.FrameSummary]:
    kept: list[traceback.FrameSummary] = []
    for frame in stack:
        if frame.name == "handle_torch_function":
            kept.pop()  # The function that handed over to the tracer is entered again below.
        elif frame.name != RELAY and not frame.filename.startswith((OWN_FOLDER, "<frozen runpy>")):
            kept.append(frame)
    return kept
