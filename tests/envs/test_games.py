import dataclasses

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from numpy.testing import assert_array_equal
from pettingzoo.classic.connect_four import connect_four
from pettingzoo.test import api_test, seed_test

import upswing as up
from tests import toys
from upswing.envs import TurnTask, tasks
from upswing.envs.compiled.batch import CompiledEnvs
from upswing.envs.rollout import Rollout
from upswing.envs.tasks import leduc
from upswing.envs.tasks.batch import task_envs
from upswing.envs.turns import TurnEnvs
from upswing.nn.policy import Policy

FOUR, LEDUC = tasks.GAMES


def compiled(task, size):
    return CompiledEnvs(task_envs(task, size), required=True)


def begin(batch, steps, network=None):
    rollout = Rollout(Policy(batch.interface, network or up.Network(hidden=())), steps, batch.size)
    rollout.clear()
    batch.reset(rollout, 0)
    return rollout


def play(batch, rollout):
    """Fill a rollout with random legal moves."""
    rng = np.random.default_rng(0)
    if isinstance(batch, CompiledEnvs):
        batch.begin(rollout)
    for t in range(rollout.steps):
        rollout.action[t, ..., 0] = (rng.random(rollout.legal[t].shape) * rollout.legal[t]).argmax(-1)
        batch.step(rollout, t)
    assert not isinstance(batch, CompiledEnvs) or (batch.finish(rollout) and batch.is_exact)
    return rollout


def _deal(state, rng):
    state[0] = 0
    return rng.integers(3)


def _pass_on(state, player, action, reward, rng):
    """The mover names who moves next, and pays it its own number."""
    state[0] += 1
    reward[action[0]] += player
    return action[0], rng.random() < 0.2


def _look(state, player, obs):
    obs[0], obs[1] = state[0], player


RELAY = TurnTask(Box(0, 9, (2,)), Discrete(3), [0], _deal, _pass_on, observe=_look, players=3, max_steps=4, info=("n",))


@pytest.mark.parametrize("task", [*map(tasks.make_task, tasks.GAMES), RELAY])
def test_the_compiled_form_equals_the_plain_one(task):
    batches = compiled(task, 1), TurnEnvs([task.env()], owned=True)
    ours, theirs = (play(batch, begin(batch, 120)) for batch in batches)
    assert batches[0].interface == batches[1].interface
    assert ours.terminated.any() and ours.truncated.any() == (task is RELAY)
    for name, array in ours.record.items():
        where = ours.valid if name == "obs" else ...
        assert_array_equal(array[where], theirs.record[name][where], err_msg=name)
    assert toys.measured(theirs) == toys.measured(ours)


def test_a_turn_for_nobody_is_named():
    batch = compiled(dataclasses.replace(RELAY, action_space=Discrete(1, start=-1), max_steps=None), 2)
    with pytest.raises(up.UpswingError, match=r"turn to no player in env 0 at step 1 .* under 3"):
        play(batch, begin(batch, 3))


@pytest.mark.parametrize("id", tasks.GAMES)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pettingzoos_checks_pass(id):
    api_test(tasks.make_env(id), num_cycles=100)
    seed_test(lambda: tasks.make_env(id))


def test_a_batch_goes_on_from_its_saved_state():
    batches = [compiled(tasks.make_task(LEDUC), 3) for _ in range(2)]
    first, second = (begin(batch, 7) for batch in batches)
    play(batches[0], first).begin_next()
    batches[1].load_state(batches[0].state())
    for name, array in second.shown.items():
        array[0] = first.shown[name][0]
    assert_array_equal(play(batches[0], first).reward, play(batches[1], second).reward)
    assert_array_equal(first.obs[first.valid], second.obs[first.valid])


DRAW = [*[0, 1] * 3, *[1, 0] * 3, *[2, 3] * 3, *[3, 2] * 3, *[4, 5] * 3, *[6] * 6, *[5, 4] * 3]


