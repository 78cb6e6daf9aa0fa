"""An env as two functions on arrays: steer a puck to the origin."""

import math

from gymnasium.spaces import Box

import upswing as up
from upswing.envs import Task


def reset(state, obs, rng):
    state[0], state[1] = rng.uniform(-1, 1), rng.uniform(-1, 1)  # position
    state[2] = state[3] = 0  # velocity
    for i in range(4):
        obs[i] = state[i]


def step(state, action, obs, rng):
    for axis in range(2):
        state[2 + axis] = 0.9 * state[2 + axis] + 0.02 * action[axis]
        state[axis] += state[2 + axis]
        obs[axis], obs[2 + axis] = state[axis], state[2 + axis]
    distance = math.hypot(state[0], state[1])
    return -distance, distance < 0.05  # reward, terminated


puck = Task(Box(-math.inf, math.inf, (4,)), Box(-1, 1, (2,)), [0, 0, 0, 0], reset, step, max_steps=100)

if __name__ == "__main__":
    trainer = up.Trainer(puck, seed=0)
    trainer.train(60_000)
    print(up.evaluate(trainer.agent(), puck))
