"""Each player's trajectory in a turn-based game, against targets worked out by hand."""

import dataclasses

import numpy as np
import pytest
import torch

import upswing as up
from tests import toys
from tests.agents.games.scripted import Recording, Script
from upswing.cli import train
from upswing.training.presets import GAME

A, B, C = range(3)
# With a critic whose value is ten times the observation, and gamma 0.5. A row is the player, what it saw, its reward,
# whether it terminated, and reward + 0.5 * the value of what it saw next.
GAMES = {
    "a reward on another's turn": (
        [("a", {}, {}), ("b", {"a": 3, "b": 1}, {}), ("a", {"a": 1, "b": -2}, {})],
        "ab",
        [(A, 0, 3, False, 3 + 10), (A, 2, 1, True, 1), (B, 1, -1, True, -1)],
    ),
    "two moves running": (
        [("a", {"a": 1}, {}), ("a", {"a": 2, "b": 7}, {}), ("b", {"a": 4}, {}), ("a", {"b": 5}, {})],
        "ab",
        [(A, 0, 1, False, 1 + 5), (A, 1, 6, False, 6 + 15), (A, 3, 0, True, 0), (B, 2, 5, True, 5)],
    ),
    "a player who never moves": ([("a", {"a": 1, "b": -1}, {})], "ab", [(A, 0, 1, True, 1)]),
    "three players, one of whom leaves": (
        [("a", {}, {}), ("b", {"c": 9}, {}), ("c", {"a": 1, "b": -4}, {"b": "terminated"}), ("a", {"c": 2}, {})],
        "abc",
        [(A, 0, 1, False, 1 + 15), (A, 3, 0, True, 0), (B, 1, -4, True, -4), (C, 2, 2, True, 2)],
    ),
    "a truncation": (
        [("a", {}, {}), ("b", {"a": 1}, {}), ("a", {"b": 2}, {"a": "truncated", "b": "truncated"})],
        "ab",
        [(A, 0, 1, False, 1 + 10), (A, 2, 0, False, 15), (B, 1, 2, False, 2 + 15)],
    ),
    "one is truncated while the other plays on": (
        [("a", {}, {}), ("b", {"a": 1}, {"a": "truncated"}), ("b", {"b": 2}, {})],
        "ab",
        [(A, 0, 1, False, 1 + 10), (B, 1, 0, False, 10), (B, 2, 2, True, 2)],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("game", GAMES)
@pytest.mark.parametrize("rollout_steps", [1, 2, 5])
@pytest.mark.parametrize("policies", [None, "separate"])
def test_a_step_runs_from_a_move_to_the_players_next(game, rollout_steps, policies):
    moves, players, expected = GAMES[game]
    objective, network = Recording(), up.Network(hidden=(), normalize_observations=False)
    options = {"num_envs": 1, "rollout_steps": rollout_steps, "policies": policies}
    options["compile_env"] = "auto" if (rollout_steps, policies) == (2, None) else False
    trainer = toys.trainer(lambda: Script(moves, players), objective, network, **options)
    for policy in trainer.policies.values():
        torch.nn.init.constant_(policy.value_head.weight, 10)
    trainer.train(10 * len(moves))
    np.testing.assert_allclose(sorted(objective.seen), sorted(expected * 10), atol=1e-5)
    paid = sum(rewards.get("b", 0) for _, rewards, _ in moves)
    assert (
        trainer.metrics["return/b"]
        == up.evaluate(trainer.agent(), lambda: Script(moves, players)).by_agent["b"]
        == paid
    )


def test_a_side_shares_what_any_of_its_players_is_paid():
    objective = Recording(team_reward=1)
    moves = [("a", {"a": 2}, {}), ("b", {"b": 4}, {})]
    toys.trainer(lambda: Script(moves), objective, num_envs=1, rollout_steps=2).step()
    assert [(player, reward) for player, _, reward, *_ in objective.seen] == [(A, 1 + 2), (B, 2)]


REMEMBERING = up.Network((9,), memory="gru", memory_size=5, previous_action=True, previous_reward=True, agent_ids=True)
LONG = [(player, {"a": t, "b": 1}, {}) for t, player in enumerate("abbabaa")]


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_learning_meets_each_move_with_the_memory_that_made_it(engine):
    trainer = toys.trainer(lambda: Script(LONG), up.PPO(lr=1e-30), REMEMBERING, engine=engine, rollout_steps=3)
    learner = trainer._state.learner
    with torch.no_grad():
        learner.policy.action_head.linear.weight.normal_()
    for _ in range(9):
        trainer._state.source.collect()
        rollout = learner.rollout
        np.testing.assert_allclose(
            learner.engine.log_probs(rollout)[rollout.counted], rollout.log_prob[rollout.counted], atol=1e-5
        )


def test_an_agent_keeps_each_players_memory_as_training_does():
    trainer = toys.trainer(lambda: Script(LONG), up.PPO(), REMEMBERING, num_envs=1, rollout_steps=len(LONG))
    with torch.no_grad():
        trainer.policy.action_head.linear.weight.normal_()
    agent, env, source = trainer.agent(), Script(LONG), trainer._state.source
    seats = source._saved_parts[0]
    seats._actor = trainer._state.learner.engine.actor(seats.rollout, None)
    source.collect()
    env.reset()
    for t, (player, *_) in enumerate(LONG):
        obs, reward, *_ = env.last()
        chances = agent.probabilities(obs, player=player, reward=reward)
        assert np.log(chances.max()) == pytest.approx(seats.rollout.log_prob[t, "ab".index(player), 0], abs=1e-5)
        assert agent.act(obs, player=player, reward=reward, greedy=True) == chances.argmax()
        env.step(0)
    with pytest.raises(up.UpswingError, match=r"player= one of \['a', 'b'\], not None"):
        agent.act(obs)


@pytest.mark.slow
@pytest.mark.parametrize("objective", [None, up.IMPALA(), up.AWR(batches=2, replay_steps=64), up.Reinforce()])
def test_every_objective_plays_pettingzoos_own_game(objective):
    from pettingzoo.classic import tictactoe_v3

    trainer = toys.trainer(tictactoe_v3.env, objective)
    metrics = trainer.train(64)
    assert np.isfinite(list(metrics.values())).all()
    assert metrics["return/player_1"] == -metrics["return/player_2"]  # An illegal move would cost its maker alone.
    assert trainer.objective.magnet_weight == GAME.objective.magnet_weight > 0


def test_the_command_gives_any_game_the_settings_for_games():
    chosen = train.read(["pettingzoo.classic.tictactoe_v3:env", "--lr", "0.5"])
    assert chosen.objective == dataclasses.replace(GAME.objective, lr=0.5)
    assert (chosen.network, chosen.command.steps) == (GAME.network, GAME.steps)
    assert train.read(["tests.agents.games.scripted:Rivals"]).objective == up.PPO()
    script = ["tests.agents.games.scripted:Script", "--env-kwargs", '{"moves": []}']
    assert train.read(script).objective == GAME.objective


@pytest.mark.parametrize(
    ("options", "message"),
    [({"network": up.Network(comm=up.CommNet())}, "act at once"), ({"workers": 2}, "workers cannot play turns")],
)
def test_what_turns_cannot_do_is_refused(options, message):
    with pytest.raises(up.UpswingError, match=message):
        toys.trainer("upswing/LeducPoker-v0", **options)
