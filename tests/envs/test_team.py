import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from mpe2 import simple_reference_v3, simple_speaker_listener_v4
from numpy.testing import assert_allclose, assert_array_equal
from pettingzoo.classic.rps import rps

import upswing as up
from tests import toys
from upswing import returns
from upswing.base.guards import Alerts
from upswing.engines.choice import make_engine
from upswing.envs.rollout import Rollout
from upswing.training.guards.zero_sum import ZeroSumCheck
from upswing.training.targets import transitions

TALKING = up.Network(hidden=(4,), memory="lstm", memory_size=4, comm=up.CommNet())


def test_agents_that_leave_and_join_count_only_while_live():
    collector = toys.collector(toys.Shifts, 8)
    rollout = collector.collect()
    assert_array_equal(rollout.counted[:, 0].T, [[1, 0, 0, 0] * 2, [1] * 8, [0, 0, 1, 1] * 2])
    assert_array_equal(np.argwhere((rollout.start[:4] & rollout.counted[:4])[:, 0]), [[0, 0], [0, 1], [2, 2]])
    assert_array_equal(np.argwhere(rollout.terminated[:4, 0]), [[0, 0]])
    assert_array_equal(np.argwhere(rollout.truncated[:4, 0]), [[3, 1], [3, 2]])
    assert [(episode.total, episode.length) for episode in collector.episodes] == [((1 + 8 + 6) / 3, 4)] * 2


@pytest.mark.parametrize("others_stay", [False, True])
def test_one_agent_truncated_and_one_terminated_in_the_same_step(others_stay):
    shifts = {"cut": (0, 1), "over": (0, 1), "other": (0, 1 + others_stay)}
    collector = toys.collector(lambda: toys.Shifts(shifts, terminating=["over"]), 2, network=up.Network(hidden=()))
    with torch.no_grad():
        collector._policy.value_head.weight[:] = torch.tensor([10.0, 0.0])  # Ten times the clock.
    steps = transitions(make_engine(collector._policy)[0], collector.collect(), 0)
    assert_allclose(returns.lambda_returns(*steps, gamma=0.9, lam=0.5)[0, 0, :2], [1 + 9, 2])


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["native", "torch"])
def test_what_absent_slots_hold_changes_no_update(engine):
    results = []
    for junk in (0, np.nan):
        trainer = toys.trainer(toys.Shifts, None, TALKING, engine=engine)
        rollout = trainer._state.source.collect()
        for array in (rollout.obs[:8], rollout.action, rollout.log_prob, rollout.reward):
            array[~rollout.counted] = junk
        toys.learn(trainer, rollout)
        results.append(toys.weights(trainer.policy))
    assert torch.equal(*results)


def test_the_order_of_an_envs_dicts_changes_nothing():
    trainers = [toys.trainer(toys.Shifts, None, TALKING, env_kwargs={"reverse": reverse}) for reverse in (False, True)]
    for trainer in trainers:
        trainer.step()
    assert torch.equal(*(toys.weights(trainer.policy) for trainer in trainers))


