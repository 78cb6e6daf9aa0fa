"""Finds the first bad number in a rollout, before anything learns from it."""

from typing import Any

import numpy as np

from upswing.base.errors import GuardError
from upswing.base.findings import Finding
from upswing.data.rollout import Rollout
from upswing.nn.policy import Policy
from upswing.sources.divergence import explain_divergence

LARGEST = float(np.finfo(np.float32).max)


def check_rollout(rollout: Rollout, policy: Policy, steps: int | None = None) -> None:
    """Stop at the earliest bad observation, policy output or reward in the first `steps` steps, or in all.

    The earliest is the cause: a NaN action makes NaN observations, and the other way round.
    """
    steps = rollout.steps if steps is None else steps
    obs, truncated, counted = rollout.obs, rollout.truncated[:steps], rollout.counted[:steps]
    spliced = truncated & rollout.start[1 : steps + 1]
    used = rollout.valid[: steps + 1].copy()
    used[1:] |= truncated & ~spliced
    final = obs[rollout.final(0) : rollout.final(steps)]
    faults = rollout.observations.faults

    found: list[tuple[int, int, str]] = []  # When, in which order within that step, and what.
    if at := _first(faults(obs[: steps + 1]), used[..., None]):
        where = rollout.at_row(*at[:3]) if rollout.valid[at[:3]] else rollout.at_step(at[0] - 1, *at[1:3])
        found.append((at[0], 0, _bad_observation(rollout, obs, at, where)))
    if spliced.any() and (at := _first(faults(final), spliced[..., None])):
        found.append((at[0], 3, _bad_observation(rollout, final, at, rollout.at_step(*at[:3]))))
    if at := _first(~np.isfinite(rollout.log_prob[:steps]), counted):
        t, b, a = at
        cause = explain_divergence(policy, rollout, b)
        found.append((t, 1, f"The policy's output is not finite {rollout.at_step(t, b, a)}. {cause}"))
    if at := _first(~(np.abs(rollout.reward[:steps]) <= LARGEST), counted):
        advice = "Check the env's reward for a division by zero or an overflow."
        found.append((at[0], 2, f"reward is {rollout.reward[at]:g} {rollout.at_step(*at)}. {advice}"))
    if found:
        message = min(found)[2]
        raise GuardError(Finding("outside-space" if "(outside " in message else "non-finite", message))


def _first(bad: np.ndarray, used: np.ndarray) -> Any:
    """The index of the first entry that is both, or None."""
    if not (bad.any() and (bad & used).any()):
        return None
    return tuple(np.argwhere(bad & used)[0].tolist())


def _bad_observation(rollout: Rollout, obs: np.ndarray, at: tuple[int, ...], where: str) -> str:
    what = rollout.observations.describe(obs[at[:3]], at[3])
    return f"{what} {where}. Check how the env computes its observation."
