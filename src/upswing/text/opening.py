"""Opening and resuming a saved run, be it a small generator's or a tuned language model's."""

from os import PathLike
from typing import Any

import torch

from upswing.base.errors import ConfigError
from upswing.engines.choice import usable_device
from upswing.runs.folder import RunFolder
from upswing.runs.loop import Callback
from upswing.text import fitting, saving
from upswing.text.tuning import running


def open_run(run_dir: str | PathLike[str]) -> RunFolder:
    run = RunFolder.open(run_dir)
    return run if run.kind == running.KIND else RunFolder.open(run_dir, saving.KIND)


def load(run_dir: str | PathLike[str], *, device: str | torch.device = "cpu", checkpoint: str = "last") -> Any:
    """The `Generator` or `TunedModel` of a run, finished or not: its newest, or a `checkpoint` like `last-000005`."""
    run = open_run(run_dir)
    run.require_among(["last"], checkpoint)
    return (running.load if run.kind == running.KIND else saving.load_generator)(run, usable_device(device), checkpoint)


def resume(
    run_dir: str | PathLike[str],
    *,
    reward: Any = None,
    rounds: int | None = None,
    steps: int | None = None,
    data: Any = None,
    device: str | torch.device | None = None,
    progress: bool = True,
    callback: Callback | None = None,
) -> Any:
    """Go on from a run's newest checkpoint, to the weights that it would have reached uninterrupted.

    `rounds` is a small generator's new total, and `steps` a tuned model's. A run saves no code, so one whose `reward`
    had functions needs them again. `data` is the text or the prompts again, if the run has lost its copy.
    """
    run = open_run(run_dir)
    is_tuning = run.kind == running.KIND
    if (rounds if is_tuning else steps) is not None:
        raise ConfigError(f"{run.path} counts {'steps, not rounds' if is_tuning else 'rounds, not steps'}.")
    shared = {"reward": reward, "device": device, "progress": progress, "callback": callback}
    run.claim()
    try:
        if is_tuning:
            return running.resume(run, prompts=data, steps=steps, **shared)
        return fitting.resume_generator(run, text=data, rounds=rounds, **shared)
    finally:
        run.release()
