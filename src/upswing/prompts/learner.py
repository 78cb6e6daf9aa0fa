"""One round of learning: draw episodes, ask for their rewards, and update the policy."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import filterfalse
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from upswing.config.prompts import Learning
from upswing.engines.torch.optimizer import GuardedAdam
from upswing.losses import awr_weights, effective_sample_share, policy_loss
from upswing.prompts.ledger import Call, Ledger
from upswing.prompts.policy import SelectionPolicy
from upswing.prompts.task import Task

# How often a retry is drawn before it is given up for not being new.
REDRAWS = 16
# The share of repeats that get a retry though their question is well served: the best may be yet unseen.
CURIOSITY = 0.05


class Learner:
    """Learns from the training split in `learning.rounds` rounds and `calls` calls at most."""

    def __init__(self, task: Task, ledger: Ledger, learning: Learning, *, shots: int, calls: int, seed: int) -> None:
        self._task, self._ledger, self._learning, self._calls = task, ledger, learning, calls
        self._generator = torch.Generator().manual_seed(seed)
        self.policy = SelectionPolicy(
            task.pool_vectors,
            shots=shots,
            rank=learning.rank,
            temperature=learning.temperature,
            generator=self._generator,
        )
        self._descent = GuardedAdam(
            self.policy,
            lr=learning.lr,
            betas=learning.betas,
            eps=learning.eps,
            max_grad_norm=learning.max_grad_norm,
        )
        self.round = 0
        self.seconds = {"reward": 0.0, "update": 0.0}
        self._visits = torch.zeros(task.sizes["train"], dtype=torch.long)
        # A row of the replay is a question's number and then its picks.
        self._replay = torch.zeros(0, 1 + shots, dtype=torch.long)
        self._replay_rewards = torch.zeros(0, dtype=torch.float64)

    def step(self) -> dict[str, float]:
        """Run a round and return its metrics."""
        learning, began = self._learning, time.perf_counter()
        drawn, retries = self._draw_episodes()
        episodes = drawn + retries
        rewards = torch.from_numpy(self._ledger.rewards(episodes))
        answered = ~rewards.isnan()
        rows = torch.tensor([[number, *picks] for number, picks in episodes], dtype=torch.long)
        rows = rows.reshape(-1, self._replay.shape[1])
        self._replay = torch.cat([self._replay, rows[answered]])[-learning.replay :]
        self._replay_rewards = torch.cat([self._replay_rewards, rewards[answered]])[-learning.replay :]
        asked = time.perf_counter()

        self._descent.lr = learning.lr * (1 - self.round / learning.rounds)
        updates = [self._update(batch) for batch in self._batches(int(answered.sum()))]
        self.round += 1
        self.seconds["reward"] += asked - began
        self.seconds["update"] += time.perf_counter() - asked
        metrics = {
            "round": self.round,
            "calls": len(self._ledger.known),
            "episodes": len(episodes),
            "reward": float(rewards[: len(drawn)].nanmean()),
            "reward_abs_max": max(rewards[answered].abs().tolist(), default=math.nan),
            "lr": self._descent.lr,
        }
        if updates:
            metrics |= {name: fmean(update[name] for update in updates) for name in updates[0]}
        return metrics

    def state(self) -> dict[str, Any]:
        return {
            "round": self.round,
            "policy": self.policy.state_dict(),
            "descent": self._descent.state(),
            "generator": self._generator.get_state(),
            "visits": self._visits,
            "replay": self._replay,
            "replay_rewards": self._replay_rewards,
            "ledger": self._ledger.state(),
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.policy.load_state_dict(state["policy"])
        self._descent.load_state(state["descent"])
        self._generator.set_state(state["generator"])
        self._ledger.load_state(state["ledger"])
        self.round, self._visits = state["round"], state["visits"]
        self._replay, self._replay_rewards = state["replay"], state["replay_rewards"]

    def _draw_episodes(self) -> tuple[list[Call], list[Call]]:
        """Draws for the least visited questions, and AWR's retries, until the round's calls are spent."""
        learning, known = self._learning, self._ledger.known
        left = self._calls - len(known)
        # Early rounds get more calls than late ones, in which most draws are repeats.
        allowance = min(left, math.ceil(2 * left / (learning.rounds - self.round + 1)))
        order = (self._visits + torch.rand(len(self._visits), generator=self._generator, dtype=torch.float64)).argsort()
        numbers = order[torch.arange(learning.episodes) % len(order)].tolist()
        calls = self._draw(numbers)
        untried = self._retries(calls) if learning.algo == "awr" else {}
        drawn, retries, new = [], [], set[Call]()
        for call in calls:
            retry = untried.pop(call, None)
            if retry or call not in known:
                if len(new) == allowance and (retry or call) not in new:
                    break
                new.add(retry or call)
            drawn.append(call)
            retries += [retry] if retry else []
        self._visits += torch.bincount(torch.tensor(numbers[: len(drawn)], dtype=torch.long), minlength=len(order))
        return drawn, retries

    def _retries(self, calls: list[Call]) -> dict[Call, Call]:
        """An untried draw for each repeat whose question has not yet had the best reward seen anywhere.

        A low temperature keeps the policy near its favourite, so it would never find a useful example that is
        far from the question. AWR learns from any behaviour, so a retry's temperature doubles with every two
        tries.
        """
        known = self._ledger.known
        top = max(filterfalse(math.isnan, known.values())) if self._ledger.varied() else None
        served = {number for (number, _), reward in known.items() if reward == top}
        tries = Counter(number for number, _ in known)
        repeats = [call for call in dict.fromkeys(calls) if call in known]
        curious = (torch.rand(len(repeats), generator=self._generator) < CURIOSITY).tolist()
        stuck = [call for call, anyway in zip(repeats, curious, strict=True) if anyway or call[0] not in served]
        untried: dict[Call, Call] = {}
        for redraw in range(REDRAWS):
            if stuck := [call for call in stuck if call not in untried]:
                numbers = [number for number, _ in stuck]
                doublings = torch.tensor([[(tries[number] - 1 + redraw) / 2] for number in numbers])
                redrawn = self._draw(numbers, heat=2 ** doublings.clamp(max=10))
                untried |= {call: new for call, new in zip(stuck, redrawn, strict=True) if new not in known}
        return untried

    def _draw(self, numbers: list[int], heat: Tensor | float = 1.0) -> list[Call]:
        questions, offered = self._task.question_vectors[numbers], self._task.offered(numbers)
        picks = self.policy.draw(questions, offered, self._generator, heat=heat)
        return list(zip(numbers, map(tuple, picks.tolist()), strict=True))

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
        questions = self._task.question_vectors[numbers]
        log_prob, entropy = policy(questions, self._task.offered(numbers.tolist()), positions)
        # Standardised rewards let one learning rate suit scores of any scale.
        spread, mean = torch.std_mean(self._replay_rewards, correction=0)
        error = ((self._replay_rewards[batch] - mean) / spread).float() - policy.value(questions)
        advantage = error.detach()
        if learning.advantage_range:
            advantage = advantage.clamp(*(bound / float(spread) for bound in learning.advantage_range))
        weight, figures = advantage, {}
        if learning.algo == "awr":
            weight = awr_weights(advantage, beta=learning.beta, max_weight=learning.max_weight)
            figures["effective_sample_share"] = effective_sample_share(weight)

        losses = {
            "policy_loss": policy_loss(log_prob, weight),
            "value_loss": error.square().mean(),
            "entropy_loss": -entropy.mean(),
        }
        loss = (
            losses["policy_loss"]
            + learning.value_weight * losses["value_loss"]
            + learning.entropy_weight * losses["entropy_loss"]
        )
        grad_norm = self._descent.step(loss)
        with torch.no_grad():
            for weights in policy.parameters():
                weights.mul_(1 - self._descent.lr * learning.weight_decay)
            figures = {"total_loss": loss, **losses, "grad_norm": grad_norm, **figures}
            return {name: float(figure) for name, figure in figures.items()}
