"""The options that a user left open, worked out from the rows and the model. The run records them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from upswing.base.errors import ConfigError
from upswing.text.tuning import weights
from upswing.text.tuning.options import Tuning
from upswing.text.tuning.sampler import Sampler

REWARD_STEPS, EVALUATIONS = 100, 5
EPOCHS, FEWEST_UPDATES, MOST_UPDATES = 3, 36, 1000  # Of labelled rows. All get one epoch.
# A step on every weight changes a wide layer's output more, so its rate is this over the model's width.
MLE_LR_BY_WIDTH = 0.02
SHORTEST = 32  # The length of a text that has no end in sight, and the least of any.
PROBES, ENDED_SHARE, MARGIN = 16, 0.8, 1.25
LONGEST_REPLY, LONGEST_CONTINUATION = 512, 128


def filled(config: Tuning, model: Any, device: torch.device, *, labelled: int, is_rewarded: bool) -> Tuning:
    """All but the length. `model` is a config of transformers', and there are so many `labelled` replies."""
    epochs, steps, each_epoch = config.epochs, config.steps, labelled / config.batch_size
    if not is_rewarded and None not in (epochs, steps):
        raise ConfigError("Without a reward, steps and epochs both say how long the labels are learnt. Give one.")
    if epochs is None and labelled:
        epochs = max(min(EPOCHS, int(MOST_UPDATES / each_epoch)), math.ceil(FEWEST_UPDATES / each_epoch))
    if steps is None:
        steps = REWARD_STEPS if is_rewarded else math.ceil((epochs or 0) * each_epoch)
    width = getattr(model.get_text_config(), "hidden_size", 1024)
    return dataclasses.replace(
        config,
        steps=steps,
        epochs=(epochs or 0) if is_rewarded else None,
        eval_every=config.eval_every or max(math.ceil(steps / EVALUATIONS), 1),
        lr=config.learning_rate,
        mle_lr=config.mle_lr or config.lr or (config.learning_rate if config.lora_rank else MLE_LR_BY_WIDTH / width),
        precision=weights.best_precision(device) if config.precision == "auto" else config.precision,
    )


def length(longest_label: int, sampler: Sampler, prompts: Sequence[Sequence[int]], room: int, config: Tuning) -> int:
    """Twice the longest label, or else enough for most of the starting model's answers, as far as there is `room`.

    A base model may have no end in sight.
    """
    if longest_label:
        return min(max(2 * longest_label, SHORTEST), room)
    limit, rng = min(LONGEST_REPLY if config.chat else LONGEST_CONTINUATION, room), np.random.default_rng(0)
    some = [prompts[index % len(prompts)] for index in rng.permutation(max(len(prompts), PROBES))[:PROBES]]
    written = sampler.generate(some, 1, limit, config.temperature, rng, until_ended=ENDED_SHARE)
    if written.truncated.float().mean() > 1 - ENDED_SHARE and not config.chat:
        return min(SHORTEST, room)
    return min(max(math.ceil(MARGIN * len(written.tokens)), SHORTEST), limit)
