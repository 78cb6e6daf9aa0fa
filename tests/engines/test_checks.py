"""What notices that a recording no longer holds: the watch on what it read, and the comparison with the module."""

import array
import random

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import upswing as up
from tests import toys
from tests.engines.test_own_code import Encoder, assert_learn_alike, make
from upswing.compiler.torch_frontend.watch import Watch
from upswing.engines.native.comparison import Comparison
from upswing.engines.native.engine import NativeEngine

LONG = 10_007


@pytest.mark.parametrize(
    ("constant", "change"),
    [
        (np.zeros(LONG), lambda table: table.put(4321, 1)),
        (np.zeros((LONG, 2)).T, lambda table: table.put(4321, 1)),
        (np.zeros((2, 3)), lambda table: table.resize((3, 2))),
        (array.array("f", [0] * LONG), lambda table: table.reverse() or table.append(1)),
        ([[0] for _ in range(LONG)], lambda table: table[4321].append(1)),
        ({k: {"gain": 0} for k in range(LONG)}, lambda table: table[4321].update(gain=1)),
        ({"left": 1}, lambda table: table.update(right=table.pop("left"))),
        (np.random.RandomState(0), lambda rng: rng.rand()),
        (random.Random(0), lambda rng: rng.random()),
    ],
)
def test_any_change_to_a_constant_is_seen(constant, change):
    watch = Watch(lambda: constant)
    assert not watch.has_changed()
    change(constant)
    assert watch.has_changed()


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table.data[4321].add_(1),
        lambda table: np.add.at(table.numpy(), 4321, 1),
        lambda table: setattr(table, "data", table + 1),
    ],
)
def test_any_change_to_a_tensor_is_acted_on(change):
    tables = [torch.ones(LONG) for _ in range(2)]
    trainers = [
        make(lambda _, x, table=table: x * table.data[4321], engine)
        for table, engine in zip(tables, ("native", "torch"), strict=True)
    ]
    assert_learn_alike(trainers, lambda trainer: change(tables[trainers.index(trainer)]), 2)


def compared(after):
    network = up.Network((), encoder=lambda _: Encoder(after), shared=True)
    policy = toys.policy(network, Box(-1, 1, (4,)))
    rollout = toys.random_rollout(policy, 20, 10)
    comparison = Comparison(policy, rollout, rollout.units(), thorough=False)
    return policy, rollout, comparison, comparison._expected.copy()


@pytest.mark.parametrize("wrong", [1.0, np.nan])
def test_one_row_in_hundreds_that_differs_counts(wrong):
    *_, comparison, found = compared(lambda _, x: x.tanh())
    assert not comparison.differing(found).any()
    found[0, 157, 0, 0] += wrong
    assert np.argwhere(comparison.differing(found)).tolist() == [[0, 157, 0]]
    assert not comparison.is_rounding(found)


def test_a_comparison_that_rounding_tips_is_no_alarm():
    policy, rollout, *_ = compared(lambda _, x: (x > 0).float())
    dense, index = policy.actor.encoder.module.dense, rollout.units()
    seen = []
    with torch.no_grad(), dense.register_forward_hook(lambda *call: seen.append(call[2])):
        Comparison(policy, rollout, index, thorough=False)
        dense.bias -= seen[0][7] + 1e-6  # Row 7 is now just short of the threshold,
        comparison = Comparison(policy, rollout, index, thorough=False)
        dense.bias += 2e-6  # and now just past it.
        found = Comparison(policy, rollout, index, thorough=False)._expected
    assert np.argwhere(comparison.differing(found)).tolist() == [[0, 7, 0]]
    assert comparison.is_rounding(found)


def test_a_hidden_change_to_few_rows_is_not_learnt_from(monkeypatch):
    def rarely(_, x):
        return x + getattr(random, "GAIN", 0.5) * (x[:, :1].sin() * 1e3).round().remainder(100).eq(0)

    network = up.Network((), encoder=lambda _: Encoder(rarely), shared=True)
    trainer = toys.trainer("upswing/CartPole-v1", None, network, engine="native", num_envs=16, rollout_steps=128)
    trainer.step()
    engine = trainer._state.learner.engine
    before = engine._state
    monkeypatch.setattr(random, "GAIN", 3.0, raising=False)
    trainer.step()
    assert engine._state is not before


def test_a_module_that_looks_across_its_batch_is_refused_even_if_that_is_one_block():
    policy, rollout, *_ = compared(lambda _, x: x - x.mean(0))
    targets = dict.fromkeys(("advantage", "return"), torch.ones(rollout.reward.shape))
    with pytest.raises(up.UpswingError, match="looks across its batch"):
        NativeEngine(policy).fit(rollout, [rollout.units()[:, :16]], up.PPO(), targets, 0.0)


@pytest.mark.parametrize("where", ["between updates", "reward_transforms", "lr_schedule"])
def test_a_weight_that_the_users_code_sets_is_kept_on_a_compiled_env(where):
    def set_bias(result):
        trainer.policy.value_head.bias.data.fill_(trainer.steps)
        return result

    own = {"reward_transforms": [lambda steps: set_bias(steps.reward)], "lr_schedule": lambda _: set_bias(1.0)}
    objective = up.PPO(lr=1e-6, epochs=1, center_values=False, **{name: own[name] for name in own.keys() & {where}})
    trainer = toys.trainer("CartPole-v1", objective, engine="native", compile_env=True)
    for _ in range(3):
        before = trainer.steps if where in own else set_bias(trainer.steps)
        trainer.step()
        assert trainer.policy.value_head.bias.item() == pytest.approx(before, abs=1e-3)
