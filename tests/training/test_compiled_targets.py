"""Recorded targets equal torch's, follow every change, and leave to torch what they could not follow."""

import itertools
import math
import time
from dataclasses import dataclass

import pytest
import torch
from torch.testing import assert_close

import upswing as up
from tests import toys
from upswing.training import compiled_targets
from upswing.training.compiled_targets import CompiledTargets
from upswing.training.targets import estimates, transitions

KNOBS = {"scale": 2.0}
COUNTER = itertools.count(1)


@pytest.fixture(scope="module")
def steps_of():
    """Fresh steps of one rollout, with terminations, truncations, a further field and slots that do not count."""
    trainer = toys.trainer("CartPole-v1", num_envs=3, rollout_steps=29, env_kwargs={"max_episode_steps": 14})
    engine, source = trainer._state.learner.engine, trainer._state.source

    def steps_of(updates=99):
        rollout = source.collect()
        rollout.valid[5, 1] = False
        rollout.add_field("cost")[:] = rollout.log_prob**2
        return lambda: transitions(engine, rollout, 0.5, updates)

    return steps_of


def assert_as_in_torch(compiled, objective, steps):
    found, expected = compiled(objective, steps()), estimates(objective, steps())
    assert_close(found.targets, expected.targets, atol=1e-4, rtol=1e-4)
    metrics = [{name: float(each) for name, each in side.metrics.items()} for side in (found, expected)]
    assert metrics[0] == pytest.approx(metrics[1], abs=1e-4)


@dataclass(frozen=True)
class Own(up.PPO):
    def targets(self, steps):
        steps.log("cost", steps.fields["cost"])
        bonus = KNOBS["scale"] * steps.observation[..., 2].abs() / steps.reward_unit + math.sqrt(2) * steps.action
        return super().targets(steps) | {"bonus": torch.stack([bonus, steps.log_prob], -1)}


@pytest.mark.parametrize("objective", [up.PPO(), up.IMPALA(upgo_weight=1), up.AWR(), up.Reinforce(), Own()], ids=type)
def test_they_equal_torchs_and_a_new_discount_needs_no_new_recording(objective, steps_of):
    compiled, objective = CompiledTargets(), objective.with_settings(gamma=0.6, horizon_growth=9)
    for progress in (0, 0.5, 1):
        assert_as_in_torch(compiled, objective.at(progress), steps_of())
    assert (compiled.obstacle, compiled._recordings) == (None, 1)


def test_a_changed_global_or_setting_is_followed(steps_of, monkeypatch):
    compiled, objective = CompiledTargets(), Own()
    assert_as_in_torch(compiled, objective, steps_of())
    monkeypatch.setitem(KNOBS, "scale", 5.0)
    assert_as_in_torch(compiled, objective, steps_of())
    assert_as_in_torch(compiled, objective.with_settings(lam=0.2), steps_of())
    assert (compiled.obstacle, compiled._recordings) == (None, 3)


@dataclass(frozen=True)
class Further(up.PPO):
    extra: object = None

    def targets(self, steps):
        return super().targets(steps) | {"extra": self.extra(steps)}


def with_import(steps):
    import os

    return steps.reward * len(os.environ)


@pytest.mark.parametrize(
    "extra",
    [
        lambda steps: steps.reward * (steps.updates > 50),
        lambda steps: steps.reward * steps.progress,
        lambda steps: steps.reward * int(steps.rollout.ended.sum()),
        lambda steps: steps.reward * float(steps.value.max()),
        lambda steps: steps.reward * (time.time() > 0),
        lambda steps: steps.reward * (next(COUNTER) > 0),
        lambda steps: steps.value.sort(0).values,
        lambda steps: steps.value > 0,
        with_import,
    ],
)
def test_what_a_replay_could_get_wrong_stays_in_torch(extra, steps_of):
    for function in (lambda steps: 2 * steps.reward, extra):
        assert_as_in_torch(compiled := CompiledTargets(), Further(extra=function), steps_of())
        assert bool(compiled.obstacle) == (function is extra)


def test_a_side_effect_happens_once_an_update(steps_of):
    calls = []

    @dataclass(frozen=True)
    class Counting(up.PPO):
        def targets(self, steps):
            calls.append(1)
            return super().targets(steps)

    compiled, objective = CompiledTargets(), Counting()
    for _ in range(3):
        compiled(objective, steps_of()())
    assert len(calls) == 3


def test_advantages_that_differ_only_by_rounding_are_zero():
    @dataclass(frozen=True)
    class Level(up.PPO):
        def targets(self, steps):
            return {"level": steps.standardize(0.1 + 0 * steps.value), "tiny": steps.standardize(1e-25 * steps.value)}

    learner = (trainer := toys.trainer("CartPole-v1", num_envs=61, rollout_steps=500))._state.learner
    steps = transitions(learner.engine, trainer._state.source.collect(), 0, 99)
    targets = (compiled := CompiledTargets())(Level(), steps).targets
    assert not compiled.obstacle
    assert not targets["level"].any()
    assert targets["tiny"].std() == pytest.approx(1, abs=1e-3)


def test_training_goes_as_it_does_in_torch(monkeypatch):
    def metrics(first_update):
        monkeypatch.setattr(compiled_targets, "FIRST_UPDATE", first_update)
        trainer = toys.trainer("CartPole-v1", up.PPO(epochs=1, magnet_weight=0.1), num_envs=3, rollout_steps=29)
        found = [trainer.step() for _ in range(3)][-1]
        return {name: each for name, each in found.items() if "second" not in name}, trainer._state.learner._estimates

    (found, compiled), (expected, unused) = metrics(1), metrics(99)
    assert (compiled.obstacle, compiled._recordings, unused._recordings) == (None, 1, 0)
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-5)
