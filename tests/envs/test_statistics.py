"""The running statistics of a user's own wrapper are named, and nothing else is mistaken for them."""

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import SyncVectorEnv

import upswing as up
from tests import toys
from upswing.doctor import check_env
from upswing.envs.statistics import running_statistics


class Centred(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.total = self.seen = 0

    def observation(self, obs):
        self.total, self.seen = self.total + obs, self.seen + 1
        return obs - self.total / self.seen


class CentredInEachEpisode(Centred):
    def reset(self, **arguments):
        self.total = self.seen = 0
        return super().reset(**arguments)


class Shrunk(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.largest = np.full(3, 1e-3)

    def step(self, action):
        obs, *rest = self.env.step(action)
        self.largest = np.maximum(self.largest, np.abs(obs))
        return obs / self.largest, *rest


class Noisy(gymnasium.ObservationWrapper):
    def __init__(self, env, rng):
        super().__init__(env)
        self.normal, self.size = rng.normal, 0.1

    def observation(self, obs):
        return obs + self.size * self.normal(size=3)


class Untouchable(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.delay = 0.5

    def step(self, action):
        pytest.fail("It holds no arrays, so it must not be run.")


def frozen(env):
    env = wrappers.NormalizeObservation(env)
    env.update_running_mean = False
    return env


@pytest.mark.parametrize(
    ("wrap", "named"),
    [
        (Centred, "Centred scales observations"),
        (lambda env: wrappers.TimeLimit(Shrunk(env), 9), "Shrunk scales observations"),
        (lambda env: SyncVectorEnv([lambda: Centred(env)]), "Centred"),
    ],
)
def test_running_statistics_are_named_in_training_and_in_evaluation(wrap, named):
    with pytest.warns(up.UpswingWarning, match=named):
        trainer = toys.trainer(lambda: wrap(toys.Random()), num_envs=1, engine="torch")
    with pytest.warns(up.UpswingWarning, match=named):
        up.evaluate(trainer.agent(), lambda: wrap(toys.Random()), episodes=1)


@pytest.mark.parametrize(
    "wrap",
    [
        CentredInEachEpisode,
        Untouchable,
        frozen,
        lambda env: Noisy(env, np.random),
        lambda env: Noisy(env, np.random.default_rng(0)),
        lambda env: wrappers.FrameStackObservation(env, 2),
    ],
)
def test_other_state_is_left_alone(wrap):
    assert running_statistics(wrap(toys.Random())) is None


def test_looking_changes_neither_the_wrapper_nor_the_env():
    env = Centred(toys.Random())
    assert running_statistics(env)
    assert (env.seen, env.unwrapped.calls) == (0, 0)


@pytest.mark.parametrize("wrap", [Centred, wrappers.NormalizeObservation])
def test_check_env_names_the_wrapper_and_not_the_seed(wrap):
    codes = {finding.code for finding in check_env(lambda: wrap(toys.Random()), steps=20).findings}
    assert "running-statistics" in codes and "ignored-seed" not in codes
