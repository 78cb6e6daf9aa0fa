"""The `Envs` protocol, and the helpers with which an adapter writes an env's results into a rollout."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any, Protocol, runtime_checkable

import numpy as np

from upswing.base.errors import EnvError
from upswing.envs.rollout import Rollout
from upswing.nn.spaces.interface import Interface
from upswing.nn.spaces.observations import MASK


class SubprocessError(EnvError):
    """An env's subprocess died, or met an error that is not one of ours."""


class Envs(Protocol):
    """`size` envs that write straight into a rollout. Nothing past this sees an autoreset mode or an agent dict."""

    interface: Interface
    size: int
    identity: int  # Equal for two batches that play the same env objects.

    def reset(self, rollout: Rollout, seed: int) -> None:
        """Start every episode anew, in the rollout's first row."""

    def step(self, rollout: Rollout, t: int) -> None:
        """Take `action[t]`, and write step t's reward and ends and row t + 1."""

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        """On every env, between rollouts. An unknown name is a `ConfigError`, and changes nothing."""

    def close(self) -> None:
        """Close the envs that Upswing made."""


@runtime_checkable
class HasWorld(Protocol):
    """Envs of several agents, which can show a central critic their whole state."""

    def measure_world(self) -> None:
        """Put the size of that state in the interface. It is called before the first reset."""


def observe(rollout: Rollout, t: int, b: int, a: int, obs: Any, info: Any, mask: Any = None) -> None:
    """Write what a live agent is shown in row t: its observation, and its mask from wherever there is one."""
    try:
        rollout.observations.write(obs, rollout.obs[t, b, a], rollout.pixels[t, b, a], a)
    except EnvError as error:
        raise located(error, rollout.at_row(t, b, a)) from None
    mask = find_mask(obs, info, mask)
    if mask is not None or len(rollout.actions.spaces) > 1:
        write_mask(rollout, t, b, a, mask)


def find_mask(obs: Any, info: Any, mask: Any) -> Any:
    if mask is None and isinstance(obs, dict):
        mask = obs.get(MASK)
    if mask is None and isinstance(info, dict):
        mask = info.get(MASK)
    return mask


def mask_getter(env: Any) -> Callable[[], Any] | None:
    """What reads a Gymnasium env's `action_masks`, be that a method or a property."""
    if not env.has_wrapper_attr("action_masks"):
        return None
    found = env.get_wrapper_attr("action_masks")
    return found if callable(found) else lambda: env.get_wrapper_attr("action_masks")


def write_mask(rollout: Rollout, t: int, b: int, a: int, mask: Any) -> None:
    rollout.note_mask()
    try:
        rollout.actions.write_mask(mask, rollout.legal[t, b, a], a)
        if not rollout.actions.is_playable(rollout.legal[t, b, a]):
            raise EnvError("The mask leaves no legal action. End the episode there, or allow an action that waits.")
    except EnvError as error:
        raise located(error, rollout.at_row(t, b, a)) from None


def observe_last(rollout: Rollout, t: int, row: int, b: int, a: int, obs: Any) -> None:
    """Write into `row` the observation on which step t ended. Only after a truncation must it be sound."""
    try:
        rollout.observations.write(obs, rollout.obs[row, b, a], rollout.pixels[row, b, a], a)
    except EnvError as error:
        if rollout.truncated[t, b, a]:
            raise located(error, rollout.at_step(t, b, a)) from None


def located(error: EnvError, where: str) -> EnvError:
    return EnvError(f"{where[0].upper()}{where[1:]}: {error}")


def as_reward(reward: Any, rollout: Rollout, t: int, b: int, a: int) -> float:
    try:
        return float(reward) if isinstance(reward, numbers.Real) else float(np.asarray(reward).item())
    except (TypeError, ValueError):
        raise EnvError(f"The reward is {reward!r:.80} {rollout.at_step(t, b, a)}. It must be one number.") from None


def mean_numbers(found: Sequence[Mapping[str, float]], *, over_all: bool = False) -> dict[str, float]:
    """The mean of each key, over the dicts that have it. With `over_all`, the others count as 0."""
    totals: dict[str, float] = {}
    counts: dict[str, int] = {}
    for keys, alike in groupby(found, tuple):
        rows = [each.values() for each in alike]
        for key, total in zip(keys, map(sum, zip(*rows, strict=True)), strict=True):
            totals[key], counts[key] = totals.get(key, 0.0) + total, counts.get(key, 0) + len(rows)
    return {key: total / (len(found) if over_all else counts[key]) for key, total in totals.items()}
