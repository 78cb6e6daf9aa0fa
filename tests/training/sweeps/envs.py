"""An env for sweeps, in a module that a trial's process can import quickly."""

import os

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


class Pays(gymnasium.Env):
    """Pays `reward` for its one step, whatever is done."""

    observation_space, action_space = Box(-1, 1, (1,)), Discrete(2)

    def __init__(self, reward=0.0, dies=False):
        self.reward, self.dies = float(reward), dies

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if self.dies:
            os._exit(3)
        return np.zeros(1, np.float32), self.reward, True, False, {}
