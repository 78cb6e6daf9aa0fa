"""The running statistics of a user's own wrapper are named, and nothing else is mistaken for them."""

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import SyncVectorEnv

import upswing as up
from tests import toys
from upswing.doctor import check_env
from upswing.envs.normalisers import running_statistics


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


class Scaled(gymnasium.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.squares = self.seen = 0

    def reward(self, reward):
        self.squares, self.seen = self.squares + reward**2, self.seen + 1
        return reward / np.sqrt(self.squares / self.seen)


class Encouraged(Scaled):
    """A bonus that fades, which is no normaliser."""

    def reward(self, reward):
        bonus, self.squares = 1 / (1 + self.squares), self.squares + reward**2
        return reward + bonus


@pytest.mark.parametrize(
    ("wrap", "named"),
    [
        (Centred, "Centred normalises observations"),
        (Scaled, "Scaled normalises rewards"),
        (lambda env: wrappers.TimeLimit(Shrunk(env), 9), "Shrunk normalises observations"),
        (lambda env: SyncVectorEnv([lambda: Centred(env)]), "Centred"),
    ],
)
def test_a_users_own_normaliser_is_refused_in_training_and_in_evaluation(wrap, named):
    with pytest.raises(up.UpswingError, match=named):
        toys.trainer(lambda: wrap(toys.Random()), num_envs=1, engine="torch")
    with pytest.raises(up.UpswingError, match=named):
        up.evaluate(up.Agent(toys.policy(up.Network()), "torch"), lambda: wrap(toys.Random()), episodes=1)


def test_other_memory_across_episodes_is_named_and_trains():
    with pytest.warns(up.UpswingWarning, match="Encouraged makes of rewards depends on earlier episodes"):
        assert toys.trainer(lambda: Encouraged(toys.Random()), engine="torch").step()["steps"] == 16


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
