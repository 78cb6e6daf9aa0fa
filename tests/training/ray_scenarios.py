"""Tests on real Ray. `test_workers.py` runs them in one isolated process."""

import os
import shutil
import signal
import socket
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import ray
import torch
from gymnasium.spaces import Box, Discrete

import upswing as up
from tests import toys
from tests.pairs import features
from tests.training import isolated
from upswing.agents.sources.ray.cluster import Cluster
from upswing.base.errors import ConfigError, EnvError, GuardError
from upswing.runs.folder import RunFolder

pytestmark = pytest.mark.skipif(not isolated.is_inside(), reason="run it through isolated.py")


class Cue(gymnasium.Env):
    """Pays 1 for the action that it shows, far from 0, and forbids the next one. Its info names its process."""

    observation_space, action_space = Box(100, 103, (1,)), Discrete(3)

    def __init__(self, orders):
        self.orders = orders

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self._show()

    def step(self, action):
        assert action != (self.cue + 1) % 3
        reward, self.age = float(action == self.cue), self.age + 1
        while (self.orders / f"stall-{os.getpid()}").exists():
            time.sleep(0.05)
        if (self.orders / "raise").exists():
            raise ZeroDivisionError("the simulator broke")
        obs, info = self._show()
        return obs, np.inf if (self.orders / "inf").exists() else reward, False, self.age == 4, info

    def _show(self):
        self.cue = int(self.np_random.integers(3))
        info = {"action_mask": np.arange(3) != (self.cue + 1) % 3, "pid": os.getpid()}
        return np.array([100 + self.cue], np.float32), info


@pytest.fixture(scope="module")
def cluster():
    """The product's own private instance, held so that it is started only once."""

    class User:
        pass

    user, home, handler = User(), os.environ["HOME"], signal.getsignal(signal.SIGTERM)
    joined = Cluster.join(user, None, 2)
    assert (os.environ["HOME"], signal.getsignal(signal.SIGTERM)) == (home, handler)
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    yield
    joined.leave(user)
    assert not ray.is_initialized()


def test_an_address_with_no_cluster_is_refused_at_once():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{unused.getsockname()[1]}", "127.0.0.1"):
            with pytest.raises(ConfigError, match="Cannot reach a Ray cluster"):
                toys.trainer("CartPole-v1", workers=1, ray_address=address)


def test_a_team_with_memory_trains_in_step_and_resumes_bit_for_bit(cluster, tmp_path):
    network = up.Network((8,), memory="lstm", memory_size=8, comm=up.CommNet())
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    options = {"num_envs": 4, "rollout_steps": 7, "workers": 2, "run_dir": whole, "save_every": 0}
    trainer = toys.trainer("upswing/TrafficJunctionEasy-v0", up.PPO(epochs=2), network, **options)

    def watch(metrics):
        assert metrics["policy_lag_max"] == 0
        if metrics["updates"] == 2:
            shutil.copytree(whole, cut)

    trainer.train(28 * 6, callback=watch)
    rollout = trainer._state.source.rollout
    assert not np.array_equal(rollout.obs[:, :2], rollout.obs[:, 2:])
    # The workers act with the learner's weights and statistics, and hand over the memory that they began with.
    played = trainer._state.source.collect(1.0)
    assert all(part.any() for part in played.state)
    rescored = trainer._state.learner.engine.log_probs(played)
    np.testing.assert_allclose(rescored[played.counted], played.log_prob[played.counted], atol=1e-5)
    trainer.close()

    resumed = up.Trainer.resume(cut, progress=False)
    assert resumed.steps == 56
    resumed.train()
    resumed.close()
    assert torch.equal(toys.weights(resumed.policy), toys.weights(trainer.policy))

    with pytest.raises(ConfigError, match="must divide the run's 4 envs"):
        up.Trainer.resume(cut, workers=3)
    alone = up.Trainer.resume(cut, workers=0, progress=False)
    assert alone.step()["steps"] == 28 * 7