@pytest.mark.parametrize(
    ("pay", "steps", "warns"),
    [
        (lambda x, y: (x, -x), 16, True),
        (lambda x, y: (x > 0, x <= 0), 16, True),  # One wins 1, and the other nothing.
        (lambda x, y: (x + y, -3 * x), 6_000, True),
        (lambda x, y: (x + y, -3 * x), 16, False),  # So far it could be chance.
        (lambda x, y: (x, y), 6_000, False),
        (lambda x, y: (x, x), 6_000, False),
        (lambda x, y: (0.1, -0.1), 6_000, False),
    ],
)
@pytest.mark.filterwarnings("ignore::upswing.UpswingWarning")
def test_rewards_that_cancel_are_told_from_those_that_do_not(pay, steps, warns):
    policy, alerts = toys.collector(lambda: toys.Shifts({"a": (0, 4), "b": (0, 4)}), 1)._policy, Alerts()
    rollout = Rollout(policy, steps // 4, 4)
    rollout.reward[..., 0], rollout.reward[..., 1] = pay(*np.random.default_rng(0).normal(size=(2, steps // 4, 4)))
    ZeroSumCheck(alerts).see(rollout)
    assert [finding.code for finding in alerts.findings] == ["rewards-cancel"] * warns


def test_averaging_rock_paper_scissors_is_warned_of():
    with pytest.warns(up.UpswingWarning, match="for each 1 that 'player_0' gains, the others together lose 1"):
        toys.trainer(rps.parallel_env, up.PPO(team_reward=1)).step()


@pytest.mark.slow
@pytest.mark.parametrize("comm", [up.CommNet(), up.CommNet(range=1.0, neighbours=True)])
def test_an_agent_acts_on_dicts_as_the_collector_does(comm):
    network = up.Network(memory="gru", comm=comm, previous_action=True, previous_reward=True)
    policy = toys.collector(toys.Shifts, 1, network=network)._policy
    torch.nn.init.normal_(policy.action_head.linear.weight)
    agent, played = up.Agent(policy), [[], []]

    class Recording(toys.Shifts):
        def step(self, actions):
            played[0].append(actions)
            return super().step(actions)

    up.evaluate(agent, Recording, episodes=1)
    env, reward = toys.Shifts(), None
    obs, info = env.reset()
    while env.agents:
        played[1].append(agent.act(obs, agents=env.agents, reward=reward, info=info))
        obs, reward, _, _, info = env.step(played[1][-1])
    assert played[0][:4] == played[1]


def test_an_agent_with_no_legal_action_is_taken_to_have_ended():
    agent, obs = toys.trainer(toys.Shifts).agent(), toys.Shifts().reset()[0]
    assert agent.act(obs, mask={"a": np.zeros(3), "b": [0, 0, 1]}) == {"b": 2}


def test_agents_named_by_numpy_numbers_are_saved(tmp_path):
    toys.trainer(lambda: toys.Shifts(dict.fromkeys(np.arange(2), (0, 3))), run_dir=tmp_path).train(16)
    assert up.load(tmp_path).policy.interface.agents == (0, 1)


class Unequal(toys.Shifts):
    def observation_space(self, agent):
        return Discrete(9) if agent == "b" else super().observation_space(agent)

    def action_space(self, agent):
        return {"a": Box(5, 6, (2,)), "b": Discrete(7), "c": Discrete(2, start=10)}[agent]

    def step(self, actions):
        assert all(self.action_space(agent).contains(action) for agent, action in actions.items())
        assert actions["b"] in (1, 5)
        return super().step(actions)

    def _results(self):
        obs, *rest, infos = super()._results()
        return obs | {"b": self.clock}, *rest, infos | {"b": {"action_mask": np.isin(range(7), (1, 5))}}


@pytest.mark.slow
def test_unequal_spaces_and_masks(tmp_path):
    toys.trainer(Unequal, None, TALKING, run_dir=tmp_path).train(32)
    assert up.evaluate(up.load(tmp_path), Unequal, episodes=2).mean == 5


@pytest.mark.slow
@pytest.mark.parametrize("module", [simple_reference_v3, simple_speaker_listener_v4])
def test_particle_envs_train_unmodified(module):
    assert toys.trainer(module.parallel_env, None, TALKING, rollout_steps=25).step()["episode_length"] == 25


def nameless():
    env = toys.Shifts()
    del env.possible_agents
    return env


def test_without_possible_agents_a_maximum_is_asked_for_and_then_works(tmp_path):
    with pytest.raises(up.UpswingError, match="max_agents=N"):
        toys.trainer(nameless)
    toys.trainer(nameless, max_agents=2, run_dir=tmp_path).train(16)
    assert up.evaluate(up.load(tmp_path), nameless, episodes=2).mean == 5
    with pytest.raises(up.UpswingError, match=r"'b' joined in env 0 at step 0.*Raise max_agents"):
        toys.trainer(nameless, max_agents=1)


@pytest.mark.parametrize(
    ("part", "message"),
    [(0, "'b' is live in env 0 at step 2 .*no observation"), (1, "'b' acted but got no reward in env 0 at step 2")],
)
def test_a_missing_result_is_named_with_its_agent_and_step(part, message):
    class Forgetful(toys.Shifts):
        def step(self, actions):
            results = super().step(actions)
            if self.clock == 2:
                del results[part]["b"]
            return results

    with pytest.raises(up.UpswingError, match=message):
        toys.trainer(Forgetful).step()
