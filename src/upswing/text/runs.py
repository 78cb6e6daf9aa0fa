"""Opening, resuming and sampling from a saved run, be it a small generator's or a tuned language model's."""

from os import PathLike
from typing import Any

import torch

from upswing.base.errors import ConfigError
from upswing.engines.choice import usable_device
from upswing.runs.folder import RunFolder
from upswing.runs.lifecycle import reopen
from upswing.runs.loop import Callback
from upswing.text.seqgan import fitting as seqgan
from upswing.text.tuning import fitting as tuning
from upswing.text.tuning.tuned import TunedModel


def load(run_dir: str | PathLike[str], *, device: str | torch.device = "cpu", checkpoint: str = "last") -> Any:
    """The `Generator` or `TunedModel` of a run, finished or not: its newest, or a `checkpoint` like `last-000005`."""
    run = RunFolder.open(run_dir, seqgan.KIND, tuning.KIND)
    run.require_among(["last"], checkpoint)
    system = tuning if run.kind == tuning.KIND else seqgan
    return system.load(run, usable_device(device), checkpoint)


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
    shared: dict[str, Any] = {"reward": reward, "device": device, "progress": progress, "callback": callback}
    with reopen(run_dir, seqgan.KIND, tuning.KIND) as run:
        if run.kind == tuning.KIND:
            if rounds is not None:
                raise ConfigError(f"{run.path} counts steps, not rounds.")
            return tuning.resume(run, prompts=data, steps=steps, **shared)
        if steps is not None:
            raise ConfigError(f"{run.path} counts rounds, not steps.")
        return seqgan.resume(run, text=data, rounds=rounds, **shared)


def sample(
    run_dir: str,
    *,
    n: int,
    prefix: str,
    temperature: float | None,
    top_k: int | None,
    max_new_tokens: int | None,
    pretrained: bool,
    adversarial: bool,
    seed: int | None,
    device: str,
) -> list[str]:
    """What `upswing text sample` prints. A flag that is for the other kind of run is refused."""
    saved = load(run_dir, device=device)
    if isinstance(saved, TunedModel):
        for flag, value in {"--top-k": top_k, "--pretrained": pretrained, "--adversarial": adversarial}.items():
            if value:
                raise ConfigError(f"{flag} is for a small generator, and {run_dir} holds none.")
        return saved.sample(prefix, n, max_new_tokens=max_new_tokens, temperature=temperature, seed=seed)
    if max_new_tokens:
        raise ConfigError(f"--max-new-tokens is for a tuned language model, and {run_dir} holds none.")
    if pretrained and adversarial:
        raise ConfigError("Give --pretrained or --adversarial, not both.")
    if pretrained:
        generator = saved.pretrained
    elif adversarial:
        generator = saved.adversarial
    else:
        generator = saved.recommended
    temperature = 1.0 if temperature is None else temperature
    return generator.sample(n, temperature=temperature, top_k=top_k, prefix=prefix, seed=seed)
