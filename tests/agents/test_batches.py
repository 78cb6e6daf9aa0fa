import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import batch_space, iterate

import upswing as up
from tests import toys
from upswing.agents.batches import padded_size
from upswing.agents.stepper import NONE, find_fault
from upswing.nn.policy import Policy
from upswing.nn.spaces.interface import Interface

NESTED = Dict(arm=Box(-1, 1, (2, 3)), rest=Tuple([Discrete(4, start=2), MultiBinary(2)]))
MIXED = Dict(pick=MultiDiscrete([3, 2]), push=Box(-2, 2, (2,)))
LOOKING_BACK = up.Network((16,), memory="lstm", memory_size=8, previous_action=True, previous_reward=True)


@pytest.mark.parametrize("engine", ["torch", pytest.param("native", marks=pytest.mark.slow)])
@pytest.mark.parametrize("nested_masks", [False, True])
def test_a_batch_acts_as_its_rows_do_one_by_one(engine, nested_masks):
    size, rng = 5, np.random.default_rng(0)
    agent = up.Agent(toys.policy(LOOKING_BACK, NESTED, MIXED), engine, owns_policy=True)
    singles = [up.Agent(toys.policy(LOOKING_BACK, NESTED, MIXED), "torch") for _ in range(size)]
    observations, actions = batch_space(NESTED, size), batch_space(MIXED, size)
    observations.seed(0)
    for step in range(12):
        obs, reward, mask = observations.sample(), rng.normal(size=size), rng.random((size, 5)) < 0.5
        mask[:, [step % 3, 3 + step % 2]] = True
        start, skip = rng.random((2, size)) < 0.25
        obs["arm"][skip], obs["rest"][0][skip], mask[skip] = np.nan, 99, False
        agent = copy.copy(agent) if step == 6 else agent
        masks = {"pick": (mask[:, :3], mask[:, 3:])} if nested_masks else mask
        action = agent.act_batch(obs, start=start, skip=skip, mask=masks, reward=reward)
        assert actions.contains(action)
        for b, row in enumerate(iterate(observations, obs)):
            if start[b]:
                singles[b].reset()
            if not skip[b]:
                expected = singles[b].act(row, mask=mask[b], reward=reward[b])
                assert action["pick"][b].tolist() == expected["pick"].tolist()
                assert action["push"][b] == pytest.approx(expected["push"], abs=1e-4)


def test_a_vector_envs_info_says_which_rows_have_a_mask():
    agent = up.Agent(toys.policy(up.Network()), "torch")
    obs = np.zeros((3, 3))
    free = agent.act_batch(obs)[0]
    mask = np.zeros((3, 3), np.int8)
    mask[0, free - 1] = mask[2, free - 2] = 1
    info = {"action_mask": mask, "_action_mask": np.array([True, False, True])}
    assert agent.act_batch(obs, info=info).tolist() == [(free - 1) % 3, free, (free - 2) % 3]


def test_drawn_actions_differ_by_row_and_repeat_by_seed():
    agent, draws = up.Agent(toys.policy(up.Network()), "torch"), []
    for _ in range(2):
        agent.reset(seed=3)
        draws.append(agent.act_batch(np.zeros((40, 3)), greedy=False).tolist())
    assert draws[0] == draws[1]
    assert set(draws[0]) == {0, 1, 2}


def test_a_batch_changes_its_size_unless_it_is_remembered():
    plain, remembering = (up.Agent(toys.policy(up.Network(memory=each)), "torch") for each in (None, "gru"))
    assert [len(plain.act_batch(np.zeros((size, 3)))) for size in (3, 4, 70, 1)] == [3, 4, 70, 1]
    remembering.act_batch(np.zeros((3, 3)))
    with pytest.raises(up.UpswingError, match="remembers a batch of 3 rows, and was given 4"):
        remembering.act_batch(np.zeros((4, 3)))
    remembering.reset()
    assert len(remembering.act_batch(np.zeros((4, 3)))) == 4
    assert [padded_size(size) for size in (1, 3, 64, 65, 513, 1000)] == [1, 4, 64, 128, 640, 1024]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"obs": np.zeros(3)}, r"shape \[B, 3\]"),
        ({"obs": np.zeros((0, 3))}, "at least one row"),
        ({"obs": np.zeros((2, 4))}, r"shape \[4\], but its space says \[3\]"),
        ({"obs": [[0, 0, 0], [0, 0, np.nan]]}, r"In row 1, obs\[2\] is nan"),
        ({"mask": np.array([[1, 0, 0], [0, 0, 0]])}, "env 1.*no legal action"),
        ({"mask": np.ones(3, np.bool_)}, "a row for each of its 2"),
        ({"start": [0, 1]}, "start takes a flag for each"),
        ({"skip": [True]}, "skip takes a flag for each"),
    ],
)
def test_a_bad_batch_is_named_and_moves_no_memory(given, message):
    agent, fresh = (up.Agent(toys.policy(up.Network(memory="gru")), "torch") for _ in range(2))
    for each in (agent, fresh):
        each.act_batch(np.ones((2, 3)))
    with pytest.raises(up.UpswingError, match=message):
        agent.act_batch(**{"obs": np.zeros((2, 3)), "start": True} | given)
    for each in (agent, fresh):
        each.act_batch(np.ones((2, 3)))
    np.testing.assert_equal(agent._arrays(), fresh._arrays())


