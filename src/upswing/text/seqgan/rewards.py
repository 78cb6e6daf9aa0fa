"""From the score of a whole sequence to the weight of each token in REINFORCE. Tensors are `[T, N]`."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from upswing.base.guards import Alerts
from upswing.losses import policy_loss
from upswing.returns import lambda_returns
from upswing.text.baselines import leave_one_out_mean
from upswing.text.calling import RewardRequest, rewards_of
from upswing.text.seqgan.corpus import Vocabulary, resized
from upswing.text.seqgan.discriminators import log_odds
from upswing.text.seqgan.model import LanguageModel
from upswing.text.seqgan.options import SeqGAN
from upswing.text.seqgan.sampling import CHUNK_ROWS, complete, prefix_states

TextReward = Callable[[Any], Any]
MOST_REMEMBERED = 200_000
RECHECKED_AT = {4**power for power in range(1, 16)}  # Uses of a text.
RELATIVE_KL_WEIGHT = 0.04
SATURATED_BELOW = 0.02
# A generator that matches its text has no evidence against any token, so a discount changes the noise, not the goal.
DENSE_DISCOUNT = 0.8


class UserReward:
    """The user's reward over a run: what it has answered, how widely it varies, and which texts were written.

    A generator would chase the lucky answers of a random reward. So a text that is used often is asked about again,
    and once an answer differs, none is remembered. Nor are they saved, so a reward may be mended before resuming.
    """

    def __init__(self, reward: TextReward, config: SeqGAN) -> None:
        self._reward, self._config = reward, config
        self._remembers = config.remember_rewards
        self._answers: dict[str, float] = {}
        self._uses: Counter[str] = Counter()
        self._written: Counter[str] = Counter()
        self._deviation = 0.0  # Of the first round in which rewards differ.

    def __call__(self, texts: list[str]) -> Tensor:
        """Float64 `[N]`."""
        if not self._remembers:
            return self._ask(texts)
        if len(self._answers) > MOST_REMEMBERED:
            self._answers.clear()
            self._uses.clear()
        due: dict[str, None] = {}
        for text in texts:
            self._uses[text] += 1
            if text not in self._answers or self._uses[text] in RECHECKED_AT:
                due[text] = None
        if due:
            for text, answer in zip(due, self._ask(list(due)).tolist(), strict=True):
                if not math.isclose(answer, self._answers.get(text, answer), rel_tol=1e-4):
                    self._remembers = False
                self._answers[text] = answer
        return torch.tensor([self._answers[text] for text in texts], dtype=torch.float64)

    @property
    def kl_weight(self) -> float:
        return RELATIVE_KL_WEIGHT * self._deviation

    def repeat_penalties(self, texts: list[str], rewards: Tensor, pretrained_log_prob: Tensor) -> Tensor:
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
        request = RewardRequest(self._reward, [list(texts)], {}, self._config.batched_reward)
        return rewards_of([request], list(map(repr, texts)))[0]


class SequenceScorer:
    """The score of each sequence of one round: the discriminator's, the user's, or their sum.

    `given` keeps every batch of scores, by who gave them: the round's samples, and then their completions.
    """

    def __init__(
        self, discriminator: nn.Module | None, reward: UserReward | None, vocabulary: Vocabulary, config: SeqGAN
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

    def check(self, alerts: Alerts, round: int, example: str) -> None:
        """Warn of scores that can teach nothing."""
        for source, batches in self.given.items():
            scores = torch.cat(batches)
            if source == "discriminator_score" and (mean := float(scores.mean())) < SATURATED_BELOW:
                alerts.warn(
                    "saturated-discriminator",
                    f"In round {round:,} the discriminator gives generated text a mean score of {mean:.2g}. It "
                    "rejects nearly everything, so the generator hardly learns what is better. Lower "
                    "discriminator_epochs, discriminator_steps or discriminator_lr, or pretrain for longer.",
                )
            elif scores.min() == scores.max():
                alerts.warn(
                    "constant-reward",
                    f"In round {round:,} the {source.replace('_', ' ')} is {float(scores[0]):.4g} for all "
                    f"{len(scores):,} texts, such as {example!r}, so it carries no information. Unless the "
                    "generator has nothing left to learn, give partial credit or raise round_size.",
                )


def token_rewards(
    policy: LanguageModel,
    tokens: Tensor,
    score: Callable[[Tensor], Tensor],
    *,
    completions: int,
    rng: np.random.Generator,
) -> Tensor:
    """Each token's reward: the mean `score` of `policy`'s completions of the prefix that ends with it.

    A sequence's last token takes the sequence's own score, as every token does with no completions. `score`
    maps `[T, N]` to `[N]`, and is called on `tokens` first.
    """
    chosen = policy.chosen(tokens)
    rewards = score(tokens).double() * chosen
    time, row = chosen[1:].nonzero(as_tuple=True)
    if completions == 0 or len(time) == 0:
        return rewards

    states, tokens = prefix_states(policy, tokens), resized(tokens, policy.longest)
    totals = rewards.new_zeros(len(time))
    for start in range(0, len(time) * completions, CHUNK_ROWS):
        prefix = torch.arange(start, min(start + CHUNK_ROWS, len(time) * completions)) // completions
        kept, source = time[prefix] + 1, row[prefix]
        state = tuple(part[kept, source] for part in states)
        totals.index_add_(0, prefix, score(complete(policy, tokens[:, source], kept, state, rng)).double())
    rewards[time, row] = totals / completions
    return rewards


def advantages(rewards: Tensor, chosen: Tensor, *, completed: bool) -> Tensor:
    """`rewards` less a baseline that does not depend on the token, so the gradient keeps its mean.

    With completions, the previous token's reward estimates the value of this very prefix, at no cost. Without
    them, and for the first token, the other sequences stand in.
    """
    baseline = leave_one_out_mean(rewards, chosen)
    if completed:
        baseline[1:] = rewards[:-1]
    return (rewards - baseline) * chosen


def dense_advantages(evidence: Tensor, chosen: Tensor) -> Tensor:
    """From a reward for every token: the discounted sum of those to come, less the other sequences'."""
    nothing = torch.zeros_like(evidence)
    to_come = lambda_returns(evidence, nothing, nothing, ~chosen, ~chosen, gamma=DENSE_DISCOUNT, lam=1.0)
    return (to_come - leave_one_out_mean(to_come, chosen)) * chosen


def generator_loss(log_probs: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
    """REINFORCE per sequence. A mean per token would divide by a number that the policy itself controls."""
    return policy_loss(log_probs, weights.float(), valid=chosen) * chosen.sum() / chosen.shape[1]
