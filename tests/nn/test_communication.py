import dataclasses
import math

import pytest
import torch
from gymnasium.spaces import Box, MultiDiscrete
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import upswing as up
from tests import toys
from upswing.nn import Communication, EmbeddingSum
from upswing.nn.communication import Channel
from upswing.nn.trunk import Steps

SYMMETRIC = [
    {},
    {"hops": 1},
    {"attention": True},
    {"hops": 4, "share_hops": False},
    {"skip": False},
    {"layers": 2, "nonlinearity": "relu"},
    {"nonlinearity": "none"},
    {"encoder": "linear"},
    {"decoder": "linear"},
    {"decoder": "nonlinear"},
    {"symbols": 3},
    {"symbols": 3, "decoder": "linear"},
]
OPTIONS = [*SYMMETRIC, {"share_agents": False}, {"fully_connected": True}, {"range": 1.0}, {"neighbours": True}]


def module(options, agents=5):
    torch.manual_seed(0)
    return Communication(3, 4, up.CommNet(**options), agents=agents)


def test_one_hop_is_the_papers_equation():
    comm, x = Communication(4, config=up.CommNet(hops=1)), torch.randn(3, 4)
    heard = torch.stack([(x[1] + x[2]) / 2, (x[0] + x[2]) / 2, (x[0] + x[1]) / 2])
    layer = comm.hops[0].update[0]
    assert_close(comm(x), torch.tanh(layer(torch.cat([x, heard, x], -1))))


@pytest.mark.parametrize("options", SYMMETRIC, ids=str)
def test_permuting_agents_permutes_the_outputs(options):
    comm, x, order = module(options), torch.randn(2, 5, 3), torch.tensor([3, 0, 4, 1, 2])
    present = torch.tensor([[1, 1, 0, 1, 1], [0, 1, 1, 1, 0]])
    assert_close(comm(x[:, order], present[:, order]), comm(x, present)[:, order])


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_an_absent_agent_changes_nothing_and_a_present_one_does(options):
    comm, x, present = module(options), 3 * torch.randn(20, 5, 3), (torch.arange(5) != 2).expand(20, 5)
    before = comm(x, present)
    x[:, 2] = math.nan
    assert torch.equal(comm(x, present)[present], before[present])
    assert all(part.isfinite().all() for part in torch.autograd.grad(comm(x, present).sum(), comm.entry[0].weight))
    x[:, 0] *= -1
    assert not torch.allclose(comm(x, present)[:, 1], before[:, 1])


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_lone_agent_hears_zero(options):
    comm, x = module(options), torch.randn(5, 3)
    alone = comm(x, torch.arange(5) == 1)[1]
    comm.muted = True
    assert_close(alone, comm(x)[1])


def test_a_neighbour_mask_limits_who_is_heard():
    comm, x = module({"hops": 1}), torch.randn(5, 3)
    assert_close(comm(x, neighbours=torch.ones(5, 5)), comm(x))
    groups = torch.tensor([0, 0, 1, 1, 1])
    assert_close(comm(x, neighbours=groups[:, None] == groups), torch.cat([comm(x[:2]), comm(x[2:])]))


def test_attention_begins_by_hearing_those_that_are_alike():
    torch.manual_seed(0)
    comm, x = Communication(32, config=up.CommNet(hops=1, attention=True)), torch.randn(6, 32)
    x[1] = x[0] + 0.1 * x[1]
    sway = torch.autograd.grad(comm(x.requires_grad_())[0].sum(), x)[0].norm(dim=1)
    assert sway[1] > 10 * sway[2:].max()


@pytest.mark.parametrize(
    ("options", "agents", "attends"),
    [({}, 64, True), ({}, 65, False), ({"symbols": 3}, 2, False), ({"attention": False}, 2, False)],
)
def test_attention_is_the_default_where_it_suits(options, agents, attends):
    assert up.CommNet(**options).among(agents).attention is attends


@pytest.mark.parametrize("bypass", [False, True])
def test_with_the_bypass_a_policy_still_sees_when_its_hops_give_nothing(bypass):
    policy = toys.policy(up.Network(comm=up.CommNet(bypass=bypass)), agents=2)
    for weight in policy.actor.comm.parameters():
        nn.init.zeros_(weight)
    action = policy(Steps(torch.randn(1, 1, 2, 3), torch.zeros(1, 1, 2, dtype=torch.bool)), ()).action
    assert torch.equal(action[0, 0, 0], action[0, 0, 1]) != bypass


