"""The `upswing` command. Each subcommand is a function from arguments to an exit code, imported only when run."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

from upswing import __version__
from upswing.base.errors import GuardError, UpswingError, UpswingWarning
from upswing.base.progress import notice

COMMANDS = {  # Where each is in this package, and what it does.
    "train": ("train:train", "Train an agent."),
    "eval": ("agent:evaluate", "Play episodes with a trained agent and report its returns."),
    "match": ("agent:match", "Play two agents against each other."),
    "play": ("agent:play", "Play a game against a trained agent."),
    "resume": ("train:resume", "Go on with a run that stopped."),
    "sweep": ("sweep:main", "Search for good settings, and confirm them on fresh seeds."),
    "compare": ("results:compare", "Compare groups of runs, with confidence intervals."),
    "record": ("agent:record", "Write a trained agent's episodes as a Minari dataset."),
    "plot": ("results:plot", "Draw the learning curves of one run or several."),
    "export": ("agent:export", "Write a trained agent as an ONNX file."),
    "doctor": ("doctor:main", "Name the cause of a fault in your own training script or env."),
    "text": ("text:main", "Tune a language model, or train a small text generator."),
    "prompts": ("prompts:main", "Learn which examples to put in a prompt."),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Bad input gives exit code 2, and a run that a guard stopped gives 1."""
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help"):
        print(_usage())
        return 0
    if command == "--version":
        print(f"upswing {__version__}")
        return 0
    if command not in COMMANDS:
        notice(f"error: {command!r} is not a command. Choose from: {', '.join(COMMANDS)}.")
        return 2

    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="backslashreplace")  # Users' text may not fit the output's encoding.
    show_others = warnings.showwarning

    def show(message: Any, category: type[Warning], *place: Any, **more: Any) -> None:
        if issubclass(category, UpswingWarning):
            notice(f"warning: {message}")
        else:
            show_others(message, category, *place, **more)

    warnings.showwarning = show
    try:
        function, _ = COMMANDS[command]
        try:
            return int(resolve_name(f"upswing.cli.{function}")(rest))
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        if _output_is_read():
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again on exit.
        return 141
    except UpswingError as error:
        notice(f"error: {error}")
        return 1 if isinstance(error, GuardError) else 2
    except KeyboardInterrupt:
        notice("Interrupted.")
        return 130
    finally:
        warnings.showwarning = show_others


def _output_is_read() -> bool:
    """False once its reader has left, as `head` does."""
    try:
        print(flush=True)
    except BrokenPipeError:
        return False
    return True


def _usage() -> str:
    commands = "\n".join(f"  {name:<9}{summary}" for name, (_, summary) in COMMANDS.items())
    return f"usage: upswing COMMAND [OPTIONS]\n\n{commands}\n\nSee a command's options with: upswing COMMAND --help"
