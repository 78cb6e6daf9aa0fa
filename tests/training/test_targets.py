"""On a CPU, float32 targets take compiled short cuts. In float64 they take the plain way."""

import pytest
import torch
from torch.testing import assert_close

import upswing as up
from tests import toys
from upswing.training import targets
from upswing.training.targets import explained_variance

SHAPE = 7, 5, 2
NOISE = torch.randn(3, *SHAPE, generator=torch.Generator().manual_seed(0))
CASES = {
    "plain": NOISE[0],
    "tiny": 1e-20 * NOISE[0],
    "far from zero": 1e3 + NOISE[0],
    "equal": torch.full(SHAPE, 0.25),
    "not contiguous": NOISE[0].transpose(0, 1).contiguous().transpose(0, 1),
}


def transitions(valid, value):
    zeros = torch.zeros(SHAPE)
    unread = dict.fromkeys(("fields", "reward_unit", "progress", "updates", "rollout", "read"))
    return up.Transitions(zeros, value, zeros, ~valid, ~valid, valid, zeros, all_valid=bool(valid.all()), **unread)


@pytest.mark.parametrize("valid", [NOISE[1] < 9, NOISE[1] > 0], ids=["all", "some"])
@pytest.mark.parametrize("case", CASES)
def test_the_compiled_statistics_equal_the_plain_ones(case, valid):
    x = CASES[case] if valid.all() else CASES[case].where(valid, torch.nan)
    steps = transitions(valid, x + 0.5 * CASES[case].std() * NOISE[2])
    assert_close(steps.standardize(x), steps.standardize(x.double()).float())
    assert explained_variance(steps, x) == pytest.approx(float(explained_variance(steps, x.double())), abs=1e-5)


def test_advantages_that_differ_only_by_rounding_are_zero_and_a_nan_is_kept():
    steps = transitions(NOISE[1] < 9, NOISE[2])
    assert not steps.standardize(1 + 1e-7 * NOISE[0]).any()
    assert steps.standardize(NOISE[0].where(NOISE[1] < 1, torch.nan)).isnan().all()


def test_the_compiled_transitions_equal_the_plain_ones(monkeypatch):
    trainer = toys.trainer("CartPole-v1", num_envs=3, rollout_steps=29, env_kwargs={"max_episode_steps": 14})
    trainer.step()
    engine, rollout = trainer._state.learner.engine, trainer._state.source.collect()
    rollout.valid[5, 1], rollout.reward[5, 1] = False, torch.nan
    assert rollout.truncated.any()
    compiled = targets.transitions(engine, rollout)
    monkeypatch.setattr(targets, "is_constant_array", lambda tensor: False)
    plain = targets.transitions(engine, rollout)
    assert_close(*([*each, each.valid, each.reward_unit] for each in (compiled, plain)))
