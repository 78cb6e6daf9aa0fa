"""Keys and wrappers, and that every later use of a run makes the same env."""

import copy
import json
import pickle
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text
from gymnasium.vector import SyncVectorEnv

import upswing as up
from tests import toys
from upswing.base.errors import ConfigError, EnvError, RunError
from upswing.cli import main
from upswing.envs.making import make_env, make_envs
from upswing.envs.preparation import Preparation

ARM = Dict(angle=Box(-1, 1, (2,)), name=Text(4))
SPACE = Dict(arm=ARM, goal=Discrete(3))
SMALL = ["--num-envs", "2", "--rollout-steps", "8", "--engine", "torch", "--epochs", "1", "--no-progress"]


def robot():
    return toys.Random(copy.deepcopy(SPACE))


class Crew(toys.Shifts):
    def observation_space(self, agent):
        return SPACE


@pytest.mark.parametrize("env", [robot, lambda: SyncVectorEnv([robot] * 2), Crew], ids=["one", "vector", "team"])
@pytest.mark.parametrize(
    ("keys", "left"),
    [
        ({"keep_keys": ["goal"]}, Dict(goal=Discrete(3))),
        ({"keep_keys": ["arm/angle"]}, Dict(arm=Dict(angle=ARM["angle"]))),
        ({"keep_keys": ["arm"], "drop_keys": ["arm/name"]}, Dict(arm=Dict(angle=ARM["angle"]))),
        ({"drop_keys": ["arm/name"]}, Dict(arm=Dict(angle=ARM["angle"]), goal=Discrete(3))),
    ],
)
def test_keys_are_kept_and_dropped_in_every_kind_of_env(env, keys, left):
    assert make_envs(env, None, 2, preparation=Preparation(**keys)).interface.observation_spaces[0] == left


def test_an_agent_that_dropped_keys_takes_raw_observations_and_raw_envs():
    with pytest.raises(EnvError, match="--drop-keys arm/name"):
        toys.trainer(robot)
    trainer = toys.trainer(robot, drop_keys="arm/name", engine="torch")
    trainer.step()
    agent = pickle.loads(pickle.dumps(trainer.agent()))
    assert agent.act(robot().reset(seed=0)[0]) in robot().action_space
    prepared = agent.make_env(robot)
    assert prepared.reset()[0] in prepared.observation_space
    assert all(len(up.evaluate(agent, env, episodes=2).returns) == 2 for env in (robot, robot(), prepared))


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (robot, {"drop_keys": ["gaol"]}, "no key 'gaol'.*Did you mean 'goal'"),
        (robot, {"drop_keys": ["arm", "goal"]}, "No key of the observation is left"),
        ("CartPole-v1", {"keep_keys": ["x"]}, "only in a Dict observation"),
        ("CartPole-v1", {"wrappers": ["TimeLimt(5)"]}, "Did you mean TimeLimit"),
        ("CartPole-v1", {"wrappers": ["TimeLimit(print(1))"]}, "Cannot read the wrapper"),
        ("CartPole-v1", {"wrappers": ["TimeLimit"]}, "TimeLimit raised TypeError.*max_episode_steps"),
        ("CartPole-v1", {"wrappers": [lambda env: None]}, "must return an env"),
        ("CartPole-v1", {"processes": 2}, "vector='pool'"),
    ],
)
def test_a_slip_is_named(env, options, message):
    with pytest.raises(ConfigError, match=message):
        toys.trainer(env, **options)


@pytest.mark.parametrize("env", ["CartPole-v1", "upswing/CartPole-v1"])
def test_wrappers_go_on_from_the_inside_out(env):
    wrappers = "FrameStackObservation(stack_size=3)", gymnasium.wrappers.FlattenObservation
    assert make_env(env, None, Preparation(wrappers=wrappers)).observation_space.shape == (12,)


@pytest.mark.slow
def test_stock_wrappers_come_back_in_eval_resume_and_load(tmp_path, capsys):
    run = str(tmp_path / "run")
    assert not main(["train", "CartPole-v1", "--wrappers", "TimeLimit(3)", "--steps", "16", "--run-dir", run, *SMALL])
    assert not main(["resume", run, "--steps", "32", "--no-progress", "--json"])
    assert not main(["eval", run, "--episodes", "2", "--json"])
    resumed, evaluated = map(json.loads, capsys.readouterr().out.splitlines())
    assert resumed["return"] == evaluated["mean"] == up.evaluate(up.load(run), "CartPole-v1", episodes=1).mean == 3


@pytest.mark.slow
def test_a_run_alone_never_imports_a_wrapper(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "brief_lives.py").write_text("from gymnasium.wrappers import TimeLimit as Brief")
    run, own = str(tmp_path / "run"), ["--wrappers", "brief_lives:Brief(3)"]
    assert not main(["train", "CartPole-v1", *own, "--steps", "16", "--run-dir", run, *SMALL])
    del sys.modules["brief_lives"]

    agent = up.load(run)
    assert agent.act(np.zeros(4)) in (0, 1)
    for use in (lambda: up.evaluate(agent, "CartPole-v1"), lambda: up.Trainer.resume(run)):
        with pytest.raises(RunError, match=r"brief_lives:Brief\(3\).*--wrappers"):
            use()
    assert "brief_lives" not in sys.modules

    assert not main(["resume", run, "--steps", "32", *own])
    assert not main(["eval", run, "--episodes", "2", "--json", *own])
    said = capsys.readouterr()
    assert json.loads(said.out)["mean"] == 3
    assert f"upswing eval {run} --wrappers 'brief_lives:Brief(3)'" in said.err


def test_a_run_alone_never_records_video_outside_itself(tmp_path):
    toys.trainer("CartPole-v1", run_dir=tmp_path / "run", engine="torch").save()
    config = tmp_path / "run" / "config.json"
    asked = [f"RecordVideo({str(tmp_path / 'elsewhere')!r})"]
    config.write_text(json.dumps(json.loads(config.read_text()) | {"wrappers": asked}))
    with pytest.raises(RunError, match="RecordVideo"):
        up.Trainer.resume(tmp_path / "run")
