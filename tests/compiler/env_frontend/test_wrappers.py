"""Gymnasium's wrappers and spaces, and a user's own wrappers, compile as they are written."""

import copy
import time

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers

from tests.compiler.env_frontend.twins import Base, agree, play

SPACES = {
    "box": lambda: spaces.Box(-2, 3, (2, 3)),
    "open box": lambda: spaces.Box(np.float32([-np.inf, 0, -np.inf]), np.float32([np.inf, np.inf, 1])),
    "whole box": lambda: spaces.Box(0, 9, (3,), np.int64),
    "discrete": lambda: spaces.Discrete(4, start=-1),
    "multi-discrete": lambda: spaces.MultiDiscrete([2, 4, 3]),
    "multi-binary": lambda: spaces.MultiBinary(3),
    "tuple": lambda: spaces.Tuple((spaces.Discrete(3), spaces.Box(0, 1, (2,)))),
    "dict": lambda: spaces.Dict(
        at=spaces.Box(0, 1, (2,)), has=spaces.Dict(key=spaces.Discrete(2)), on=spaces.MultiBinary(3)
    ),
}


class Sampling(gymnasium.Env):
    """It shows samples of its observation space that were drawn beforehand, and keeps its action."""

    def __init__(self, observations="box", actions="discrete"):
        self.observation_space, self.action_space = SPACES[observations](), SPACES[actions]()
        self.observation_space.seed(0)
        self.samples = [self.observation_space.sample() for _ in range(20)]

    def observe(self):
        return copy.deepcopy(self.samples[self.np_random.integers(20)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observe(), {}

    def step(self, action):
        self.age += 1
        self.action = action
        return self.observe(), self.np_random.normal(), self.age == 6, False, {"age": self.age}


@pytest.mark.parametrize("space", SPACES)
def test_each_space_is_sampled_tested_and_flattened(space):
    class Flattening(Sampling):
        def step(self, action):
            obs, (_, *rest) = self.observation_space.sample(), super().step(action)
            self.flat = spaces.flatten(self.observation_space, obs)
            self.back = spaces.unflatten(self.observation_space, self.flat.copy())
            self.facts = (
                obs in self.observation_space,
                self.action_space.contains(action),
                spaces.flatdim(self.observation_space),
            )
            return obs, *rest

    agree(lambda: Flattening(space, space if space != "open box" else "box"))


class Centred(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return observation - observation.mean()


class Mirrored(gymnasium.ActionWrapper):
    def action(self, action):
        return 1 - action


class Shaped(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward + self.unwrapped.age * self.get_wrapper_attr("age") / self.action_space.n


def _timed(env):
    return wrappers.TimeLimit(env, 4)


WRAPPED = {
    "TimeLimit": lambda: _timed(Sampling()),
    "checks": lambda: wrappers.OrderEnforcing(wrappers.PassiveEnvChecker(Sampling())),
    "FlattenObservation": lambda: wrappers.FlattenObservation(Sampling("dict")),
    "FrameStackObservation": lambda: wrappers.FrameStackObservation(Sampling(), 3),
    "FrameStackObservation of a dict": lambda: wrappers.FrameStackObservation(Sampling("dict"), 2, padding_type="zero"),
    "ClipAction": lambda: wrappers.ClipAction(Sampling(actions="box")),
    "RescaleAction": lambda: wrappers.RescaleAction(Sampling(actions="box"), np.float32(0), np.float32(1)),
    "RescaleObservation": lambda: wrappers.RescaleObservation(Sampling(), np.float32(-1), np.float32(1)),
    "TransformObservation": lambda: wrappers.TransformObservation(Sampling(), np.tanh, None),
    "TransformReward": lambda: wrappers.TransformReward(Sampling(), lambda reward: reward / 4),
    "TransformAction": lambda: wrappers.TransformAction(Sampling(), lambda action: action - 1, spaces.Discrete(4)),
    "ClipReward": lambda: wrappers.ClipReward(Sampling(), 0, 1),
    "FilterObservation": lambda: wrappers.FilterObservation(Sampling("dict"), ["at", "on"]),
    "TimeAwareObservation": lambda: wrappers.TimeAwareObservation(_timed(Sampling())),
    "TimeAwareObservation of a dict": lambda: wrappers.TimeAwareObservation(
        _timed(Sampling("dict")), flatten=False, normalize_time=True
    ),
    "DtypeObservation": lambda: wrappers.DtypeObservation(Sampling("whole box"), np.float32),
    "ReshapeObservation": lambda: wrappers.ReshapeObservation(Sampling(), (3, 2)),
    "StickyAction": lambda: wrappers.StickyAction(Sampling(), 0.5),
    "DelayObservation": lambda: wrappers.DelayObservation(Sampling(), 2),
    "MaxAndSkipObservation": lambda: wrappers.MaxAndSkipObservation(Sampling(), 4),
    "NormalizeObservation": lambda: wrappers.NormalizeObservation(Sampling()),
    "NormalizeReward": lambda: wrappers.NormalizeReward(Sampling()),
    "a user's own": lambda: Shaped(Mirrored(Centred(Sampling()))),
}


@pytest.mark.parametrize("wrapper", WRAPPED)
def test_a_wrapped_env_agrees_with_python(wrapper):
    agree(WRAPPED[wrapper])


def test_episode_statistics_are_recorded_with_the_true_time():
    def make():
        return wrappers.RecordEpisodeStatistics(Sampling())

    began = time.perf_counter()
    ours, theirs = (play(make, compiled=compiled) for compiled in (True, False))
    env, plain = ours.batch.plain.envs[0], theirs.batch.envs[0]
    assert not ours.in_python and env.episode_count == plain.episode_count == 5
    np.testing.assert_allclose(env.return_queue, plain.return_queue)
    assert began < env.episode_start_time < time.perf_counter()


class Masked(Base):
    def legal(self):
        return np.arange(5) % 3 != self.age % 3

    def act(self, action):
        assert action % 3 != (self.age - 1) % 3


class MaskedByMethod(Masked):
    def action_masks(self):
        return list(self.legal())


class MaskedInInfo(Masked):
    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"action_mask": self.legal().astype(np.int8)}

    def step(self, action):
        return *super().step(action)[:4], {"action_mask": self.legal().astype(np.int8)}


@pytest.mark.parametrize("env", [MaskedByMethod, MaskedInInfo])
def test_masks_come_through_wrappers(env):
    assert not agree(lambda: _timed(env())).rollouts[0]["legal"].all()
