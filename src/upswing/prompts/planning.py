"""What a run would send and spend, worked out before any call."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from upswing.prompts.budget import Budget
from upswing.prompts.examples import Example
from upswing.prompts.pool import Pool
from upswing.prompts.reward import ModelReward, Reward, Trial
from upswing.prompts.spending import Prices

SAMPLES = 100


@dataclass(frozen=True)
class Plan:
    """The most calls that each part of a run makes. `left_out` held-out questions do not fit its cap.

    With a `ModelReward`, `messages` are one full prompt, `input_tokens` are estimated from prompts with random
    examples, and `output_tokens` and `cost` are what it comes to if every reply is as long as it may be.
    """

    train_calls: int
    fixed_calls: int
    evaluation_calls: int
    left_out: int = 0
    messages: Sequence[Mapping[str, str]] = ()
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None

    @property
    def calls(self) -> int:
        return self.train_calls + self.fixed_calls + self.evaluation_calls

    def __str__(self) -> str:
        lines = [f"--- {message['role']} ---\n{message['content']}" for message in self.messages]
        lines += ["--- end of the prompt ---", ""] if lines else []
        parts = {
            "to learn": self.train_calls,
            "for the fixed set": self.fixed_calls,
            "to compare": self.evaluation_calls,
        }
        lines.append(f"Calls: {self.calls:,} at most: {', '.join(f'{n:,} {part}' for part, n in parts.items() if n)}.")
        if self.left_out:
            lines.append(f"To keep to the cap, {self.left_out:,} held-out questions are not compared.")
        if self.input_tokens is not None:
            lines.append(f"Tokens: about {self.input_tokens:,} input, and {self.output_tokens:,} output at most.")
        if self.cost is not None:
            lines.append(f"Cost: about {self.cost:.4g} if every reply is as long as it may be.")
        return "\n".join(lines)


def sample_trials(pool: Pool, questions: Sequence[Example], shots: int) -> list[Trial]:
    """Some questions from the first on, each with random examples."""
    generator = random.Random(0)
    return [
        (q, pool.take(generator.sample(pool.offered(q.text, q.candidates).nonzero()[0].tolist(), shots)))
        for q in questions[:: max(len(questions) // SAMPLES, 1)]
    ]


def tokens_a_call(reward: Reward, trials: Sequence[Trial]) -> tuple[float, float]:
    """The mean of a prompt, and the most of a reply."""
    if not isinstance(reward, ModelReward):
        return 0, 0
    return fmean(reward.count_tokens(*trial) for trial in trials), reward.max_tokens


def plan_of(prices: Prices, budget: Budget, held_out: int, reward: Reward, trials: Sequence[Trial]) -> Plan:
    counts = budget.train, budget.fixed, budget.methods * (budget.dev + budget.test) + budget.choice_calls
    left_out = held_out - budget.dev - budget.test
    if not isinstance(reward, ModelReward):
        return Plan(*counts, left_out)
    sent, received = (round(sum(counts) * tokens) for tokens in tokens_a_call(reward, trials))
    messages = reward.template.messages(*trials[0])
    return Plan(*counts, left_out, messages, sent, received, prices.cost(sent, received))
