import pickle

import numpy as np
import pytest
import torch

import upswing as up
from tests import toys
from tests.agents.games.scripted import Rivals
from upswing.agents.sources.games.game import Game
from upswing.engines.choice import make_engine
from upswing.envs.making import make_env, make_envs
from upswing.export import export_onnx
from upswing.training.targets import transitions

QUICK = up.PPO(lr=0.03, epochs=2, minibatches=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "learns"),
    [({}, False), ({"policies": "separate"}, True), ({"network": up.Network((8,), agent_ids=True)}, True)],
)
def test_opposite_goals_need_policies_or_ids(options, learns):
    trainer = toys.trainer(Rivals, QUICK, **options, rollout_steps=16)
    trainer.train(640)
    assert sum(up.evaluate(trainer.agent(), Rivals, episodes=4, greedy=True).by_agent.values()) == (2 if learns else 1)


@pytest.mark.slow
def test_sides_have_their_own_spaces_metrics_and_place_in_the_run(tmp_path):
    sides = {"pair": ["right", "left"], "alone": ["odd"]}
    network = up.Network((8,), agent_ids=True, central_critic=True)
    trainer = toys.trainer(Rivals, QUICK, network, env_kwargs={"odd": True}, policies=sides, run_dir=tmp_path)
    metrics = trainer.train(800)
    assert trainer.policies["alone"].action_head.linear.out_features == 1
    assert metrics["pair/entropy"] < 0.3 and metrics["alone/return"] > 0.5 and not trainer.findings
    obs = Rivals(odd=True).reset()[0]
    for agent in (trainer.agent(), up.load(tmp_path), pickle.loads(pickle.dumps(trainer.agent()))):
        actions = agent.act(obs, greedy=True)
        assert (actions["left"], actions["right"]) == (0, 1) and actions["odd"][0] > 0.5
    assert up.load(tmp_path, policy="pair").probabilities({"left": 1})["left"][0] > 0.9
    resumed = up.Trainer.resume(tmp_path, Rivals, progress=False)
    for name in sides:
        assert torch.equal(toys.weights(resumed.policies[name]), toys.weights(trainer.policies[name]))
    for choose in (lambda: trainer.policy, lambda: up.load(tmp_path).policy, lambda: export_onnx(tmp_path, "x.onnx")):
        with pytest.raises(up.UpswingError, match=r"\['pair', 'alone'\]"):
            choose()


def test_a_side_learns_from_what_a_team_of_its_own_would():
    """Agents come, leave and are truncated, and the policy looks back and remembers."""
    network = up.Network((5,), memory="gru", memory_size=4, previous_action=True, previous_reward=True)
    plain = toys.collector(toys.Shifts, 7, 2, network)
    lineup = {"all": make_engine(plain._policy)[0]}
    game = Game(make_envs(toys.Shifts, None, 2), lineup, 7, 0, league=None, team_reward=0)
    for _ in range(3):
        ours, theirs = game.collect() and game.lessons["all"], plain.collect()
        for name in ("reward", "terminated", "truncated", "counted"):
            np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name))
        steps = [transitions(lineup["all"], each, 0) for each in (ours, theirs)]
        for name, used in (("old_log_prob", True), ("value", True), ("next_value", ~steps[0].terminated)):
            torch.testing.assert_close(*(getattr(each, name)[each.valid & used] for each in steps))


@pytest.mark.parametrize(
    ("env", "policies", "message"),
    [
        (Rivals, {"x": ["left"], "y": ["rigth"]}, "unknown agent 'rigth'.*Did you mean 'right'"),
        (Rivals, {"x": ["left", "right"], "y": ["right"]}, "'right' is assigned twice"),
        (Rivals, {"x": ["left"]}, "'right' has no policy"),
        (Rivals, {"x": "left"}, "a list of agents"),
        (Rivals, "each", "policies must be"),
        (toys.Counter, "separate", "a single agent"),
    ],
)
def test_a_bad_assignment_is_named(env, policies, message):
    with pytest.raises(up.UpswingError, match=message):
        toys.trainer(env, policies=policies)


@pytest.mark.slow
def test_one_players_policy_is_exported(tmp_path):
    import onnxruntime

    network = up.Network((8,), memory="gru", memory_size=4, agent_ids=True)
    trainer = toys.trainer("upswing/LeducPoker-v0", None, network)
    torch.nn.init.normal_(trainer.policy.action_head.linear.weight, std=5)
    trainer.step()
    agent, env = trainer.agent(), make_env("upswing/LeducPoker-v0")
    with pytest.raises(up.UpswingError, match="player="):
        export_onnx(agent, tmp_path / "second.onnx")
    export_onnx(agent, tmp_path / "second.onnx", player="player_1", greedy=True)
    model = onnxruntime.InferenceSession(tmp_path / "second.onnx")
    for seed in range(8):
        env.reset(seed=seed)
        env.step(1)
        agent.reset()
        obs = env.observe("player_1")
        given = obs["observation"][None], obs["action_mask"][None] != 0, np.ones(1, bool), np.zeros((1, 4), np.float32)
        action, _ = model.run(None, {port.name: value for port, value in zip(model.get_inputs(), given, strict=True)})
        assert action.tolist() == [agent.act(obs, player="player_1", greedy=True)]
