"""The states of a batch of tasks as one array `[B, size]`: for a curriculum, and as older checkpoints hold them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.wrappers import TimeLimit

from upswing.envs.tasks.rules import Rules


def task_of(env: Any) -> Rules | None:
    """The task that `env` plays on its own `state` array, if it is one."""
    inner = getattr(env, "unwrapped", env)
    task = getattr(inner, "task", None)
    return task if isinstance(task, Rules) and isinstance(inner.state, np.ndarray) else None


def states_of(envs: Sequence[Any]) -> list[np.ndarray]:
    return [getattr(env, "unwrapped", env).state for env in envs]


def load_states(envs: Sequence[Any], saved: Mapping[str, Any]) -> None:
    """Those envs shared one generator, from which each now gets its own. Pendulum's state ended with its gravity."""
    rng = np.random.default_rng()
    rng.bit_generator.state = saved["rng"]
    for env, state, age in zip(envs, saved["states"], saved["ages"], strict=True):
        inner = getattr(env, "unwrapped", env)
        inner.state, inner.np_random = np.array(state[: len(inner.state)]), np.random.default_rng(rng.integers(2**63))
        if task_of(env):
            inner.age = int(age)
        while env is not inner:
            if isinstance(env, TimeLimit):
                vars(env).update(_elapsed_steps=int(age))
            env = env.env
