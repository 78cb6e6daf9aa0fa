"""Finds the first bad number in a rollout, before anything learns from it."""

from typing import Any

import numpy as np

from upswing.agents.sources.divergence import explain_divergence
from upswing.base.errors import GuardError
from upswing.base.findings import Finding
from upswing.envs.rollout import Rollout
from upswing.nn.policy import Policy

LARGEST = 1e30  # Of a reward. Past it, sums of rewards overflow float32.


def check_rollout(rollout: Rollout, policy: Policy, steps: int | None = None) -> None:
    """Stop at the earliest bad observation, policy output or reward in the first `steps` steps, or in all.

    The earliest is the cause: a NaN action makes NaN observations, and the other way round.
    """
    steps = rollout.steps if steps is None else steps
    truncated, counted = rollout.truncated[:steps], rollout.counted[:steps]
    spliced = truncated & (rollout.start[1 : steps + 1] | rollout.interface.takes_turns)
    used = rollout.valid[: steps + 1].copy()
    used[1:] |= truncated & ~spliced

    def faults(rows: slice) -> np.ndarray:
        return rollout.observations.faults(rollout.obs[rows], rollout.pixels[rows])

    found: list[tuple[int, int, Finding]] = []  # When, in which order within that step, and what.
    if at := _first(faults(slice(steps + 1)), used):
        where = rollout.at_row(*at) if rollout.valid[at] else rollout.at_step(at[0] - 1, *at[1:])
        found.append((at[0], 0, _bad_observation(rollout, at, where)))
    if spliced.any() and (at := _first(faults(slice(rollout.final(0), rollout.final(steps))), spliced)):
        found.append((at[0], 3, _bad_observation(rollout, (rollout.final(at[0]), *at[1:]), rollout.at_step(*at))))
    if at := _first(~np.isfinite(rollout.log_prob[:steps]), counted):
        message = (
            f"The policy's output is not finite {rollout.at_step(*at)}. {explain_divergence(policy, rollout, at[1])}"
        )
        found.append((at[0], 1, Finding("non-finite", message)))
    if at := _first(~(np.abs(rollout.reward[:steps]) <= LARGEST), counted | rollout.interface.takes_turns):
        found.append((at[0], 2, bad_reward(rollout, at)))
    if found:
        raise GuardError(min(found, key=lambda fault: fault[:2])[2])


def bad_reward(rollout: Rollout, at: tuple[int, ...]) -> Finding:
    advice = "Check the env's reward for a division by zero or an overflow."
    return Finding("non-finite", f"reward is {rollout.reward[at]:g} {rollout.at_step(*at)}. {advice}")


def _first(bad: np.ndarray, used: np.ndarray) -> Any:
    """The index of the first entry that is both, or None."""
    if not (bad.any() and (bad & used).any()):
        return None
    return tuple(np.argwhere(bad & used)[0].tolist())


def _bad_observation(rollout: Rollout, at: tuple[int, ...], where: str) -> Finding:
    what, is_outside = rollout.observations.describe(rollout.obs[at], rollout.pixels[at])
    message = f"{what} {where}. Check how the env computes its observation."
    return Finding("outside-space" if is_outside else "non-finite", message)