@pytest.mark.parametrize("moves", [None, DRAW])
def test_connect_four_move_for_move_as_pettingzoos(moves):
    envs, rng = (tasks.make_env(FOUR, planes=True), connect_four.env()), np.random.default_rng(0)
    for _ in range(1 if moves else 40):
        script = iter(moves or ())
        for env in envs:
            env.reset()
        for player in envs[1].agent_iter():
            (obs, *results), (expected, *expected_results) = (env.last() for env in envs)
            assert (envs[0].agent_selection, results) == (player, expected_results)
            assert_array_equal(obs["observation"], expected["observation"])
            action = None
            if not results[1]:
                assert_array_equal(obs["action_mask"], expected["action_mask"])
                action = next(script) if moves else rng.choice(obs["action_mask"].nonzero()[0])
            for env in envs:
                env.step(action)
        assert not envs[0].agents
    assert (results[0] == 0) == bool(moves)


def test_connect_four_as_text_and_an_illegal_move():
    env = tasks.make_env(FOUR, render_mode="ansi")
    env.reset()
    for column in [0] * 6 + [2]:
        env.step(column)
    assert env.render().splitlines()[4:7] == ["O . . . . . .", "X . X . . . .", "0 1 2 3 4 5 6"]
    with pytest.raises(up.UpswingError, match=r"player_1 cannot play 0. The legal actions are \[1, 2, 3, 4, 5, 6\]"):
        env.step(0)


def card(env, place):
    return int(env.state()[place : place + leduc.CARDS].argmax())


@pytest.mark.parametrize(
    ("cards", "moves", "won"),
    [
        ((4, 0, 2), "rf", 1),
        ((4, 0, 2), "crrf", 3),
        ((4, 0, 2), "cccrf", -1),
        ((4, 0, 2), "cccc", 1),
        ((4, 0, 1), "rcrc", -7),  # A pair of jacks beats a king.
        ((2, 3, 0), "rcrc", 0),
        ((0, 2, 4), "crrccrrc", -13),
    ],
)
def test_leduc_hands_worked_by_hand(cards, moves, won):
    env = tasks.make_env(LEDUC)
    env.reset()
    draws = iter((card + 0.5) / 6 for card in cards)
    env._rng = type("Deck", (), {"random": lambda _: next(draws)})()
    env.reset()
    for move in moves:
        assert not any(env.terminations.values())
        env.step("fcr".index(move))
    assert (env.rewards, all(env.terminations.values())) == ({"player_0": won, "player_1": -won}, True)


def test_leducs_text_hides_the_other_card():
    env = tasks.make_env(LEDUC, render_mode="ansi")
    env.reset(seed=0)
    env.step(leduc.RAISE)
    names = [("jack", "queen", "king")[card(env, place) // 2] for place in (0, leduc.CARDS)]
    assert names[0] not in env.render()
    assert f"player_1's card: {names[1]}\nPublic card: not yet dealt\nRound 1: raise" in env.render()


def test_leduc_move_for_move_as_openspiels():
    game = pytest.importorskip("pyspiel").load_game("leduc_poker")
    env, rng = tasks.make_env(LEDUC), np.random.default_rng(0)
    for seed in range(500):
        env.reset(seed=seed)
        state, places = game.new_initial_state(), iter((0, leduc.CARDS, leduc.PUBLIC))
        while not state.is_terminal():
            if state.is_chance_node():
                dealt = card(env, next(places))
                assert dealt in state.legal_actions()
                state.apply_action(dealt)
                continue
            obs, reward, terminated, *_ = env.last()
            assert (env.agent_selection, reward, terminated) == (f"player_{state.current_player()}", 0, False)
            assert obs["observation"].tolist() == state.information_state_tensor()
            assert obs["action_mask"].tolist() == state.legal_actions_mask()
            env.step(action := rng.choice(state.legal_actions()))
            state.apply_action(action)
        assert (list(env.rewards.values()), all(env.terminations.values())) == (state.returns(), True)
