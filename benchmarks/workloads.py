"""The three PPO workloads on which speed is measured."""

from dataclasses import dataclass

import gymnasium

import upswing as up


def stateless_cartpole():
    env = gymnasium.make("CartPole-v1")
    high = env.observation_space.high[::2]
    return gymnasium.wrappers.TransformObservation(env, lambda obs: obs[::2], gymnasium.spaces.Box(-high, high))


@dataclass(frozen=True)
class Workload:
    task: str
    python_env: object
    network: up.Network
    envs: int
    rollout_steps: int
    epochs: int
    minibatches: int
    updates: int
    gamma: float = 0.99
    lr: float = 1e-3


WORKLOADS = {
    "mlp": Workload("upswing/CartPole-v1", "CartPole-v1", up.Network(), 16, 128, 4, 4, 75),
    "lstm": Workload(
        "upswing/StatelessCartPole-v0",
        stateless_cartpole,
        up.Network((64,), memory="lstm", shared=True),
        16,
        128,
        4,
        4,
        60,
    ),
    "pendulum": Workload(
        "upswing/Pendulum-v1", "Pendulum-v1", up.Network(activation="relu"), 4, 1024, 2, 16, 75, gamma=0.9
    ),
}


def make_trainer(work, env=None, engine="native", threads=1):
    objective = up.PPO(work.lr, work.gamma, epochs=work.epochs, minibatches=work.minibatches, anneal_to=1)
    sizes = {"num_envs": work.envs, "rollout_steps": work.rollout_steps}
    return up.Trainer(env or work.task, objective, work.network, **sizes, seed=0, engine=engine, threads=threads)
