"""The score of a whole sequence: the discriminator's, the user's, or their sum."""

import numbers
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from upswing.base.errors import ConfigError
from upswing.base.guards import require_finite
from upswing.config.text import SeqGAN
from upswing.text.discriminators import probability_real
from upswing.text.vocabulary import Vocabulary

Reward = Callable[[Any], Any]


class Judge:
    """Scores the sequences of one round. `given` keeps every batch of scores, by who gave them."""

    def __init__(
        self, discriminator: nn.Module | None, reward: Reward | None, vocabulary: Vocabulary, config: SeqGAN
    ) -> None:
        self._discriminator, self._reward = discriminator, reward
        self._vocabulary, self._config = vocabulary, config
        self.given: dict[str, list[Tensor]] = defaultdict(list)

    def __call__(self, tokens: Tensor) -> Tensor:
        """`[T, N] -> [N]`, in double precision so that a large offset does not swallow the differences."""
        total = torch.zeros(tokens.shape[1], dtype=torch.float64)
        if self._discriminator is not None:
            self.given["discriminator_score"].append(probability_real(self._discriminator, tokens))
            total += self.given["discriminator_score"][-1]
        if self._reward is not None:
            texts = self._vocabulary.decode(tokens)
            self.given["reward"].append(call_reward(self._reward, texts, batched=self._config.batched_reward))
            total += self._config.reward_weight * self.given["reward"][-1]
        return total


def call_reward(reward: Reward, texts: list[str], *, batched: bool) -> Tensor:
    """The user's reward of each text. What it raises surfaces, and is never scored."""
    if batched:
        answers = reward(list(texts))
        if not hasattr(answers, "__len__") or getattr(answers, "ndim", 1) != 1 or len(answers) != len(texts):
            raise ConfigError(
                f"The reward got {len(texts):,} texts and returned {answers!r:.60}. "
                "With batched_reward it must return one number for each."
            )
    else:
        answers = [_call_on(reward, text) for text in texts]
    values = np.array([_number(answer, text) for answer, text in zip(answers, texts, strict=True)])
    require_finite(
        values,
        lambda value, index: (
            f"The reward is {value} for {texts[index[0]]!r}. No update was made. "
            "Check it for a division by zero or a log of zero."
        ),
    )
    return torch.from_numpy(values)


def _call_on(reward: Reward, text: str) -> Any:
    try:
        return reward(text)
    except Exception as error:
        error.add_note(f"The reward raised this on {text!r}.")
        raise


def _number(answer: Any, text: str) -> float:
    if isinstance(answer, Tensor | np.ndarray | np.generic) and answer.reshape(-1).shape == (1,):
        answer = answer.item()
    if not isinstance(answer, numbers.Real):
        raise ConfigError(f"The reward returned {answer!r:.60} for {text!r}. It must return one number.")
    return float(answer)
