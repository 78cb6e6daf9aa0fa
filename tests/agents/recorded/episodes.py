"""Episodes that the tests of recorded data share."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

import upswing as up


class Cue(gymnasium.Env):
    """Shows a sign at first and then zeros. The last step pays for the action that matches the sign."""

    observation_space, action_space = Box(-1, 1, (1,)), Discrete(2)

    def __init__(self, length=1):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.age = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.sign - 1]), {}

    def step(self, action):
        self.age += 1
        over = self.age == self.length
        return np.float32([0]), float(over and action == self.sign), over, False, {}


def cues(count, length=1, right=0.3):
    """By a player who is right in that share of the episodes."""
    rng, last = np.random.default_rng(0), np.arange(length) == length - 1
    return [
        {
            "observations": np.float32([2 * sign - 1, *[0] * length])[:, None],
            "actions": np.full(length, sign if is_right else 1 - sign),
            "rewards": 1.0 * (last & is_right),
            "terminations": last.copy(),
            "truncations": np.zeros(length, bool),
        }
        for sign, is_right in zip(rng.integers(2, size=count), rng.random(count) < right, strict=True)
    ]


def offline(env, data, objective=None, network=None, **options):
    defaults = {"seed": 0, "progress": False, "num_envs": 3, "rollout_steps": 8}
    return up.Trainer(env, objective or up.Cloning(epochs=1, minibatches=1), network, data=data, **(defaults | options))
