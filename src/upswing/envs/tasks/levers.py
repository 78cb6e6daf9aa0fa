"""The lever game of Sukhbaatar et al. (2016)."""

import numpy as np
from gymnasium.spaces import Discrete
from numpy.random import Generator

from upswing.base.settings import checked
from upswing.envs.tasks.rules import Array
from upswing.envs.tasks.task import TeamTask


def levers(levers: int = 5, pool: int = 500) -> TeamTask:
    """As many agents as levers are drawn from a pool. Each sees only its own id, and pulls one lever.

    All get `(distinct levers pulled - 1) / (levers - 1)`, which is 0.59 for five that choose at random.
    """
    levers = checked("levers", levers, int, at_least=2)
    pool = checked("pool", pool, int, at_least=levers)
    return TeamTask(Discrete(pool), Discrete(levers), np.array([pool]), _reset, _step, slots=levers)


def _reset(state: Array, obs: Array, present: Array, rng: Generator) -> None:
    drawn = 0
    while drawn < len(obs):
        obs[drawn, 0] = int(rng.random() * state[0])
        is_new = True
        for earlier in range(drawn):
            is_new &= obs[earlier, 0] != obs[drawn, 0]
        present[drawn] = True
        drawn += is_new


def _step(
    state: Array, action: Array, obs: Array, reward: Array, present: Array, left: Array, rng: Generator
) -> tuple[bool, bool]:
    distinct = 0
    for agent in range(len(action)):
        is_new = True
        for earlier in range(agent):
            is_new &= action[earlier, 0] != action[agent, 0]
        distinct += is_new
    for agent in range(len(action)):
        reward[agent] = (distinct - 1) / (len(action) - 1)
    return True, False
