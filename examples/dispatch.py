"""Jobs go to a varying number of machines, and the rule to match: the machine that would finish the job first."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Dispatch(gym.Env):
    """Each step sends one job to a machine, and costs the time until it is done. Faster machines use more energy."""

    def __init__(self, fewest=4, most=12, jobs=100):
        self.fewest, self.most, self.jobs = fewest, most, jobs
        machines = spaces.Box(0, np.inf, (most, 2))  # The speed and the backlog of each, padded with zeros.
        self.observation_space = spaces.Dict(machines=machines, job=spaces.Box(0, np.inf, (1,)))
        self.action_space = spaces.Discrete(most)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        count = self.np_random.integers(self.fewest, self.most + 1)
        self.speed = self.np_random.uniform(0.5, 2.0, self.most) * (np.arange(self.most) < count)
        self.backlog, self.done = np.zeros(self.most), 0
        return self._next_job()

    def step(self, action):
        speed, size = self.speed[action], self.size
        self.backlog[action] += size / speed
        wait, self.done = self.backlog[action], self.done + 1
        gap = self.np_random.exponential(1.1 / (0.85 * self.speed.sum()))  # The machines are busy 85% of the time.
        self.backlog = np.maximum(self.backlog - gap, 0)
        obs, info = self._next_job()
        return obs, -float(wait), False, self.done == self.jobs, info | {"energy": size * speed**2}

    def _next_job(self):
        self.size = self.np_random.uniform(0.2, 2.0)
        machines = np.stack([self.speed, self.backlog], 1).astype(np.float32)
        return {"machines": machines, "job": np.float32([self.size])}, {"action_mask": self.speed > 0}


def earliest_finish(obs):
    speed, backlog = obs["machines"].T
    return int(np.where(speed > 0, backlog + obs["job"] / np.maximum(speed, 1e-9), np.inf).argmin())
