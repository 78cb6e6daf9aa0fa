"""The score of a whole sequence: the discriminator's, the user's, or their sum."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from upswing.text.discriminators import log_odds
from upswing.text.options import SeqGAN
from upswing.text.scores import call_on_all, call_on_each
from upswing.text.vocabulary import Vocabulary

TextReward = Callable[[Any], Any]
MOST_REMEMBERED = 200_000
RELATIVE_KL_WEIGHT = 0.04


class OwnReward:
    """The user's reward over a run: what it has answered, how widely it varies, and which texts were written.

    Its answers are not saved, so a reward that was mended before resuming is asked afresh.
    """

    def __init__(self, reward: TextReward, config: SeqGAN) -> None:
        self._reward, self._config = reward, config
        self._answers: dict[str, float] = {}
        self._written: Counter[str] = Counter()
        self._deviation = 0.0  # Of the first round in which rewards differ.

    def __call__(self, texts: list[str]) -> Tensor:
        """Float64 `[N]`."""
        if not self._config.remember_rewards:
            return self._ask(texts)
        if len(self._answers) > MOST_REMEMBERED:
            self._answers.clear()
        if new := [text for text in dict.fromkeys(texts) if text not in self._answers]:
            self._answers.update(zip(new, self._ask(new).tolist(), strict=True))
        return torch.tensor([self._answers[text] for text in texts], dtype=torch.float64)

    @property
    def kl_weight(self) -> float:
        return RELATIVE_KL_WEIGHT * self._deviation

    def note_round(self, texts: list[str], rewards: Tensor, pretrained_log_prob: Tensor) -> Tensor:
        """Count a round's samples, and return what each loses for being a repeat, `[N]`.

        That grows with the log of how often it was written, over how often the pretrained generator would have. So
        where there are only a few texts to write, repeating them is free.
        """
        self._deviation = self._deviation or abs(self._config.reward_weight) * float(rewards.std())
        if not self._config.repeat_penalty:
            return torch.zeros_like(rewards)
        if len(self._written) > MOST_REMEMBERED:
            self._written.clear()
        self._written.update(texts)
        counts = rewards.new_tensor([math.log(self._written[text]) for text in texts])
        excess = counts - (self._written.total() * pretrained_log_prob.exp()).log1p()
        return self._config.repeat_penalty * self._deviation * excess.clamp(min=0)

    def state(self) -> dict[str, Any]:
        return {"deviation": self._deviation, "written": dict(self._written)}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._deviation, self._written = state["deviation"], Counter(state["written"])

    def _ask(self, texts: list[str]) -> Tensor:
        names = list(map(repr, texts))
        if self._config.batched_reward:
            return call_on_all(lambda: self._reward(list(texts)), names)
        return call_on_each(lambda row: self._reward(texts[row]), names)


class Judge:
    """Scores the sequences of one round. `given` keeps every batch of scores, by who gave them."""

    def __init__(
        self, discriminator: nn.Module | None, reward: OwnReward | None, vocabulary: Vocabulary, config: SeqGAN
    ) -> None:
        self._discriminator, self._reward = discriminator, reward
        self._vocabulary, self._config = vocabulary, config
        self.given: dict[str, list[Tensor]] = defaultdict(list)

    def __call__(self, tokens: Tensor) -> Tensor:
        """`[T, N] -> [N]`, in double precision so that a large offset does not swallow the differences."""
        total = torch.zeros(tokens.shape[1], dtype=torch.float64)
        if self._discriminator is not None:
            self.given["discriminator_score"].append(log_odds(self._discriminator, tokens).sigmoid())
            total += self.given["discriminator_score"][-1]
        if self._reward is not None:
            self.given["reward"].append(self._reward(self._vocabulary.decode(tokens)))
            total += self._config.reward_weight * self.given["reward"][-1]
        return total
