"""Calling a user's reward, and the baseline and KL penalty that every REINFORCE step here takes from it.

What a reward raises surfaces, and what is no finite number is refused, each with its text.
"""

import numbers
import operator
import shlex
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import torch
from torch import Tensor

from upswing.base.errors import ConfigError, GuardError
from upswing.base.findings import Finding
from upswing.base.guards import require_finite
from upswing.base.imports import import_users
from upswing.runs.folder import RunFolder

LARGEST = 1e18  # A gradient is in float32, and its square must fit.


def import_reward(name: str) -> Any:
    """The function that `MODULE:FUNCTION` names."""
    module, _, attribute = name.rpartition(":" if ":" in name else ".")
    try:
        return operator.attrgetter(attribute)(import_users(module, "the reward"))
    except (ImportError, AttributeError, ValueError, ConfigError) as error:
        cause = error.__context__ if isinstance(error, ConfigError) else error
        raise ConfigError(
            f"Cannot import the reward {name!r}: {cause}. For score() in ./rewards.py, write rewards:score."
        ) from None


def resume_with_reward(run: RunFolder) -> str:
    """The command that goes on with a run whose reward is a function, which no run saves."""
    return f"upswing text resume {shlex.quote(str(run.path))} --reward MODULE:FUNCTION"


def call_on_each(call: Callable[[int], Any], names: Sequence[str]) -> Tensor:
    """`call(row)` for each of the texts that `names` quote, as float64 `[N]`."""
    answers = []
    for row, name in enumerate(names):
        try:
            answers.append(call(row))
        except Exception as error:
            error.add_note(f"The reward raised this on {name}.")
            raise
    return _numbers(answers, names)


def call_on_all(call: Callable[[], Any], names: Sequence[str]) -> Tensor:
    """The same from one call, which gives a number for each."""
    try:
        answers = call()
    except Exception as error:
        error.add_note(f"The reward raised this on one of {len(names):,} texts:\n  " + "\n  ".join(names[:64]))
        raise
    if not hasattr(answers, "__len__") or getattr(answers, "ndim", 1) == 0 or len(answers) != len(names):
        raise ConfigError(
            f"The reward got {len(names):,} texts and returned {answers!r:.60}. "
            "A batched reward must return one number for each."
        )
    return _numbers(answers, names)


def leave_one_out_mean(values: Tensor, chosen: Tensor) -> Tensor:
    """At each step of `[T, N]`, the mean of the other sequences still going. A lone one takes the first step's."""
    values = values * chosen
    others = chosen.sum(1, keepdim=True) - chosen.long()
    means = (values.sum(1, keepdim=True) - values) / others.clamp(min=1)
    return means.where(others > 0, means[0])


def kl_penalties(log_ratio: Tensor, chosen: Tensor) -> Tensor:
    """From each token's log-ratio `[T, N]`, the weights that make REINFORCE estimate the gradient of the KL."""
    to_come = log_ratio.flip(0).cumsum(0).flip(0)
    return (to_come - leave_one_out_mean(to_come, chosen)) * chosen


def _numbers(answers: Any, names: Sequence[str]) -> Tensor:
    values = np.array([_number(answer, name) for answer, name in zip(answers, names, strict=True)])
    require_finite(
        values,
        lambda value, index: (
            f"The reward is {value} for {names[index[0]]}. No update was made. "
            "Check it for a division by zero or a log of zero."
        ),
    )
    row = int(abs(values).argmax())
    if abs(values[row]) > LARGEST:
        message = f"The reward is {values[row]:.3g} for {names[row]}, too large to learn from. No update was made."
        raise GuardError(Finding("non-finite", f"{message} Scale it down, or take its log."))
    return torch.from_numpy(values)


def _number(answer: Any, name: str) -> float:
    if isinstance(answer, Tensor | np.ndarray | np.generic) and answer.reshape(-1).shape == (1,):
        answer = answer.item()
    if not isinstance(answer, numbers.Real | Decimal):
        advice = " If it takes a list of texts, set batched_reward." if isinstance(answer, list) else ""
        raise ConfigError(f"The reward returned {answer!r:.60} for {name}. It must return one number.{advice}")
    return float(answer)
