"""One round of learning: draw episodes, ask for their rewards, and update the policy."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from upswing.base.findings import Finding
from upswing.base.guards import Alerts
from upswing.engines.torch.optimizer import GuardedAdam
from upswing.losses import awr_weights, effective_sample_share, policy_loss
from upswing.prompts.data.examples import normalize_text
from upswing.prompts.data.pool import Splits
from upswing.prompts.learning import checks
from upswing.prompts.learning.exploration import Explorer
from upswing.prompts.learning.instructions import survivors
from upswing.prompts.learning.model_based import ModelBasedEpisodes, ModelBasedTargets
from upswing.prompts.learning.policy import SelectionPolicy, common_phrases, untrained_policy
from upswing.prompts.rewards.calls import Call, CallLog
from upswing.prompts.settings import Settings

LAST_FIT = 0.7  # After this share of the rounds, the predictor takes in all calls, while the policy can still follow.
REAL_SHARE = 0.1


class SelectionTraining:
    """Learns from the training split. `budget()` is the most calls that it may have made."""

    def __init__(
        self, splits: Splits, calls: CallLog, settings: Settings, budget: Callable[[], int], alerts: Alerts
    ) -> None:
        self._splits, self._calls, self._budget, self._alerts = splits, calls, budget, alerts
        self._settings, self._learning = settings, settings.learning
        learning = settings.learning
        self._rounds = range(settings.first_round, settings.last_round)
        self._generator = torch.Generator().manual_seed(settings.seed)
        texts = [question.text for question in splits.examples("train")]
        vocabulary = common_phrases(texts, learning.phrases)
        self.policy = untrained_policy(settings, splits.pool_vectors, vocabulary, self._generator)
        self._phrases = self.policy.phrases(texts)
        self._spread = float(splits.question_vectors[: len(texts)].var(0, correction=0).sum().sqrt())
        self._optimizer = GuardedAdam(
            self.policy, lr=learning.lr, betas=learning.betas, eps=learning.eps, max_grad_norm=learning.max_grad_norm
        )
        is_model_based = learning.algo == "awr" and learning.imagined > 0
        self._model_based = ModelBasedTargets(splits, settings.shots, self._generator) if is_model_based else None
        self._explorer = Explorer(
            splits, calls, learning, self.policy, self._phrases, self._model_based, self._generator
        )
        self.updates, self._given = 0, len(settings.template.instructions) if settings.template else 1
        self.seconds = {"reward": 0.0, "update": 0.0}
        # A row of the replay is a question's number and then its picks.
        self._replay = torch.zeros(0, 1 + settings.shots, dtype=torch.long)
        self._replay_rewards = torch.zeros(0, dtype=torch.float64)

    def total(self) -> int:
        """The round at which learning ends."""
        return self.updates if self.is_out_of_patience() else self._rounds.stop

    def is_out_of_patience(self) -> bool:
        return checks.equal_rewards(self._calls) >= (self._learning.patience or math.inf)

    def step(self) -> dict[str, float]:
        """Run a round and return its metrics."""
        learning, began = self._learning, time.perf_counter()
        drawn, others = self._explorer.episodes(self._round_budget() // len(self._calls.instructions))
        rewards = torch.from_numpy(self._calls.rewards(drawn + others))
        answered = ~rewards.isnan()
        self._add_to_replay(drawn + others, rewards, answered)
        asked, done = time.perf_counter(), self._rounds.index(self.updates)

        fresh = int(answered.sum())
        self.race(max(self._calls.used / max(self._budget(), 1), (done + 1) / len(self._rounds)))
        if self._model_based:
            last = self._round_budget() == 0 or done == int(LAST_FIT * len(self._rounds))
            self._model_based.observe(*self._calls.observations(), last=last)
        self._optimizer.lr = learning.lr * (1 - done / len(self._rounds))
        steps = [self._update(batch) for batch in self._batches(fresh)]
        self.updates += 1
        self.seconds["reward"] += asked - began
        self.seconds["update"] += time.perf_counter() - asked

        metrics = {"round": self.updates, "calls": self._calls.used, "episodes": len(rewards)}
        if self._given > 1:
            metrics["instructions"] = len(self._calls.instructions)
        figures = {"lr": self._optimizer.lr, **self._usage_metrics()}
        if answered[: len(drawn)].any():
            figures["reward"] = float(rewards[: len(drawn)].nanmean())
            figures["reward_abs_max"] = float(rewards[answered].abs().max())
        if steps:
            figures |= {name: fmean(step[name] for step in steps) for name in steps[0]}
        checks.check_weights(self._alerts, metrics | figures)
        return metrics | figures

    def race(self, progress: float) -> None:
        """Drop the instructions that are out at this share of learning. By 1, one is left."""
        calls = self._calls
        if len(calls.instructions) > 1 and (kept := survivors(calls, self._given, progress)) != calls.instructions:
            calls.narrow(kept)
            known = [calls.known[number, tuple(picks)] for number, *picks in self._replay.tolist()]
            rewards = torch.tensor(known, dtype=torch.float64)
            self._replay, self._replay_rewards = self._replay[~rewards.isnan()], rewards[~rewards.isnan()]

    def policy_without(self, numbers: Sequence[int], observations: tuple[Tensor, Tensor]) -> SelectionPolicy:
        """A policy learnt in as many rounds, with no call, from the other questions' replay and `observations`."""
        texts = [normalize_text(question.text) for question in self._splits.examples("train")]
        withheld = {texts[number] for number in numbers}
        is_kept = torch.tensor([text not in withheld for text in texts])
        if not is_kept.any():
            return untrained_policy(self._settings, self._splits.pool_vectors, None, torch.Generator())

        def kept(rows: Tensor, results: Tensor) -> tuple[Tensor, Tensor]:
            renumbered = torch.cat([is_kept.cumsum(0)[rows[:, :1]] - 1, rows[:, 1:]], dim=1)
            return renumbered[is_kept[rows[:, 0]]], results[is_kept[rows[:, 0]]]

        splits = self._splits.training_on(is_kept.nonzero()[:, 0].tolist())
        retrained = SelectionTraining(splits, self._calls, self._settings, self._budget, Alerts())
        if retrained._model_based:
            retrained._model_based.observe(*kept(*observations), last=True)
        replay, rewards = kept(self._replay, self._replay_rewards)
        for done in range(self.updates):
            end = math.ceil(len(replay) * (done + 1) / self.updates)
            fresh, retrained._replay, retrained._replay_rewards = (
                end - len(retrained._replay),
                replay[:end],
                rewards[:end],
            )
            retrained._optimizer.lr = self._learning.lr * (1 - done / self.updates)
            for batch in retrained._batches(fresh):
                retrained._update(batch)
        return retrained.policy

    def can_save_after(self, error: BaseException) -> bool:
        """Half a round is never kept: the journal has its rewards, so retracing it is free."""
        return False

    def state(self) -> dict[str, Any]:
        return {
            "round": self.updates,
            "policy": self.policy.state_dict(),
            "descent": self._optimizer.state(),
            "generator": self._generator.get_state(),
            "visits": self._explorer.visits,
            "replay": self._replay,
            "replay_rewards": self._replay_rewards,
            "ledger": self._calls.state(),
            "imagination": self._model_based.state() if self._model_based else None,
            "findings": list(map(dataclasses.asdict, self._alerts.findings)),
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.policy.load_state_dict(state["policy"])
        self._optimizer.load_state(state["descent"])
        self._generator.set_state(state["generator"])
        self._calls.load_state(state["ledger"])
        self.updates, self._explorer.visits = state["round"], state["visits"]
        self._replay, self._replay_rewards = state["replay"], state["replay_rewards"]
        if self._model_based:
            self._model_based.load_state(state["imagination"])
        # Whether the reward is constant is judged anew, since more calls may show that it is not.
        self._alerts.findings += [Finding(**saved) for saved in state["findings"] if saved["code"] != checks.CONSTANT]
        # A damaged checkpoint may have sent the run back to before it was given more calls.
        self._rounds = range(min(self._rounds.start, self.updates), self._rounds.stop)

    def _round_budget(self) -> int:
        """This round's new calls. Early rounds get more than late ones, in which most draws are repeats."""
        left, multiple = max(self._budget() - self._calls.used, 0), self._learning.round_calls or 1
        share = math.ceil(2 * left / (self._rounds.stop - self.updates + 1))
        if self._learning.patience and multiple > 1 and not self._calls.varied():
            left = min(
                left, max(self._learning.patience - checks.equal_rewards(self._calls), len(self._calls.instructions))
            )
        return min(left, max(multiple * math.ceil(share / multiple), len(self._calls.instructions)))

    def _usage_metrics(self) -> dict[str, float]:
        usage = self._calls.meter.usage
        metrics: dict[str, float] = {}
        if usage.requests:
            metrics["tokens"] = usage.input_tokens + usage.output_tokens
        if usage.cost is not None:
            metrics["cost"] = usage.cost
        return metrics

    def _add_to_replay(self, episodes: list[Call], rewards: Tensor, answered: Tensor) -> None:
        rows = torch.tensor([[number, *picks] for number, picks in episodes], dtype=torch.long)
        rows = rows.reshape(-1, self._replay.shape[1])
        self._replay = torch.cat([self._replay, rows[answered]])[-self._learning.replay :]
        self._replay_rewards = torch.cat([self._replay_rewards, rewards[answered]])[-self._learning.replay :]

    def _batches(self, fresh: int) -> Iterator[Tensor]:
        """Rows of the replay for each gradient step. There are none while all its rewards are equal."""
        learning, size = self._learning, len(self._replay)
        if size == 0 or self._replay_rewards.min() == self._replay_rewards.max():
            return
        if learning.algo == "awr":
            yield from torch.randint(size, (learning.updates, learning.batch_size), generator=self._generator)
        elif fresh:
            yield from torch.arange(max(size - fresh, 0), size).split(learning.batch_size)

    def _update(self, batch: Tensor) -> dict[str, float]:
        learning, policy = self._learning, self.policy
        numbers, positions = self._replay[batch, 0], self._replay[batch, 1:]
        questions, offered = self._splits.question_vectors[numbers], self._splits.offered(numbers.tolist())
        log_prob, entropy = policy(questions, offered, positions, self._phrases[numbers])
        # Standardised rewards let one learning rate suit scores of any scale.
        spread, mean = torch.std_mean(self._replay_rewards, correction=0)
        value = policy.value(questions)
        error = ((self._replay_rewards[batch] - mean) / spread).float() - value
        advantage = error.detach()
        if learning.advantage_range:
            advantage = advantage.clamp(*(bound / float(spread) for bound in learning.advantage_range))
        weight, figures = advantage, dict[str, Tensor | float]()
        if learning.algo == "awr":
            weight = awr_weights(advantage, beta=learning.beta, max_weight=learning.max_weight)
            figures["effective_samples"] = effective_sample_share(weight)

        policy_part = policy_loss(log_prob, weight)
        if self._model_based and self._model_based.is_ready:
            predicted = self._model_based_loss(self._model_based.episodes(learning.imagined)) * weight.mean()
            policy_part = REAL_SHARE * policy_part + (1 - REAL_SHARE) * predicted
        value_loss, mean_entropy = error.square().mean(), entropy.mean()
        loss = policy_part + learning.value_weight * value_loss - learning.entropy_weight * mean_entropy
        grad_norm = self._optimizer.step(loss)
        with torch.no_grad():
            for weights in policy.parameters():
                weights.mul_(1 - self._optimizer.lr * learning.weight_decay)
            figures |= {"loss": loss, "policy_loss": policy_part, "value_loss": value_loss, "entropy": mean_entropy}
            return {name: float(figure) for name, figure in figures.items()} | {"grad_norm": float(grad_norm)}

    def _model_based_loss(self, episodes: ModelBasedEpisodes) -> Tensor:
        """The questions are perturbed, so that what suits each is learnt for its neighbours too."""
        numbers, positions, weights = episodes
        original = self._splits.question_vectors[numbers], self._phrases[numbers]
        questions, phrases = self.policy.perturbed(*original, self._spread, self._generator)
        log_probs = self.policy.log_probs(questions, self._splits.offered(numbers.tolist()), positions, phrases)
        return -(weights * log_probs.nan_to_num(neginf=0.0)).sum((1, 2)).mean()
