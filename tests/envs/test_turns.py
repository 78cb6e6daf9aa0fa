from typing import ClassVar

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from mpe2 import simple_reference_v3
from numpy.testing import assert_allclose, assert_array_equal
from pettingzoo import AECEnv
from pettingzoo.classic.tictactoe import tictactoe
from pettingzoo.utils.conversions import parallel_to_aec

import upswing as up
from tests import toys
from upswing.envs.rollout import Rollout
from upswing.envs.turns import TurnEnvs
from upswing.nn.policy import Policy


class Script(AECEnv):
    """Each move is `(mover, rewards, endings)`. Players see the clock and their number, in a buffer that is reused."""

    metadata: ClassVar = {}

    def __init__(self, moves, late=(), parting=None):
        self.moves, self.late, self.parting = moves, dict(late), parting or {}
        self.possible_agents, self.buffer = ["a", "b", "c"], np.zeros(2, np.float32)

    def observation_space(self, agent):
        return Box(0, 99, (2,))

    def action_space(self, agent):
        return Discrete(4)

    def observe(self, agent):
        self.buffer[:] = self.clock, self.possible_agents.index(agent)
        return self.buffer

    def reset(self, seed=None, options=None):
        self.clock, self.agents, self._skip_agent_selection = 0, [], None
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations, self.infos = {}, {}, {}, {}, {}
        self._pass_turn()

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            self._was_dead_step(action)
            self.rewards |= self.parting.get(mover, {})
            self._accumulate_rewards()
            return
        assert self.infos[mover]["action_mask"][action]
        _, rewards, endings = self.moves[self.clock]
        self.clock += 1
        self._pay(mover, rewards)
        for agent, ending in endings.items():
            (self.terminations if ending == "over" else self.truncations)[agent] = True
        self._pass_turn()
        self._deads_step_first()

    def _pay(self, mover, rewards):
        self._cumulative_rewards[mover] = 0
        self.rewards = dict.fromkeys(self.agents, 0) | rewards
        self._accumulate_rewards()

    def _pass_turn(self):
        for agent in self.possible_agents:
            if self.late.get(agent, 0) == self.clock:
                self.agents.append(agent)
                self.rewards[agent] = self._cumulative_rewards[agent] = 0
                self.terminations[agent] = self.truncations[agent] = False
        self.agent_selection = self.moves[self.clock % len(self.moves)][0]
        for agent in self.agents:
            mask = (np.arange(4) == self.clock % 4) & (agent == self.agent_selection)
            self.infos[agent] = {"action_mask": mask, "clock": self.clock}


def play(envs, steps, network=None):
    """A rollout of random legal moves."""
    batch, rng = TurnEnvs(envs, owned=True), np.random.default_rng(0)
    if network and network.central_critic:
        batch.measure_world()
    rollout = Rollout(Policy(batch.interface, network or up.Network()), steps, batch.size)
    rollout.clear()
    batch.reset(rollout, 0)
    for t in range(steps):
        rollout.action[t, ..., 0] = (rng.random(rollout.legal[t].shape) * rollout.legal[t]).argmax(-1)
        batch.step(rollout, t)
    return rollout


def places(flags):
    return np.argwhere(flags[:, 0]).tolist()


ALL_OVER = dict.fromkeys("abc", "over")
# a moves twice running, b is paid on a's turn and c never moves.
THREE = [("a", {"b": 1}, {}), ("a", {"a": 2, "c": 3}, {}), ("b", {"a": 4}, {}), ("a", {"b": -5, "c": 6}, ALL_OVER)]


def test_a_step_is_one_move_and_pays_every_player():
    rollout = play([Script(THREE)], 5)
    assert places(rollout.valid[:6]) == [[0, 0], [1, 0], [2, 1], [3, 0], [4, 0], [5, 0]]
    assert_array_equal(rollout.obs[:5][rollout.counted], [[0, 0], [1, 0], [2, 1], [3, 0], [0, 0]])
    assert_array_equal(rollout.legal[:5][rollout.counted].argmax(-1), [0, 1, 2, 3, 0])
    assert rollout.legal[:5][~rollout.counted].all()
    assert_array_equal(rollout.reward[:, 0], [[0, 1, 0], [2, 0, 3], [4, 0, 0], [0, -5, 6], [0, 1, 0]])
    assert places(rollout.terminated) == [[3, 0], [3, 1], [3, 2]]
    assert places(rollout.start) == [[row, slot] for row in (0, 4) for slot in range(3)]
    assert rollout.ended[:, 0].tolist() == [0, 0, 0, 1, 0]
    assert toys.measured(rollout) == {(3, 0, slot, "clock"): 4 for slot in range(3)}
    assert not rollout.truncated.any()


