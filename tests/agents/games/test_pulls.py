"""Where each pull leaves a player who chooses among a good move, a bad one and an illegal one."""

import math

import numpy as np
import pytest
from gymnasium.spaces import Discrete

import upswing as up
from tests import toys
from upswing.envs import Task


def reset(state, obs, rng):
    obs[0] = 0


def step(state, action, obs, rng):
    return 1.0 - action[0], True


def mask(state, legal):
    legal[:] = True, True, False


CHOICE = Task(Discrete(1), Discrete(3), [0], reset, step, mask=mask)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "chance"),
    [
        ({}, 0),
        ({"magnet_weight": 1, "magnet_every": 1000}, 1 / (1 + math.e)),  # The uniform first policy times exp(reward).
        ({"magnet_weight": 1, "magnet_every": 10}, 0),
        ({"uniform_weight": 0.2}, 0.6 - math.sqrt(0.26)),  # The root of 0.1 / p - 0.1 / (1 - p) = 1.
    ],
)
def test_the_chance_of_the_bad_move(settings, chance):
    objective = up.IMPALA(lr=0.05, entropy_weight=0, normalize_returns=False, anneal_to=0, **settings)
    trainer = toys.trainer(CHOICE, objective, up.Network(()), num_envs=128, rollout_steps=2)
    trainer.train(256 * 200)
    found = trainer.agent().probabilities(0, mask=np.array([1, 1, 0]))
    assert found == pytest.approx([1 - chance, chance, 0], abs=0.015)


def test_uniform_play_needs_discrete_actions():
    with pytest.raises(up.UpswingError, match="uniform_weight needs discrete actions"):
        toys.trainer("upswing/Pendulum-v1", up.PPO(uniform_weight=0.1)).step()
