"""SOAP: both engines against a plain statement of it, and what it is for."""

import copy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import upswing as up
from tests import toys
from upswing.engines import soap
from upswing.engines.choice import make_engine
from upswing.engines.interface import Optimizer
from upswing.engines.torch.optimizer import GuardedAdam, GuardedSoap

SOAP = Optimizer(soap=True, critic_factor=3.0)


def test_a_step_is_adams_in_the_eigenvectors_of_the_gradients_so_far():
    torch.manual_seed(0)
    layer, gradients = nn.Linear(4, 3, bias=False), torch.randn(9, 3, 4)
    optimizer = GuardedSoap(layer, lr=0.1, betas=(0.9, 0.0), eps=1e-12)
    for number, gradient in enumerate(gradients):
        if number == 8:
            optimizer.renew_bases()
        layer.weight.grad, before = gradient.clone(), layer.weight.detach().clone()
        optimizer.apply()

    earlier = gradients[:8]
    left, right = (torch.linalg.eigh((each @ each.mT).sum(0)).eigenvectors for each in (earlier, earlier.mT))
    mean = sum(0.1 * 0.9 ** (8 - k) * each for k, each in enumerate(gradients)) / (1 - 0.9**9)
    step = left @ ((left.T @ mean @ right) / (left.T @ gradients[8] @ right).abs()) @ right.T
    torch.testing.assert_close(before - layer.weight.detach(), 0.1 * step, rtol=0.02, atol=2e-3)


def test_it_fits_correlated_inputs_where_adam_crawls():
    def error(kind):
        torch.manual_seed(0)
        x = torch.randn(256, 1) + 0.03 * torch.randn(256, 8)
        y, layer = (x - x.mean(1, keepdim=True)) @ torch.randn(8, 4) * 3, nn.Linear(8, 4, bias=False)
        optimizer = kind(layer, lr=0.1, betas=(0.9, 0.95))
        for step in range(300):
            optimizer.lr = 0.1 * (1 - step / 300)
            getattr(optimizer, "renew_bases", list)()
            optimizer.step((layer(x) - y).square().mean())
        return (layer(x) - y).square().mean().item()

    assert error(GuardedSoap) < error(GuardedAdam) / 10


@pytest.mark.parametrize("rank", [0, 1, 5])
@pytest.mark.parametrize("size", [1e-18, 1.0, 1e12])
def test_bases_stay_orthonormal_whatever_the_gradients_were(rank, size):
    torch.manual_seed(0)
    weight = torch.zeros(64, 64)
    state = {"mean": torch.randn(64, 64), "square": weight, "steps": torch.tensor(7.0), **soap.first_bases(weight)}
    vectors, length = torch.randn(64, rank) * size * (torch.rand(64, 1) < 0.5), state["mean"].norm()
    state["covariance_0"] += vectors @ vectors.T
    soap.renew(state)
    torch.testing.assert_close(state["basis_0"].T @ state["basis_0"], torch.eye(64))
    torch.testing.assert_close(state["mean"].norm(), length)


def fitting(engine, rollout, lr=1e-2, size=1.0):
    objective, rng = up.PPO(epochs=2, minibatches=2, bounds_weight=0.1), np.random.default_rng(0)
    names = "advantage", "return", "value"
    targets = {name: size * torch.from_numpy(rng.standard_normal(rollout.log_prob.shape, np.float32)) for name in names}
    engine.fit(rollout, objective.draw().indexes(rollout, rng), objective, targets, lr)


@pytest.mark.parametrize(("observations", "threads"), [(Box(-1, 1, (3,)), 1), (Discrete(soap.WIDEST + 1), 2)])
def test_the_engines_agree_and_take_over_from_each_other(observations, threads, monkeypatch):
    monkeypatch.setattr("upswing.engines.native.blocks.LEAST_SHARE", 1)
    monkeypatch.setattr("upswing.engines.native.optimizer.LEAST_SHARE", 1)
    policy = toys.policy(up.Network((5,), critic_hidden=(6, 4), soft_clip=True), observations, Box(-1, 1, (2,)))
    policy.action_head.linear.bias.data += 1
    twin, start = copy.deepcopy(policy), toys.weights(policy)
    engines = [
        make_engine(each, name, 0.5, threads, optimizer=SOAP)[0] for each, name in ((policy, "native"), (twin, "torch"))
    ]
    rollout = toys.random_rollout(policy, 8, 8)
    for _ in range(3):
        for engine in engines:
            fitting(engine, rollout)
        torch.testing.assert_close(toys.weights(policy), toys.weights(twin), rtol=0, atol=5e-4)
        states = [engine.state() for engine in engines]
        for engine, state in zip(engines, reversed(states), strict=True):
            engine.load_state(state)
    assert float(states[0]["actor.dense.0.weight"]["renewed"]) == 8
    assert (toys.weights(policy) - start).abs().max() > 0.05


@pytest.mark.parametrize("name", ["native", "torch"])
def test_the_critic_steps_further_and_a_broken_gradient_leaves_no_trace(name):
    policy = toys.policy(up.Network((5,)))
    engine, rollout = make_engine(policy, name, optimizer=SOAP)[0], toys.random_rollout(policy, 8, 8)
    before = copy.deepcopy(policy)
    fitting(engine, rollout, lr=1e-4)
    actor, critic = (
        (each(policy).dense[0].bias - each(before).dense[0].bias).abs().max().item()
        for each in (lambda made: made.actor, lambda made: made.critic)
    )
    assert 2 < critic / actor < 4.5

    weights = toys.weights(policy)
    fitting(engine, rollout, size=np.nan)
    assert torch.equal(toys.weights(policy), weights)
    assert all(np.isfinite(np.asarray(part)).all() for each in engine.state().values() for part in each.values())