LEAVING = [("a", {}, {"a": "cut"}), ("b", {}, {}), ("c", {"c": 1}, {"b": "cut", "c": "over"})]


def test_players_end_once_each_and_the_truncated_keep_their_last_observation():
    rollout = play([Script(LEAVING, late={"c": 2})], 3)
    assert (places(rollout.truncated), places(rollout.terminated)) == ([[0, 0], [2, 1]], [[2, 2]])
    final = slice(rollout.final(0), None)
    assert_array_equal(rollout.valid[final], rollout.truncated)
    assert_array_equal(rollout.obs[final][rollout.truncated], [[1, 0], [3, 1]])
    assert rollout.ended[:, 0].tolist() == [0, 0, 1]


def test_what_is_paid_in_the_steps_with_none_is_kept():
    rollout = play([Script(LEAVING, parting={"a": {"b": 7}, "b": {"c": 8}})], 3)
    assert_array_equal(rollout.reward[:, 0], [[0, 7, 0], [0, 0, 0], [0, 0, 9]])


def test_last_is_followed_where_the_rewards_say_otherwise():
    class Untidy(Script):
        def _pay(self, mover, rewards):
            super()._pay(mover, rewards)
            self._clear_rewards()

    with pytest.warns(up.UpswingWarning, match=r"last\(\) gives player 'a' 2, but env.rewards added up to 0"):
        rollout = play([Untidy([("b", {"a": 2}, {}), ("a", {"b": 3}, ALL_OVER)])], 2)
    assert_array_equal(rollout.reward[:, 0], [[2, 0, 0], [0, 3, 0]])


def test_players_that_are_dropped_without_a_step_with_none_still_end():
    class Abrupt(Script):
        def _deads_step_first(self):
            self.agents = [] if self.clock == len(self.moves) else self.agents

    rollout = play([Abrupt([("a", {"b": 1}, {"a": "over", "b": "cut"})])], 1)
    assert (places(rollout.terminated), places(rollout.truncated)) == ([[0, 0]], [[0, 1], [0, 2]])
    assert_array_equal(rollout.reward[0, 0], [0, 1, 0])


def test_a_player_that_is_never_retired_is_named():
    class Endless(Script):
        def _was_dead_step(self, action):
            pass

    with pytest.raises(up.UpswingError, match=r"Player 'a' has the turn again.*_was_dead_step"):
        play([Endless(THREE)], 4)


def test_a_central_critic_is_shown_every_players_view_and_then_the_truncated_end():
    rollout = play(
        [Script([("a", {}, {}), ("b", {}, dict.fromkeys("abc", "cut"))])], 2, up.Network(central_critic=True)
    )
    views = [[clock, 0, clock, 1, clock, 2] for clock in (0, 1, 0, 2)]
    assert rollout.world[[0, 1, 2, rollout.final(1)], 0].tolist() == views


@pytest.mark.parametrize("make", [tictactoe.env, simple_reference_v3.env, lambda: parallel_to_aec(toys.Shifts())])
@pytest.mark.filterwarnings("error::upswing.UpswingWarning")
def test_rewards_between_moves_are_those_of_pettingzoos_own_loop(make):
    rollout, env, t, ends = play([make()], 60), make(), 0, 0
    env.reset(seed=0)
    since = dict.fromkeys(env.possible_agents, 0)
    for player in env.agent_iter():
        slot, (_, reward, *flags, _) = env.possible_agents.index(player), env.last()
        assert_allclose(rollout.reward[since[player] : t, 0, slot].sum(), reward, atol=1e-6)
        if any(flags):
            assert [rollout.terminated[t - 1, 0, slot], rollout.truncated[t - 1, 0, slot]] == flags
            env.step(None)
            ends += 1
        else:
            assert rollout.valid[t, 0].nonzero()[0].tolist() == [slot]
            env.step(int(rollout.action[t, 0, slot, 0]))
            since[player], t = t, t + 1
    assert rollout.ended[:t, 0].tolist() == [False] * (t - 1) + [True]
    assert (rollout.terminated[:t] | rollout.truncated[:t]).sum() == ends
