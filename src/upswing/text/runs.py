"""Opening, resuming, evaluating and sampling from a saved run, be it a small generator's or a tuned model's."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from upswing.base.errors import ConfigError
from upswing.base.settings import one_of
from upswing.engines.choice import usable_device
from upswing.runs.folder import RunFolder
from upswing.runs.lifecycle import reopen
from upswing.runs.loop import Callback
from upswing.text.files import read_lines
from upswing.text.seqgan import fitting as seqgan
from upswing.text.tuning import fitting as tuning
from upswing.text.tuning import saving
from upswing.text.tuning.rewards import Discriminator, reward_name
from upswing.text.tuning.tuned import TunedModel


def load(run_dir: str | PathLike[str], *, device: str | torch.device = "cpu", checkpoint: str | None = None) -> Any:
    """The `Generator` or `TunedModel` of a run, finished or not.

    By default it is the best on a run's dev rows, or else its newest. `checkpoint` is `last`, or like `last-000005`.
    """
    run = RunFolder.open(run_dir, seqgan.KIND, saving.KIND)
    if run.kind == saving.KIND and checkpoint in (None, "best"):
        return saving.load(run, usable_device(device))
    run.require_among(["last"], checkpoint or "last")
    return (saving if run.kind == saving.KIND else seqgan).load(run, usable_device(device), checkpoint or "last")


def resume(
    run_dir: str | PathLike[str],
    *,
    reward: Any = None,
    env: Any = None,
    steps: int | None = None,
    rounds: int | None = None,
    data: Any = None,
    dev: Any = None,
    device: str | torch.device | None = None,
    progress: bool = True,
    callback: Callback | None = None,
) -> Any:
    """Go on from a run's newest checkpoint, to the weights that it would have reached uninterrupted.

    `steps` is the new total, which a small generator also calls `rounds`. A run saves no code, so one whose `reward`
    had functions needs them again, and likewise its `env`. `data` and `dev` are for a run that has lost its copy.
    """
    shared: dict[str, Any] = {"reward": reward, "device": device, "progress": progress, "callback": callback}
    steps = one_of(steps=steps, rounds=rounds)
    with reopen(run_dir, seqgan.KIND, saving.KIND) as run:
        if run.kind == saving.KIND:
            return tuning.resume(run, rows=data, dev=dev, env=env, steps=steps, **shared)
        if env is not None or dev is not None:
            raise ConfigError(f"{run.path} holds a small generator, which takes neither an env nor dev rows.")
        return seqgan.resume(run, text=data, rounds=steps, **shared)


def evaluate_tuned(
    run: RunFolder, file: str, functions: Sequence[Any], device: str, **options: Any
) -> dict[str, float]:
    """What `upswing text eval` prints. Given the run's own `functions`, its other rewards and its weights count too."""
    rewards, weights = list(functions), None
    if sorted(map(reward_name, functions)) == sorted(saving.function_names(run)):
        own = saving.rewards_again(run, functions, [()] * len(run.config["rewards"]))
        weighed = zip(own, saving.options_of(run).reward_weights or [1.0] * len(own), strict=True)
        fixed = [(reward, weight) for reward, weight in weighed if not isinstance(reward, Discriminator)]
        rewards, weights = [reward for reward, _ in fixed], tuple(weight for _, weight in fixed) or None
    return saving.load(run, usable_device(device)).evaluate(file, rewards, reward_weights=weights, **options)


def sample(
    run_dir: str,
    file: str | None,
    *,
    n: int | None,
    prompt: str,
    temperature: float | None,
    top_k: int | None,
    max_new_tokens: int | None,
    pretrained: bool,
    adversarial: bool,
    column: str | None,
    encoding: str | None,
    seed: int | None,
    device: str,
) -> list[str]:
    """What `upswing text sample` prints. A flag that is for the other kind of run is refused."""
    if file is not None and prompt:
        raise ConfigError("Give a file of prompts or --prompt, not both.")
    if pretrained and adversarial:
        raise ConfigError("Give --pretrained or --adversarial, not both.")
    saved = load(run_dir, device=device)
    if n is None:
        has_one_answer = isinstance(saved, TunedModel) and not saved.was_rewarded
        n = 1 if file is not None or has_one_answer else 10
    shared: dict[str, Any] = {"max_new_tokens": max_new_tokens, "seed": seed}
    if isinstance(saved, TunedModel):
        for flag, value in {"--top-k": top_k, "--pretrained": pretrained, "--adversarial": adversarial}.items():
            if value:
                raise ConfigError(f"{flag} is for a small generator, and {run_dir} holds none.")
        prompts = prompt if file is None else Path(file)
        return saved.sample(prompts, n, temperature=temperature, column=column, encoding=encoding, **shared)
    if pretrained:
        generator = saved.pretrained
    elif adversarial:
        generator = saved.adversarial
    else:
        generator = saved.recommended
    shared |= {"temperature": 1.0 if temperature is None else temperature, "top_k": top_k}
    starts = [prompt] if file is None else read_lines(file, encoding=encoding, column=column).values()
    return [text for start in starts for text in generator.sample(n, prompt=start, **shared)]
