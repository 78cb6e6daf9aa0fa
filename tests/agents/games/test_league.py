import dataclasses
import io
import json

import numpy as np
import pytest
import torch

import upswing as up
from tests import toys
from tests.agents.games.scripted import Recording, Rivals, Script
from upswing.agents.sources.games.league import points
from upswing.cli import main
from upswing.runs.folder import RunFolder

POKER, SMALL = "upswing/LeducPoker-v0", up.Network((16,))
DUEL = [("a", {}, {}), ("b", {"a": 3, "b": -1}, {})]


def test_frozen_players_add_no_loss():
    objective = Recording()
    toys.trainer(lambda: Script(DUEL), objective, num_envs=4, rollout_steps=2, league=up.League()).step()
    # Two envs of self-play have both players' moves, and two with a frozen opponent have one each.
    assert sorted(player for player, *_ in objective.seen) == [0, 0, 0, 1, 1, 1]


def test_points_compare_the_players_and_not_the_seats():
    live = np.array([0, 0, 1, 1])
    assert points(live, np.array([[1, -1], [0, 0], [-1, 1], [-1, 1]])) == (1 + 0.5 + 1 + 1) / 4 + 0.125
    assert points(live, np.array([[10, -10]] * 4)) == 0.5


@pytest.mark.slow
@pytest.mark.parametrize("policies", [None, "separate"])
@pytest.mark.parametrize("memory", [None, "gru"])
def test_a_league_is_bounded_and_resumes_bit_for_bit(policies, memory, tmp_path):
    objective = up.PPO(epochs=1, minibatches=2, magnet_weight=0.1, magnet_every=4, anneal_steps=800)
    network = dataclasses.replace(SMALL, memory=memory, memory_size=4, previous_reward=bool(memory))
    options = {"league": up.League(size=3, every=2), "policies": policies, "num_envs": 8, "rollout_steps": 5}
    whole = toys.trainer(POKER, objective, network, **options)
    whole.train(800)
    toys.trainer(POKER, objective, network, run_dir=tmp_path, **options).train(360)
    resumed = up.Trainer.resume(tmp_path, progress=False)
    resumed.train(800)
    assert resumed.metrics["rating"] == whole.metrics["rating"] != 0 and whole.metrics["league_size"] == 3
    for name, policy in whole.policies.items():
        assert torch.equal(toys.weights(policy), toys.weights(resumed.policies[name]))


@pytest.mark.slow
def test_ratings_rise_with_skill_and_choose_the_best(tmp_path):
    objective = up.PPO(lr=0.01, epochs=2, minibatches=1)
    options = {"league": up.League(every=3), "policies": "separate", "num_envs": 8, "rollout_steps": 16}
    trainer = toys.trainer(Rivals, objective, SMALL, run_dir=tmp_path, **options)
    assert trainer.train(128 * 12)["rating"] > 10
    run = RunFolder.open(tmp_path)
    assert run.load("best")["score"] == max(line["rating"] for line in run.metrics() if line["updates"] % 3 == 0)
    assert up.load(tmp_path, checkpoint="best").act({"left": 1, "right": 1}, greedy=True) == {"left": 0, "right": 1}


def test_members_that_win_are_met_more_often():
    trainer = toys.trainer(Rivals, league=up.League(every=1), num_envs=4, rollout_steps=1)
    for _ in range(4):
        trainer.step()
    ladder, met = trainer._state.ladder, []
    for _ in range(60):
        for member in ladder.members:
            member.wins = 0.9 if member.update == 2 else 0.1
        ladder.rate(trainer._state.rng)
        met.append(ladder._pairings[0].member)
    assert 40 < met.count(2) < 60


def test_the_agent_takes_each_seat_in_turn():
    agent = toys.trainer(lambda: Script(DUEL)).agent()
    for opponent in ("random", agent):
        result = up.evaluate(agent, lambda: Script(DUEL), episodes=5, opponent=opponent)
        assert (result.returns, result.opponent_returns) == ([3, -1, 3, -1, 3], [-1, 3, -1, 3, -1])
        assert result.by_agent == {"a": 3, "b": -1}


def test_the_opponent_makes_its_own_moves():
    agents = [toys.trainer(Rivals).agent() for _ in range(2)]
    for choice, agent in enumerate(agents):
        agent.policy.action_head.linear.bias.data[choice] = 50
    result = up.evaluate(agents[0], Rivals, episodes=4, opponent=agents[1], greedy=True)
    assert (result.returns, result.opponent_returns) == ([1, 0, 1, 0], [1, 0, 1, 0])
    assert np.mean(up.evaluate(agents[0], Rivals, episodes=200, opponent="random").opponent_returns) == pytest.approx(
        0.5, abs=0.1
    )


def test_a_game_that_cannot_be_played_is_refused():
    poker, pole = (toys.trainer(env).agent() for env in (POKER, "upswing/CartPole-v1"))
    for play, message in (
        (lambda: up.evaluate(poker, POKER, opponent=pole), "The opponent does not fit"),
        (lambda: up.evaluate(pole, "upswing/CartPole-v1", opponent="random"), "two or more named agents"),
        (lambda: up.evaluate(poker, POKER, opponent="runs/a"), "'random' or an Agent"),
        (lambda: toys.trainer("upswing/CartPole-v1", league=up.League()), "two or more named agents"),
        (lambda: toys.trainer(POKER, league=up.League(), num_envs=1), "Raise num_envs"),
    ):
        with pytest.raises(up.UpswingError, match=message):
            play()


@pytest.mark.slow
def test_the_commands(tmp_path, capsys, monkeypatch):
    run = str(tmp_path)
    flags = "--steps 200 --num-envs 4 --rollout-steps 8 --league --league-every 2 --policies separate --seed 0"
    assert main(["train", POKER, "--run-dir", run, *flags.split()]) == 0
    assert main(["match", run, "random", "--games", "40", "--json"]) == 0
    match = json.loads(capsys.readouterr().out)
    assert match["wins"] + match["draws"] + match["losses"] == 40
    assert match["score_interval"][0] < match["score"] < match["score_interval"][1]
    assert main(["eval", run, "--opponent", run, "--episodes", "4"]) == 0
    monkeypatch.setattr("sys.stdin", io.StringIO("fold\n" + "1\n" * 9))
    assert main(["play", run, "--seed", "0", "--player", "player_1"]) == 0
    out = capsys.readouterr().out
    assert all(text in out for text in ("as player_1:", "player_0 plays", "'fold' is not a legal", "Your return is"))
