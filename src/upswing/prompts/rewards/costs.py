"""What a run has paid for: its tokens, their cost, a cap on that, and the journals that keep count through a kill."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from upswing.base.errors import ConfigError, UpswingError
from upswing.base.settings import checked
from upswing.prompts.models.protocol import BYTES_PER_TOKEN
from upswing.runs.folder import require_no_link
from upswing.runs.storage import DamagedError, writing

MARGIN = 1.03  # On the mean cost so far, for calls to come that are dearer.


class CostError(UpswingError):
    """Another request could pass the cap on cost."""


@dataclass(frozen=True)
class Prices:
    """Of a million tokens, in any currency, and the most that a run may spend in it."""

    input_price: float | None = None
    output_price: float | None = None
    max_cost: float | None = None

    def __post_init__(self) -> None:
        vars(self).update({name: checked(name, value, float | None, at_least=0) for name, value in vars(self).items()})
        if (self.input_price is None) != (self.output_price is None):
            raise ConfigError("Give both input_price and output_price, each for a million tokens. One may be 0.")
        if self.max_cost is not None and not (self.input_price or self.output_price):
            raise ConfigError("max_cost needs input_price and output_price, each for a million tokens.")

    def require_tokens(self, are_counted: bool) -> None:
        if self.input_price is not None and not are_counted:
            raise ConfigError("Prices are of tokens, which only a ModelReward counts. With this reward, use max_calls.")

    def cost(self, input_tokens: float, output_tokens: float) -> float | None:
        if self.input_price is None or self.output_price is None:
            return None
        return (input_tokens * self.input_price + output_tokens * self.output_price) / 1e6


@dataclass(frozen=True)
class Usage:
    """What was sent to the model, so not what a cache held. `cost` is None without prices.

    For `estimated` of the requests the model gave no count, and four bytes are taken for a token.
    """

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    estimated: int = 0
    cost: float | None = None

    def __str__(self) -> str:
        about = "about " if self.estimated else ""
        cost = "" if self.cost is None else f", at a cost of {self.cost:.4g}"
        tokens = f"{self.input_tokens:,} input and {self.output_tokens:,} output tokens"
        return f"{self.requests:,} requests used {about}{tokens}{cost}."


class UsageMeter:
    """Counts requests, also in the file `journal`.

    `expected` are the mean tokens of a prompt and the most of a reply. They stand in for a request until one is made.
    """

    def __init__(self, prices: Prices, expected: tuple[float, float] = (0, 0), journal: Path | None = None) -> None:
        self._prices, self._journal = prices, Journal(journal)
        self._expected = prices.cost(*expected) or 0.0
        self._most_input, self._most_output = expected
        self.usage, self.is_capped = Usage(cost=prices.cost(0, 0)), prices.max_cost is not None
        self._journal.replay(self._count)

    def record(self, input_tokens: int, output_tokens: int, *, estimated: bool) -> None:
        self._count(input_tokens, output_tokens, estimated)
        self._journal.append(input_tokens, output_tokens, estimated)

    def affordable(self) -> int | None:
        """How many more requests the cap should pay for."""
        if self._prices.max_cost is None or not self._mean():
            return None
        reserve = self.worst_cost(BYTES_PER_TOKEN * self._most_input)  # Even the last request must have room for that.
        return max(int((self._prices.max_cost - (self.usage.cost or 0) - reserve) / (MARGIN * self._mean())), 0)

    def worst_cost(self, prompt_bytes: float, max_tokens: int = 0) -> float:
        """The most that a request can cost.

        A token is a byte at least, and what a server adds to a prompt is within the longest that it has counted.
        """
        return self._prices.cost(prompt_bytes + self._most_input, max(max_tokens, self._most_output)) or 0.0

    def can_spend(self, cost: float) -> bool:
        return self._prices.max_cost is None or (self.usage.cost or 0) + cost <= self._prices.max_cost

    def cost_error(self) -> CostError:
        return CostError(
            f"Going on could pass the cap on cost, {self._prices.max_cost:g}. {self.usage} To go on, raise max_cost."
        )

    def _mean(self) -> float:
        return (self.usage.cost or 0) / self.usage.requests if self.usage.requests else self._expected

    def _count(self, input_tokens: int, output_tokens: int, estimated: bool) -> None:
        before = self.usage
        tokens = before.input_tokens + input_tokens, before.output_tokens + output_tokens
        self.usage = Usage(before.requests + 1, *tokens, before.estimated + estimated, self._prices.cost(*tokens))
        self._most_input = max(self._most_input, input_tokens)
        self._most_output = max(self._most_output, output_tokens)


class Journal:
    """A file that gains one line of JSON for each thing paid for. Without a `path`, it keeps nothing."""

    def __init__(self, path: Path | None) -> None:
        if path:
            require_no_link(path)
        self._path = path

    def append(self, *entries: Any) -> None:
        if self._path:
            with writing(self._path), self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(entries) + "\n")

    def replay(self, take: Callable[..., None]) -> None:
        """Call `take` with the entries of each line."""
        if not (self._path and self._path.exists()):
            return
        with writing(self._path), self._path.open("r+b") as file:
            # A kill can cut the last line short, and the next one must not be joined to it.
            data = file.read()
            whole = data[: data.rfind(b"\n") + 1]
            file.truncate(len(whole))
        for number, line in enumerate(whole.splitlines(), 1):
            try:
                take(*json.loads(line))
            except (ValueError, TypeError):
                raise DamagedError(f"{self._path} is damaged at line {number:,}. Delete that line.") from None
