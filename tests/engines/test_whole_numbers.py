"""Whole numbers are exact: proved so, or looked at as they run, or left to torch. And large spaces of them."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from torch import nn

import upswing as up
from tests import toys
from tests.engines.test_own_code import assert_learn_alike
from upswing.compiler.graph.analysis import Bounds, Intervals
from upswing.compiler.graph.nodes import Leaf, apply
from upswing.compiler.torch_frontend.rules import RULES


class Hashed(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.code, self.table = code, nn.Embedding(64, 5)
        self.register_buffer("factor", torch.tensor(3))

    def forward(self, obs):
        return self.table(self.code(self, obs.reshape(len(obs), -1)))


def hashing(space, code, engine, **options):
    network = up.Network((), encoder=lambda _: Hashed(code), shared=True)
    return toys.trainer(lambda: toys.Random(copy.deepcopy(space)), up.PPO(epochs=1), network, engine=engine, **options)


def is_looked_at(trainer):
    actor = trainer._state.learner.engine.actor(trainer._state.learner.rollout, None)
    actor.begin()
    return actor.compiled is None


@pytest.mark.parametrize(
    ("space", "code", "looked_at"),
    [
        (Discrete(10**7), lambda _, ids: ids[:, 0] % 1000 * 10007 % 64, False),
        (MultiDiscrete([9, 7]), lambda module, at: (at[:, 0] * 7 + at[:, 1]) // module.factor, False),
        (Box(0, 1, (2,)), lambda _, x: (x * 8).long().clamp(0, 7).sum(1), False),
        (Box(0, 999, (1,), np.int64), lambda _, ids: ids[:, 0].long() * 31 % 50, True),
    ],
)
def test_ordinary_integer_code_stays_native(space, code, looked_at):
    trainers = [hashing(space, code, engine) for engine in ("native", "torch")]
    assert_learn_alike(trainers, updates=1)
    assert is_looked_at(trainers[0]) == looked_at
    assert trainers[0].policy.inputs.output_size < 10  # No one-hot is made for an encoder's own choices.


def test_numbers_that_a_space_lets_grow_too_large_are_refused_at_once():
    with pytest.raises(up.UpswingError, match=r"whole numbers that reach 16,777,216 \(test_whole_numbers.py, line"):
        hashing(Discrete(1000), lambda _, ids: ids[:, 0] * 20011 % 50, "native")


class Rolling(nn.Module):
    """Its state grows too large at the fourth step of an episode."""

    output_size = 5

    def __init__(self, _):
        super().__init__()
        self.table = nn.Embedding(50, 5)

    def initial_state(self):
        return (torch.tensor(1),)

    def forward(self, x, state):
        code = state[0] * 101 + (x[:, 0] > 0)
        return self.table(code % 50), (code,)


def test_torch_takes_over_at_the_step_whose_numbers_grow_too_large(capsys):
    network = up.Network((), memory=Rolling, shared=True)
    trainers = [toys.trainer(toys.Random, None, network, engine=engine, progress=True) for engine in ("auto", "torch")]
    assert trainers[0].engine_name == "native"
    assert_learn_alike(trainers, updates=2)
    assert "native cannot run whole numbers that reach 16,777,216" in capsys.readouterr().err


def test_a_buffer_that_grows_is_proved_anew():
    trainers = [
        hashing(Discrete(1000), lambda module, ids: ids[:, 0] * module.factor % 50, engine)
        for engine in ("auto", "torch")
    ]
    assert_learn_alike(trainers, lambda each: each.policy.actor.encoder.module.factor.fill_(3 + each.steps * 9999), 2)
    assert trainers[0].engine_name == "torch"


def test_a_loss_whose_numbers_grow_too_large_goes_to_torch_by_itself():
    @dataclasses.dataclass(frozen=True)
    class Own(up.PPO):
        def loss(self, samples):
            return super().loss(samples) + samples.value * ((samples.action + 5000) * 20011 % 7)

    trainers = [toys.trainer(toys.Random, Own(epochs=1), engine=engine) for engine in ("native", "torch")]
    assert_learn_alike(trainers, updates=2)
    assert "whole numbers" in trainers[0]._state.learner.engine.loss_obstacle


@pytest.mark.parametrize("name", ["add", "sub", "mul", "floor_divide", "fmod", "remainder", "maximum", "clamp_max"])
def test_bounds_hold_every_value(name):
    rng = np.random.default_rng(0)
    for ends in np.sort(rng.integers(-9, 10, (50, 2, 2))).tolist():
        intervals, leaves = Intervals(), [Leaf(k, ()) for k in range(2)]
        for leaf, (low, high) in zip(leaves, ends, strict=True):
            intervals.declare(leaf, Bounds(low, high))
        a, b = (torch.arange(low, high + 1.0) for low, high in ends)
        values = getattr(torch, name)(a[:, None], b)
        result = RULES[name](*leaves)
        for node, found in ((result, values), (apply("abs", result), values.abs())):
            low, high, may_be_nan = intervals.of(node)
            assert ((low <= found) & (found <= high) | found.isnan() & may_be_nan).all(), ends


def test_many_choices_are_no_wide_layer():
    assert toys.trainer(lambda: toys.Random(Discrete(33_000)), threads=4).engine_name == "native"