def test_impala_outlives_a_killed_worker_and_reports_an_envs_errors(cluster, tmp_path):
    gymnasium.register("OnlyHere-v0", lambda: Cue(tmp_path))
    options = {"num_envs": 8, "workers": 2, "run_dir": tmp_path / "run"}
    trainer = toys.trainer("OnlyHere-v0", up.IMPALA(gamma=0.0), up.Network((16,)), **options)

    def pids():
        return [int(episode.info["pid"]) for episode in trainer._state.source.episodes]

    seen = set()
    while len(seen) < 2:
        trainer.step()
        seen |= set(pids())
    stalled, other = seen
    (tmp_path / f"stall-{stalled}").touch()
    played = [pid for _ in range(10) if trainer.step() for pid in pids()]
    assert played.count(other) > 2 * played.count(stalled)

    os.kill(stalled, signal.SIGKILL)
    with pytest.warns(up.UpswingWarning, match=r"Worker \d died"):
        while not set(pids()) - seen:
            trainer.step()
            time.sleep(0.5)
    # Pieces arrive in no fixed order, so the steps that learning takes vary from run to run.
    least = trainer.steps + 12_000
    metrics = trainer.train(10 * least, callback=lambda now: now["steps"] >= least and now["return"] > 3.6)
    assert metrics["worker_restarts"] == 1 and metrics["return"] > 3.6
    assert trainer.policy.inputs.mean.item() == pytest.approx(101, abs=0.1)
    assert max(line["policy_lag"] for line in RunFolder.open(tmp_path / "run").metrics()) > 0

    (tmp_path / "inf").touch()
    with pytest.raises(GuardError, match=r"In worker \d: reward is inf in env"):
        trainer.train(10**9)
    (tmp_path / "inf").rename(tmp_path / "raise")
    with pytest.raises(EnvError, match=r"(?s)In worker \d.*ray_scenarios.py.*in step.*the simulator broke"):
        try:
            trainer.train(10**9)
        except GuardError:  # The other worker's rollout was already under way.
            trainer.train(10**9)
    trainer.close()


@pytest.mark.filterwarnings("ignore::upswing.UpswingWarning")
@pytest.mark.parametrize("row", [r for r in features.covering_rows() if r["source"] == "workers"], ids=features.label)
def test_workers_combine_with_every_other_feature(row, cluster, tmp_path):
    features.try_out(row, tmp_path)


def test_a_change_that_cannot_reach_the_workers_is_refused(cluster):
    pay = {"step": 1.0}

    def make():
        return gymnasium.wrappers.TransformReward(toys.Counter(), lambda _: pay["step"])

    trainer = toys.trainer(make, workers=1, engine="torch")
    pay["step"] = 2.0
    with pytest.raises(ConfigError, match=r"`pay\['step'\]` has changed.*on Ray workers"):
        trainer.step()
    trainer.close()


def test_workers_take_attributes_limits_and_a_rule(cluster):
    class Priced(Cue):
        price = 1.0

        def step(self, action):
            *outcome, info = super().step(action)
            return *outcome, info | {"cost": self.price}

    def rule(obs):
        return int(obs[0]) - 100

    options = {"workers": 2, "engine": "torch", "limits": {"cost": 9}, "init_from": rule, "imitation_updates": 1}
    trainer = toys.trainer(lambda: Priced(Path("absent")), **options)
    with pytest.raises(ConfigError, match="no attribute 'prize'"):
        trainer.set_env(prize=2)
    trainer.set_env(price=2.0)
    metrics = trainer.step()
    assert metrics["info_sum/cost"] == 8 and metrics["multiplier/cost"] > 0
    trainer.close()


def test_workers_correlate_their_noise(cluster):
    def make():
        return toys.Random(None, Box(-9, 9, (1,)), length=10**6)

    objective = up.PPO(noise_correlation=0.9, lr=1e-9, epochs=1)
    trainer = toys.trainer(make, objective, workers=1, engine="torch", rollout_steps=200)
    trainer.step(), trainer.step()
    action = trainer.rollout.action[:, 0].ravel()
    assert np.corrcoef(action[1:], action[:-1])[0, 1] == pytest.approx(0.9, abs=0.1)
    trainer.close()
