"""What an actor needs besides observations: noise to draw with, and its own last action and reward."""

import numpy as np

from upswing.data.rollout import Rollout
from upswing.kernels import inputs
from upswing.kernels.program import PerStep, Program


def make_noise(rollout: Rollout) -> np.ndarray:
    return np.zeros((*rollout.log_prob.shape, rollout.actions.width + rollout.symbols.shape[-1]), np.float32)


def draw_noise(noise: np.ndarray, rollout: Rollout, rng: np.random.Generator) -> None:
    """Normal for real actions and uniform for the rest. Both engines turn the same noise into the same actions."""
    real = noise[..., rollout.actions.real]
    if real.size < noise.size:
        rng.random(dtype=np.float32, out=noise)
    real[:] = rng.standard_normal(real.shape, np.float32)


def record_look_back(rollout: Rollout) -> Program | None:
    """The calls that show step t's action and reward with the observation that it led to, if they are inputs."""
    layout, actions = rollout.observations, rollout.actions
    if not layout.looks_back:
        return None
    obs, start, action, reward = (
        array.reshape(len(array), rollout.slots[0].size, -1)
        for array in (rollout.obs, rollout.start, rollout.action, rollout.reward)
    )
    program = Program()
    for taken, blank, columns in (
        (action[..., actions.discrete], -1.0, layout.previous_choices),
        (action[..., actions.real], 0.0, layout.previous_numbers),
        (reward, 0.0, layout.previous_reward),
    ):
        if columns.stop > columns.start:
            shown = PerStep(obs[1:, :, columns]), PerStep(obs[rollout.final(0) :, :, columns])
            program.add(inputs.remember, PerStep(taken), PerStep(start[1:, :, 0]), blank, *shown)
    return program
