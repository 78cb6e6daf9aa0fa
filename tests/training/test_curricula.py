"""Changing the envs as they train, choosing the best on another env, and keeping any agent."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv

import upswing as up
from tests import toys
from upswing.agents.evaluation import muted
from upswing.cli import main
from upswing.runs.folder import RunFolder


class Staged(gymnasium.Env):
    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)
    level = 1.0

    def __init__(self, pay=1.0):
        self.pay, self.extras = pay, np.zeros(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([0]), {}

    def step(self, action):
        return np.float32([0]), self.pay * self.level + self.extras.sum(), False, False, {"pay": self.pay}


def staged(pay=1.0):
    return gymnasium.wrappers.TimeLimit(Staged(pay), 4)


WAYS = {
    "python": lambda: (staged, {}),
    "compiled": lambda: (staged, {"compile_env": True}),
    "pool": lambda: (staged, {"vector": "pool", "processes": 2}),
    "ready": lambda: (staged(), {"num_envs": 1}),
    "vector": lambda: (SyncVectorEnv([staged] * 2), {}),
    "subprocesses": lambda: (AsyncVectorEnv([staged] * 2), {}),
    "stable-baselines": lambda: (DummyVecEnv([staged] * 2), {}),
}


def rewards(trainer):
    trainer.step()
    return set(trainer.rollout.reward[trainer.rollout.valid].tolist())


@pytest.mark.parametrize("way", WAYS)
def test_set_env_reaches_every_env_from_the_next_step(way):
    env, options = WAYS[way]()
    trainer = toys.trainer(env, rollout_steps=None, engine="torch", **options)
    trainer.set_env(pay=2)  # Before the budget is known, which starts the envs again.
    trainer.train(1)
    assert trainer.metrics["return"] == 8
    with pytest.raises(up.UpswingError, match="no attribute 'levle'"):
        trainer.set_env(pay=9, levle=3)
    assert rewards(trainer) == {2}
    trainer.set_env(level=3.0, extras=np.array([0.25, 0.25]))
    assert rewards(trainer) == {6.5}
    trainer.close()
    getattr(env, "close", int)()


def test_an_env_stays_compiled_through_a_change_at_every_update():
    trainer = toys.trainer(staged, compile_env=True)
    for level in range(30):
        trainer.set_env(level=level / 2)
        assert rewards(trainer) == {level / 2}
    assert trainer.env_engine == "compiled"


def test_a_teams_envs_are_reached():
    trainer = toys.trainer(toys.Shifts, engine="torch")
    trainer.set_env(shifts={"a": (0, 2), "b": (0, 2), "c": (0, 2)})
    assert trainer.step()["episode_length"] == 2


@pytest.mark.parametrize("compile_env", [False, True])
def test_a_checkpoint_keeps_what_was_set(compile_env, tmp_path):
    trainer = toys.trainer(staged, compile_env=compile_env, run_dir=tmp_path)
    trainer.step()
    trainer.set_env(level=3.0, extras=np.array([0.25, 0.25]))
    with pytest.raises(up.UpswingError, match="A checkpoint cannot keep pay"):
        trainer.set_env(pay=print)
    trainer.save()
    assert rewards(up.Trainer.resume(tmp_path, staged, progress=False)) == {3.5}


def test_the_best_is_chosen_on_the_eval_env_by_the_users_function(tmp_path):
    given = {"eval_env": partial(staged, 5.0), "best_by": lambda m: m["eval_info_sum/pay"] - abs(m["steps"] - 48)}
    trainer = toys.trainer(staged(), num_envs=1, run_dir=tmp_path, engine="torch", eval_episodes=1, **given)
    assert trainer.train(80)["eval_return"] == 20
    best = RunFolder.open(tmp_path).load("best")
    assert (best["steps"], best["score"]) == (48, 20)
    with pytest.raises(up.UpswingError, match="eval_env is code"):
        up.Trainer.resume(tmp_path, staged())
    assert up.Trainer.resume(tmp_path, staged(), progress=False, **given).train(160)["eval_return"] == 20


def test_a_metric_that_there_is_not_is_named_and_a_measure_may_yet_come():
    with pytest.raises(up.UpswingError, match="Did you mean 'eval_return'"):
        toys.trainer(staged, best_by="eval_retrun", engine="torch").train(16)
    with pytest.warns(up.UpswingWarning, match="Did you mean 'eval_info/pay'"):
        toys.trainer(staged, best_by="eval_info/pey", engine="torch").train(16)


@pytest.mark.parametrize(("eval_env", "message"), [("CartPol-v1", "Did you mean"), (toys.Random, "trained on the")])
def test_a_bad_eval_env_is_refused_at_once(eval_env, message):
    with pytest.raises(up.UpswingError, match=message):
        toys.trainer(staged, eval_env=eval_env, engine="torch")


def test_evaluations_are_spread_over_the_budget_and_not_over_the_schedule():
    trainer, seen = toys.trainer(staged, up.PPO(anneal_steps=16), eval_env=staged, eval_episodes=1, engine="torch"), []
    trainer.train(320, callback=lambda metrics: seen.append("eval_return" in metrics))
    assert seen == [False, True] * 10


def test_a_checkpoint_has_what_the_callback_set_just_after_it(tmp_path):
    trainer = toys.trainer(staged, run_dir=tmp_path, save_every=0, engine="torch")
    trainer.train(64, callback=lambda _: trainer.set_env(pay=7.0) is None)
    assert rewards(up.Trainer.resume(tmp_path, staged, progress=False)) == {7}


@pytest.mark.parametrize(
    ("env", "network", "options"),
    [
        ("CartPole-v1", up.Network(memory="gru"), {"env_kwargs": {"max_episode_steps": 9}, "compile_env": False}),
        (toys.Shifts, None, {"policies": "separate"}),
        (toys.Shifts, up.Network(comm=up.CommNet()), {}),
    ],
)
def test_any_agent_can_be_kept(env, network, options, tmp_path):
    trainer = toys.trainer(env, network=network, engine="torch", **options)
    trainer.step()
    agent = muted(trainer.agent()) if network and network.comm else trainer.agent()
    loaded = up.load(agent.save(tmp_path / "kept"))
    made = agent.make_env(env)
    obs = made.reset(seed=0)[0]
    assert loaded.value(obs) == pytest.approx(agent.value(obs), abs=1e-5)
    with pytest.raises(up.UpswingError, match="already exists"):
        agent.save(tmp_path / "kept")


def test_a_kept_agent_is_evaluated_and_started_from_but_not_resumed(tmp_path, capsys):
    trainer = toys.trainer("CartPole-v1", engine="torch", env_kwargs={"max_episode_steps": 5}, compile_env=False)
    trainer.step()
    trainer.agent().save(tmp_path)
    assert main(["eval", str(tmp_path), "--episodes", "2"]) == 0
    assert "mean return 5" in capsys.readouterr().out
    later = toys.trainer("CartPole-v1", init_from=tmp_path, engine="torch", compile_env=False)
    later.step()
    torch.testing.assert_close(later.policy.inputs.scale, trainer.policy.inputs.scale, rtol=0.01, atol=0)
    with pytest.raises(up.UpswingError, match="no training to go on with"):
        up.Trainer.resume(tmp_path)
    assert main(["train", "--config", str(tmp_path)]) == 2
