"""Calling a user's functions on texts. What one raises surfaces, and what is no number is refused, with its text."""

import asyncio
import inspect
import numbers
import operator
import shlex
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import Decimal
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from upswing.base.coroutines import wait_for
from upswing.base.errors import ConfigError, GuardError
from upswing.base.findings import Finding
from upswing.base.guards import require_finite
from upswing.base.imports import import_users
from upswing.runs.folder import RunFolder

LARGEST = 1e18  # A gradient is in float32, and its square must fit.
CONCURRENCY = 64


class NotedCall(NamedTuple):
    """`note` is added to whatever `function()` raises."""

    function: Callable[[], Any]
    note: str


class RewardRequest(NamedTuple):
    """A reward's `function` with its arguments, each a list over N texts. Unless `is_batched`, it gets one each."""

    function: Callable[..., Any]
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]
    is_batched: bool


def import_named(name: str, what: str = "reward") -> Any:
    """The function or class that `MODULE:NAME` names."""
    module, _, attribute = name.rpartition(":" if ":" in name else ".")
    try:
        return operator.attrgetter(attribute)(import_users(module, f"the {what}"))
    except (ImportError, AttributeError, ValueError, ConfigError) as error:
        cause = error.__context__ if isinstance(error, ConfigError) else error
        raise ConfigError(
            f"Cannot import the {what} {name!r}: {cause}. For score() in ./rewards.py, write rewards:score."
        ) from None


def resume_command(run: RunFolder, *, reward: bool = True, env: bool = False) -> str:
    """The command that goes on with a run whose `reward` or `env` is code, which no run saves."""
    flags = {"--reward MODULE:FUNCTION": reward, "--env MODULE:CLASS": env}
    return " ".join(["upswing resume", shlex.quote(str(run.path)), *(flag for flag in flags if flags[flag])])


def results_of(calls: Sequence[NotedCall], concurrency: int = CONCURRENCY) -> list[Any]:
    """Plain functions run in turn, in this thread. Then the async ones run together, `concurrency` at a time."""
    results: list[Any] = []
    try:
        for function, note in calls:
            with _noting(note):
                results.append(function())
    except BaseException:
        for unstarted in filter(inspect.iscoroutine, results):
            unstarted.close()
        raise
    pending = {place: result for place, result in enumerate(results) if inspect.isawaitable(result)}

    async def finish_all() -> list[Any]:
        turn = asyncio.Semaphore(concurrency)

        async def finish(place: int, result: Awaitable[Any]) -> None:
            async with turn:
                with _noting(calls[place].note):
                    results[place] = await result

        return await asyncio.gather(*map(finish, pending, pending.values()), return_exceptions=True)

    for error in filter(None, wait_for(finish_all()) if pending else ()):
        raise error
    return results


def rewards_of(
    requests: Sequence[RewardRequest], names: Sequence[str], *, optional: bool = False, concurrency: int = CONCURRENCY
) -> list[Tensor]:
    """Each request's float64 rewards `[N]` for the texts that `names` quote. If `optional`, None becomes NaN."""
    calls = [_calls(request, names) for request in requests]
    results, rewards = iter(results_of([call for own in calls for call in own], concurrency)), []
    for request, own in zip(requests, calls, strict=True):
        answers = next(results) if request.is_batched else list(islice(results, len(own)))
        if not hasattr(answers, "__len__") or getattr(answers, "ndim", 1) == 0 or len(answers) != len(names):
            raise ConfigError(
                f"The reward got {len(names):,} texts and returned {answers!r:.60}. "
                "A batched reward must return one number for each."
            )
        rewards.append(as_rewards(answers, names, optional=optional))
    return rewards


def as_rewards(answers: Any, names: Sequence[str], *, optional: bool = False) -> Tensor:
    is_missing = [optional and answer is None for answer in answers]
    given = zip(answers, names, is_missing, strict=True)
    values = np.array([0.0 if missing else _number(answer, name) for answer, name, missing in given])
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
    return torch.from_numpy(np.where(is_missing, np.nan, values))


def _calls(request: RewardRequest, names: Sequence[str]) -> list[NotedCall]:
    function, arguments, keywords, is_batched = request
    if is_batched:
        note = f"The reward raised this on one of {len(names):,} texts:\n  " + "\n  ".join(names[:64])
        return [NotedCall(partial(function, *arguments, **keywords), note)]
    return [
        NotedCall(
            partial(function, *(each[row] for each in arguments), **{key: each[row] for key, each in keywords.items()}),
            f"The reward raised this on {name}.",
        )
        for row, name in enumerate(names)
    ]


@contextmanager
def _noting(note: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise


def _number(answer: Any, name: str) -> float:
    if isinstance(answer, Tensor | np.ndarray | np.generic) and answer.reshape(-1).shape == (1,):
        answer = answer.item()
    if not isinstance(answer, numbers.Real | Decimal):
        advice = " If it takes a list of texts, set batched_reward." if isinstance(answer, list) else ""
        raise ConfigError(f"The reward returned {answer!r:.60} for {name}. It must return one number.{advice}")
    return float(answer)