def test_mean_messages_cost_in_proportion_to_the_agents():
    comm, flops = module({}), []
    for agents in (10, 100_000):  # A table of pairs would not fit in memory.
        with FlopCounterMode(display=False) as counter:
            comm(torch.zeros(agents, 3))
        flops.append(counter.get_total_flops())
    assert flops[1] == 10_000 * flops[0]


def test_symbols_are_drawn_by_their_probabilities_and_rescored_as_said():
    comm, x, present = (
        module({"symbols": 3, "hops": 1}),
        torch.randn(1, 5, 3).expand(3000, 5, 3),
        torch.ones(3000, 5) > 0,
    )
    _, said = comm.talk(x, Channel(present, noise=torch.rand(3000, 5, 1)))
    frequency = (said.symbols[:, 0, 0] == said.symbols[0, 0, 0]).float().mean()
    assert frequency == pytest.approx(said.log_prob[0, 0].exp().item(), abs=0.03)
    assert_close(comm.talk(x, Channel(present, symbols=said.symbols))[1], said)


@pytest.mark.slow
@pytest.mark.parametrize("agents", [2, 200])
@pytest.mark.parametrize(
    ("memory", "options"), [*(("rnn", each) for each in OPTIONS), ("lstm", {}), ("gru", {}), (None, {})], ids=str
)
@torch.no_grad()
def test_a_thousand_steps_stay_bounded(memory, options, agents):
    network = up.Network(hidden=(), memory=memory, memory_size=2, shared=True, comm=up.CommNet(**options))
    policy = toys.policy(network, agents=agents)
    for weight in policy.parameters():
        nn.init.normal_(weight)
    start = torch.zeros(1000, 1, agents, dtype=torch.bool)
    near = (
        (torch.rand(agents, agents) < 0.5).expand(1000, 1, -1, -1) if {"range", "neighbours"} & set(options) else None
    )
    steps = Steps(torch.randn(1000, 1, agents, 3), start, channel=Channel(~start, near))
    assert policy(steps, policy.initial_state(agents)).action.abs().max() < 20


class Unbounded(nn.Module):
    output_size = 4

    def __init__(self, input_size):
        super().__init__()
        self.recur = nn.Linear(4, 4)
        nn.init.constant_(self.recur.weight, 1.0)

    def initial_state(self):
        return (torch.ones(4),)

    def forward(self, x, state):
        y = torch.relu(self.recur(state[0]) + x)
        return y, (y,)


def test_a_choice_that_diverges_is_stopped_with_the_layer_and_the_growth():
    network = up.Network(memory=Unbounded, memory_size=4, comm=up.CommNet())
    trainer = toys.trainer(lambda: toys.Shifts({"a": (0, 99), "b": (0, 99)}), network=network, rollout_steps=64)
    with pytest.raises(up.UpswingError, match=r"layer \w+.memory.cell.recur.*about (4|3.9)\S* times a call"):
        trainer.step()


@pytest.mark.slow
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("memory", [None, "gru"])
def test_every_option_trains_every_weight(memory, options):
    network = up.Network(hidden=(5,), memory=memory, memory_size=4, comm=up.CommNet(**options))
    for shared in (False, True):
        trainer = toys.trainer(toys.Shifts, up.PPO(epochs=1), dataclasses.replace(network, shared=shared))
        before = [weight.clone() for weight in trainer.policy.parameters()]
        trainer.step()
        assert not any(map(torch.equal, before, trainer.policy.parameters()))


def test_the_embedding_sum_is_a_dense_layer_on_active_features():
    encoder = EmbeddingSum(MultiDiscrete([3, 4], start=[-1, 2]), size=5)
    assert_close(encoder(torch.tensor([[-1, 5]]))[0], encoder.vectors[0] + encoder.vectors[6])
    counting = EmbeddingSum(Box(0, 9, (3,)))
    assert_close(counting(torch.tensor([[2.0, 0, 1]]))[0], 2 * counting.vectors[0] + counting.vectors[2])


@pytest.mark.parametrize(("x", "present"), [(torch.zeros(2, 5, 7), None), (torch.zeros(2, 5, 3), torch.ones(2, 1))])
def test_a_wrong_shape_is_named(x, present):
    with pytest.raises(up.UpswingError, match="has shape"):
        module({})(x, present)


def test_a_single_agent_cannot_talk():
    with pytest.raises(up.UpswingError, match="needs a team"):
        toys.trainer(toys.Counter, network=up.Network(comm=up.CommNet()))
