"""What a run was started with, besides its data and its reward."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from upswing.base.settings import checked, from_json
from upswing.prompts.options import Learning
from upswing.prompts.rewards.costs import Prices
from upswing.prompts.rewards.templates import Template

# What the first release did, which its runs keep.
FIRST_LEARNING = {"imagined": 0, "phrases": 0, "round_calls": 1, "patience": 1000}
FEWEST_ROUNDS, CALLS_A_ROUND = 12, 30


@dataclass(frozen=True)
class Settings:
    """`encoder` is None for a callable.

    A run that is given more calls learns again from `first_round` to `last_round`, and counts one more of its
    `extensions`. `spent_calls` went on comparisons that no longer hold. A run `chooses_on_train` if it has no dev
    question that is not also trained on. One of the first format does not `screen`: it compares all methods on all
    questions, for up to half of a cap.
    """

    shots: int
    seed: int
    zero_shot: bool
    max_calls: int | None
    encoder: str | None
    learning: Learning
    template: Template | None
    prices: Prices = dataclasses.field(default_factory=Prices)
    own_pooling: bool = True
    first_round: int = 0
    last_round: int = 0
    extensions: int = 0
    spent_calls: int = 0
    chooses_on_train: bool = False
    screens: bool = True

    def __post_init__(self) -> None:
        values = {
            "shots": checked("shots", self.shots, int, at_least=1),
            "seed": checked("seed", self.seed, int, at_least=0, below=2**63),
            "zero_shot": checked("zero_shot", self.zero_shot, bool),
            "max_calls": checked("max_calls", self.max_calls, int | None, at_least=1),
            "encoder": checked("encoder", self.encoder, str | None),
            "learning": checked("learning", self.learning, Learning),
        }
        vars(self).update(values)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        learning = from_json(Learning, FIRST_LEARNING | saved["learning"])
        parts = {
            "learning": learning,
            "template": saved["template"] and from_json(Template, saved["template"]),
            "prices": from_json(Prices, saved.get("prices", {})),
        }
        return from_json(cls, {"own_pooling": False, "screens": False, "last_round": learning.rounds, **saved, **parts})

    def scheduled(self, first_round: int, calls: int) -> Self:
        """With the rounds in which to spend `calls`. Few calls do not need many."""
        rounds = min(self.learning.rounds, max(math.ceil(calls / CALLS_A_ROUND), FEWEST_ROUNDS))
        return dataclasses.replace(self, first_round=first_round, last_round=first_round + rounds)
