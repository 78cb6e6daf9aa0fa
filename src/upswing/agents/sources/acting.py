"""What an actor needs besides observations: noise to draw with, its own last action and reward, and the world."""

import numpy as np

from upswing.compiler.kernels.jit import Array, kernel
from upswing.compiler.program import PerStep, Program
from upswing.envs.rollout import Rollout


def make_noise(rollout: Rollout) -> np.ndarray:
    return np.zeros((*rollout.log_prob.shape, rollout.actions.width + rollout.symbols.shape[-1]), np.float32)


def draw_noise(noise: np.ndarray, rollout: Rollout, rng: np.random.Generator) -> None:
    """Normal for real actions and uniform for the rest. Both engines turn the same noise into the same actions."""
    real = noise[..., rollout.actions.real]
    if real.size < noise.size:
        rng.random(dtype=np.float32, out=noise)
    if real.size:
        real[:] = rng.standard_normal(real.shape, np.float32)


@kernel
def correlate(noise: Array, before: Array, correlation: float) -> None:
    """Make standard normal `noise [T, B, A, K]` follow on from the row `before` it. It stays standard normal."""
    fresh = np.sqrt(1 - correlation**2)
    for t, b, a, k in np.ndindex(noise.shape):
        noise[t, b, a, k] = fresh * noise[t, b, a, k] + correlation * (noise[t - 1, b, a, k] if t else before[b, a, k])


def show_previous(rollout: Rollout, rows: Array, action: Array, reward: Array, start: Array) -> None:
    """Write the previous `action [..., width]` and `reward [...]` into observation `rows`, blank at a `start [...]`.

    It is the plain twin of the calls that `record_look_back` makes for them.
    """
    for taken, blank, columns in _previous_inputs(rollout, action, reward[..., None]):
        rows[..., columns] = np.where(start[..., None], blank, taken)


def record_look_back(rollout: Rollout) -> Program | None:
    """The calls that add to the observations which step t led to: its action, its reward and the world, as wanted."""
    layout = rollout.observations
    if not (layout.looks_back or rollout.world.size):
        return None
    obs, start, action, reward = (
        array.reshape(len(array), rollout.slots[0].size, -1)
        for array in (rollout.obs, rollout.start, rollout.action, rollout.reward)
    )
    program = Program()
    for taken, blank, columns in _previous_inputs(rollout, action, reward):
        shown = PerStep(obs[1:, :, columns]), PerStep(obs[rollout.final(0) :, :, columns])
        program.add(_show_taken, PerStep(taken), PerStep(start[1:, :, 0]), blank, *shown)
    if rollout.world.size:
        for first in (1, rollout.final(0)):
            program.add_per_step(_show_to_all, rollout.world[first:], rollout.obs[first:, ..., layout.world])
    return program


def _previous_inputs(rollout: Rollout, action: Array, reward: Array) -> list[tuple[Array, float, slice]]:
    """For each that the policy has: its values, what stands in at an episode's start, and its columns."""
    layout, actions = rollout.observations, rollout.actions
    inputs = (
        (action[..., actions.discrete], -1.0, layout.previous_choices),
        (action[..., actions.real], 0.0, layout.previous_numbers),
        (reward, 0.0, layout.previous_reward),
    )
    return [(taken, blank, columns) for taken, blank, columns in inputs if columns.stop > columns.start]


@kernel
def _show_to_all(world: Array, obs: Array) -> None:
    """`obs [B, A, K] = world [B, K]`."""
    for b, a, k in np.ndindex(obs.shape):
        obs[b, a, k] = world[b, k]


@kernel
def _show_taken(taken: Array, start: Array, blank: float, following: Array, final: Array) -> None:
    """Show `taken [N, K]` with the next observation, unless it starts an episode, and with the final one."""
    for i in range(taken.shape[0]):
        for j in range(taken.shape[1]):
            final[i, j] = taken[i, j]
            following[i, j] = blank if start[i] else taken[i, j]
