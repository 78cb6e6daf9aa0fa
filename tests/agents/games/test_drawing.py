"""A policy that was trained in a contest draws its moves, by every way of playing it."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Discrete

import upswing as up
from tests import toys
from upswing.cli import main
from upswing.envs.making import make_env
from upswing.export import export_onnx

LEDUC = "upswing/LeducPoker-v0"


class Pennies(toys.Shifts):
    """Both act at once. `a` gains if their choices match, and `b` gains `stake` times as much."""

    def __init__(self, stake):
        super().__init__({"a": (0, 2), "b": (0, 2)})
        self.stake = stake

    def action_space(self, agent):
        return Discrete(2)

    def step(self, actions):
        obs, _, *rest = super().step(actions)
        gain = 1.0 if actions["a"] == actions["b"] else -1.0
        return obs, {"a": gain, "b": self.stake * gain}, *rest


@pytest.fixture(scope="module")
def poker(tmp_path_factory):
    """A policy that is hardly trained, so its draws are near uniform."""
    trainer = toys.trainer(LEDUC, engine="torch", run_dir=tmp_path_factory.mktemp("poker") / "run")
    trainer.step()
    return trainer.save()


def first_turn():
    env = make_env(LEDUC)
    env.reset(seed=0)
    return env.last()[0], env.agent_selection


def test_act_draws_unless_told_not_to_and_a_seed_repeats_the_draws(poker):
    agent, (obs, player) = up.load(poker), first_turn()

    def moves(**how):
        agent.reset(seed=3)
        return [agent.act(obs, player=player, **how) for _ in range(20)]

    assert moves() == moves() == moves(greedy=False)
    assert (len(set(moves())), len(set(moves(greedy=True)))) == (2, 1)


@pytest.mark.parametrize(("stake", "policies", "draws"), [(-1, None, True), (1, None, False), (-1, "separate", True)])
def test_opponents_that_act_at_once_draw_and_partners_do_not(stake, policies, draws, tmp_path):
    trainer = toys.trainer(Pennies, env_kwargs={"stake": stake}, policies=policies, run_dir=tmp_path, engine="torch")
    trainer.train(16)
    for agent in (trainer.agent(), up.load(tmp_path), up.Trainer.resume(tmp_path, Pennies).agent()):
        played = up.evaluate(agent, Pennies, env_kwargs={"stake": stake}, episodes=20)
        assert played.greedy != draws
        obs = Pennies(stake).reset()[0]
        agent.reset(seed=0)
        assert (len({str(agent.act(obs)) for _ in range(20)}) > 1) == draws


def test_a_match_is_not_two_games_over_and_over():
    def game():
        return Pennies(-1)

    agent = toys.trainer(game, engine="torch").agent()
    drawn, again, greedy = (up.evaluate(agent, game, opponent=agent, greedy=each) for each in (None, None, True))
    assert drawn == again and not drawn.greedy
    assert (len(set(drawn.returns[::2])), len(set(greedy.returns[::2]))) == (3, 1)


@pytest.mark.parametrize(("flags", "greedy"), [([], False), (["--greedy"], True), (["--no-greedy"], False)])
def test_eval_draws_in_a_game(poker, flags, greedy, capsys):
    assert not main(["eval", str(poker), "--episodes", "2", "--json", *flags])
    assert json.loads(capsys.readouterr().out)["greedy"] is greedy


def test_a_run_from_before_acts_as_it_did():
    assert not up.load(Path(__file__).parent / "format-1").contested


@pytest.mark.slow
def test_an_exported_model_draws_legal_moves_with_the_policys_chances(poker, tmp_path):
    agent, (obs, player) = up.load(poker), first_turn()
    agent.policy.action_head.linear.bias.data[1] = 1
    export_onnx(agent, tmp_path / "poker.onnx")
    onnxruntime.set_seed(0)
    feed = {"obs.observation": obs["observation"], "mask": obs["action_mask"] != 0}
    session = onnxruntime.InferenceSession(tmp_path / "poker.onnx")
    (moves,) = session.run(None, {name: np.tile(value, (4000, 1)) for name, value in feed.items()})
    chances = agent.probabilities(obs, player=player)
    assert np.bincount(moves, minlength=3) / 4000 == pytest.approx(chances, abs=0.03) and moves.min() == 1


@pytest.mark.slow
def test_an_exported_model_draws_real_actions_when_told_to(tmp_path):
    agent = toys.trainer(lambda: toys.Random(None, Box(-1, 1, (2,))), None, up.Network(initial_std=0.1)).agent()
    export_onnx(agent, tmp_path / "model.onnx", greedy=False)
    onnxruntime.set_seed(0)
    (actions,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"obs": np.zeros((4000, 3), "f")})
    assert actions.std(0) == pytest.approx([0.1, 0.1], abs=0.01)