def test_the_kernel_finds_the_faults_that_the_layout_does():
    space = Dict(image=Box(0, 1, (2, 5, 5)), choice=MultiDiscrete([3, 5]), numbers=Box(-1, 1, (3,)))
    layout, rng = toys.policy(up.Network(), space).inputs.layout, np.random.default_rng(0)
    found, fault = set(), np.zeros(1, np.int64)
    for _ in range(200):
        obs, pixels = np.ones((3, layout.width), np.float32), np.ones((3, layout.pixel_count), np.float32)
        (obs if rng.random() < 0.8 else pixels)[rng.integers(3), rng.integers(5)] = rng.choice(
            [-1, 3, 5, np.nan, np.inf]
        )
        valid = rng.random(3) < 0.8
        find_fault(obs, pixels, valid, layout.choices, 0, fault)
        assert fault[0] == [*np.flatnonzero(layout.faults(obs, pixels) & valid), NONE][0]
        found.add(fault.item())
    assert found == {NONE, 0, 1, 2}


@pytest.mark.slow
@pytest.mark.parametrize("reach", [lambda agent: agent.policy, lambda agent: agent.engines["shared"].policy])
def test_an_agent_follows_a_policy_that_was_taken_from_it(reach):
    agent, obs = toys.trainer("Pendulum-v1").agent(), np.ones(3, np.float32)
    before = agent.act(obs)
    up.evaluate(agent, gymnasium.make("Pendulum-v1", max_episode_steps=2), episodes=1)
    assert agent._ownership.is_sole_owner
    policy = reach(agent)
    assert agent.act(obs) == before
    policy.action_head.linear.bias.data += 0.25
    assert agent.act(obs) == pytest.approx(before + 0.5, abs=1e-5)
    policy.actor.dense[1] = torch.nn.ReLU()
    assert agent.act(obs) == pytest.approx(up.Agent(policy, "torch").act(obs), abs=1e-5)


GAIN, SHIFT = 1.0, torch.zeros(3)


class Scaled(torch.nn.Linear):
    def forward(self, obs):
        return GAIN * super().forward(obs + SHIFT)


CHANGES = {
    "a weight": lambda module, patch: module.weight.data.mul_(2),
    "a global": lambda module, patch: patch.setitem(globals(), "GAIN", 2.0),
    "a global tensor": lambda module, patch: SHIFT.add_(1),
    "a hook": lambda module, patch: module.register_forward_hook(lambda _, __, output: -output),
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_an_agent_that_owns_its_policy_follows_a_users_module_in_it(change, monkeypatch):
    made, obs = [], np.ones(3, np.float32)
    network = up.Network((), encoder=lambda space: made.append(Scaled(3, 4)) or made[-1], shared=True)
    policy = toys.policy(network, action_space=Box(-9, 9, (1,)))
    agent, plain = up.Agent(policy, owns_policy=True), up.Agent(policy, "torch")
    before = agent.act(obs)
    assert agent.act(obs) == before
    assert agent._engine.name == "native"
    CHANGES[change](made[0], monkeypatch)
    assert agent.value(obs) == pytest.approx(plain.value(obs), abs=1e-5)
    assert agent.act(obs) == pytest.approx(plain.act(obs), abs=1e-5)
    assert agent.act(obs) != pytest.approx(before, abs=1e-3)


def test_in_a_batch_of_games_each_player_has_a_memory_in_each_row():
    actions = Box(-9, 9, (1,))
    interface = Interface((Box(-1, 1, (3,)),) * 2, (actions,) * 2, True, ("x", "o"), takes_turns=True)
    torch.manual_seed(0)
    policy, rng = Policy(interface, up.Network(memory="gru", previous_action=True)), np.random.default_rng(0)
    agent, *singles = (up.Agent(policy, "torch", contested=False) for _ in range(4))
    for step, player in enumerate("xoxxoxo"):
        obs, start = rng.normal(size=(3, 3)), np.array([step == 3, False, step == 4])
        for b in np.flatnonzero(start):
            singles[b].reset()
        expected = [single.act(row, player=player) for single, row in zip(singles, obs, strict=True)]
        np.testing.assert_allclose(agent.act_batch(obs, start=start, player=player), expected, atol=1e-6)
    with pytest.raises(up.UpswingError, match="this is a team"):
        up.Agent(toys.policy(up.Network(), agents=2), "torch").act_batch(np.zeros((2, 3)))
