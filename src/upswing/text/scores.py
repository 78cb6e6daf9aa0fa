"""Calling a user's reward. What it raises surfaces, and what is no finite number is refused, each with its text."""

import numbers
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import torch
from torch import Tensor

from upswing.base.errors import ConfigError, GuardError
from upswing.base.findings import Finding
from upswing.base.guards import require_finite

LARGEST = 1e18  # A gradient is in float32, and its square must fit.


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


def _numbers(answers: Any, names: Sequence[str]) -> Tensor:
    values = np.array([_number(answer, name) for answer, name in zip(answers, names, strict=True)])
    require_finite(
        values,
        lambda value, index: (
            f"The reward is {value} for {names[index[0]]}. No update was made. "
            "Check it for a division by zero or a log of zero."
        ),
    )
    if abs(values[row := int(abs(values).argmax())]) > LARGEST:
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
