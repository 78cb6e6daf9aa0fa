"""The PPO workloads on which speed is measured."""

import functools
from dataclasses import dataclass, replace

import gymnasium
import numpy as np
from torch import nn

import upswing as up
from upswing.base.overrides import pinned
from upswing.compiler.kernels.processor import BF16_DOT

# Without the instructions, the speed of bf16 is unmeasured.
PRECISIONS = ("float32", "bf16") if BF16_DOT else ("float32",)


def stateless_cartpole():
    env = gymnasium.make("CartPole-v1")
    high = env.observation_space.high[::2]
    return gymnasium.wrappers.TransformObservation(env, lambda obs: obs[::2], gymnasium.spaces.Box(-high, high))


class Frames(gymnasium.Env):
    """Costs next to nothing. It shows one of 16 fixed frames, and pays for the action that goes with that frame."""

    action_space = gymnasium.spaces.Discrete(4)

    def __init__(self, shape, dtype, high):
        self.observation_space = gymnasium.spaces.Box(0, high, shape, dtype)
        self.frames = np.random.default_rng(0).integers(0, high + 1, (16, *shape)).astype(dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.order, self.age = self.np_random.integers(16, size=101).tolist(), 0
        return self.frames[self.order[0]], {}

    def step(self, action):
        reward, self.age = float(action == self.order[self.age] % 4), self.age + 1
        return self.frames[self.order[self.age]], reward, self.age == 100, False, {}


class BoardTrunk(nn.Sequential):
    def __init__(self, space):
        super().__init__(nn.Conv2d(4, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 8 * 8, 128), nn.ReLU())


class NatureCNN(nn.Sequential):
    def __init__(self, space):
        super().__init__(
            *(nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(64 * 7 * 7, 512), nn.ReLU()),
        )

    def forward(self, frames):
        return super().forward(frames / 255)


@dataclass(frozen=True)
class Workload:
    env: object
    network: up.Network
    envs: int
    rollout_steps: int
    epochs: int
    minibatches: int
    updates: int
    gamma: float = 0.99
    lr: float = 1e-3


WORKLOADS = {
    "mlp": Workload("CartPole-v1", up.Network(), 16, 128, 4, 4, 75),
    "lstm": Workload(
        stateless_cartpole,
        up.Network((64,), memory="lstm", shared=True),
        16,
        128,
        4,
        4,
        60,
    ),
    "pendulum": Workload("Pendulum-v1", up.Network(activation="relu"), 4, 1024, 2, 16, 75, gamma=0.9),
    "wide": Workload("CartPole-v1", up.Network((128, 128)), 4096, 32, 2, 4, 10),
    "board": Workload(
        functools.partial(Frames, (4, 10, 10), np.float32, 1),
        up.Network((), encoder=BoardTrunk, shared=True),
        *(16, 128, 4, 4, 20),
    ),
    "atari": Workload(
        functools.partial(Frames, (4, 84, 84), np.uint8, 255),
        up.Network((), encoder=NatureCNN, shared=True),
        *(8, 128, 4, 4, 6),
        lr=2.5e-4,
    ),
}


def with_network(name, **changes):
    return replace(WORKLOADS[name], network=replace(WORKLOADS[name].network, **changes))


def make_trainer(work, env=None, engine="native", threads=1, **options):
    objective = up.PPO(lr=work.lr, gamma=work.gamma, epochs=work.epochs, minibatches=work.minibatches, anneal_to=1)
    sizes = {"num_envs": work.envs, "rollout_steps": work.rollout_steps}
    options = {"seed": 0, "engine": engine, "threads": threads, **sizes, **options}
    return up.Trainer(env or work.env, pinned(objective), pinned(work.network), **options)
