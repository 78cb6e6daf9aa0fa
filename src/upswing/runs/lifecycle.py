"""How every kind of run is created and resumed: an agent's, a generator's, a tuned model's, a selector's, a sweep's.

    check_new(run_dir)                        with reopen(run_dir, kind) as run:
    ...read the inputs, build `training`...       ...read `run.config`, build `training`...
    with create(run_dir, kind, config) as run:    restore(run, training)
        Loop(training, run).run(...)              Loop(training, run).run(...)

Inside either block this process is the run's only writer.
"""

import secrets
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from os import PathLike
from typing import Any, Protocol

from upswing.base.errors import ConfigError, UpswingError
from upswing.base.progress import notice
from upswing.base.settings import checked
from upswing.runs.folder import CONFIG, RunFolder, require_unused
from upswing.runs.metrics import require_tensorboard
from upswing.runs.storage import DamagedError

RunDir = str | PathLike[str]


class Resumable(Protocol):
    def load_state(self, state: Mapping[str, Any]) -> None: ...


def seed_or_drawn(seed: int | None) -> int:
    """A run records its seed, so one that is drawn here can be repeated too."""
    return checked("seed", secrets.randbits(31) if seed is None else seed, int, at_least=0)


def check_new(run_dir: RunDir | None, *, tensorboard: bool = False) -> None:
    """Refuse, before any slow work, what would keep the run from being saved."""
    if run_dir is not None:
        require_unused(run_dir)
    if checked("tensorboard", tensorboard, bool):
        require_tensorboard()
        if run_dir is None:
            raise ConfigError("tensorboard needs a run_dir to write into.")


def create(
    run_dir: RunDir | None,
    kind: str,
    config: Mapping[str, Any],
    checkpoints: Mapping[str, Mapping[str, Any]] | None = None,
) -> AbstractContextManager[RunFolder | None]:
    """A new run with the first checkpoint of each series in `checkpoints`, or None if there is no `run_dir`."""
    return nullcontext() if run_dir is None else RunFolder.create(run_dir, kind, config, checkpoints)


def reopen(run_dir: RunDir, *kinds: str) -> RunFolder:
    """A run of one of these `kinds`, claimed, with its config as its last writer left it."""
    run = RunFolder.open(run_dir, *kinds)
    if run.config.get("tensorboard"):
        require_tensorboard()
    run.claim()
    run.config = RunFolder.open(run_dir).config
    return run


def restore(run: RunFolder, training: Resumable, *, announce: bool = True) -> bool:
    """Put `training` as it was at the run's last checkpoint. False if there is none, and it starts again."""
    if (state := run.load_to_resume()) is None:
        if announce or any(run.each_metrics()):
            notice(f"{run.path} stopped before its first checkpoint, so it starts again from the beginning.")
        return False
    with blaming_config(run):
        training.load_state(state)
    return True


@contextmanager
def blaming_config(run: RunFolder) -> Iterator[None]:
    """Checkpoints have checksums and the config has none, so where they do not fit, the config is at fault."""
    try:
        yield
    except UpswingError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        cause = textwrap.shorten(repr(error), 150)
        raise DamagedError(
            f"{run.path / CONFIG} is damaged, or does not fit the run's checkpoints ({cause}). "
            "If it was edited, undo the edit."
        ) from error
