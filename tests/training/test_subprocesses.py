import copy
import gc
import os
import pickle
import signal
import subprocess
import sys
import textwrap
from contextlib import closing
from multiprocessing.reduction import ForkingPickler

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

import upswing as up
from tests import toys
from upswing.base.errors import ConfigError, EnvError

NESTED = Dict(image=Box(0, 255, (6, 7, 3), np.uint8), rest=Tuple([Discrete(3, start=2), MultiBinary(2)]))


class Telling(gymnasium.Wrapper):
    """Says which process it is in, and calls `fault` at its seventh step."""

    def __init__(self, fault=None):
        super().__init__(toys.Counter(3))
        self.fault, self.calls = fault, 0

    def step(self, action):
        self.calls += 1
        if self.fault and self.calls == 7:
            self.fault()
        *results, info = self.env.step(action)
        return *results, info | {"pid": os.getpid(), "draw": np.random.random()}


class Pile:
    """A turn-based game with masks: players take one or two stones, and whoever takes the last wins."""

    possible_agents = ("left", "right")

    def observation_space(self, agent):
        return Dict(observation=Discrete(8), action_mask=MultiBinary(2))

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.stones, self.agents, self.agent_selection = int(self.rng.integers(3, 8)), ["left", "right"], "left"
        self.rewards, self.winner = {}, None

    def last(self):
        obs = {"observation": self.stones, "action_mask": np.int8([1, self.stones > 1])}
        return obs, float(self.winner == self.agent_selection), not self.stones, False, {}

    def step(self, action):
        mover, self.rewards = self.agent_selection, {}
        self.agent_selection = "left" if mover == "right" else "right"
        if action is None:
            self.agents.remove(mover)
            return
        self.stones -= action + 1
        if not self.stones:
            self.winner, self.rewards = mover, {mover: 1.0}

    agent_iter = close = lambda self: None


def pids_of(trainer):
    return {int(episode.info["pid"]) for episode in trainer._state.source.episodes}


def run_script(folder, text):
    (folder / "script.py").write_text(textwrap.dedent(text))
    return subprocess.Popen([sys.executable, "script.py"], cwd=folder, stdout=subprocess.PIPE, text=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "env",
    [
        "CartPole-v1",
        lambda: toys.Masked("info", legal=2),
        lambda: toys.Masked("method", legal=2),
        lambda: toys.Random(copy.deepcopy(NESTED), Dict(a=Discrete(2), b=Box(-1, 1, (2,)))),
        toys.Counter,
        toys.Shifts,
        Pile,
    ],
    ids=["id", "mask-in-info", "mask-method", "nested", "infos", "team", "turns"],
)
@pytest.mark.parametrize("vector", ["pool", "async"])
def test_subprocesses_fill_a_rollout_as_one_process_does(env, vector):
    network = up.Network((4,), previous_reward=True)
    alone = toys.collector(env, 7, 3, network, "torch")
    spread = toys.collector(env, 7, 3, network, "torch", vector=vector, processes=2)
    for _ in range(3):
        expected, got = alone.collect(), spread.collect()
        for name, array in expected.record.items():
            np.testing.assert_array_equal(got.record[name], array, name)
        assert (got.masked, [*spread.episodes]) == (expected.masked, [*alone.episodes])
    spread.close()


@pytest.mark.slow
@pytest.mark.parametrize(("vector", "count"), [("pool", 2), ("async", 3)])
def test_subprocesses_reach_the_same_weights_pickle_nothing_and_ignore_ctrl_c(vector, count, monkeypatch):
    network = up.Network((8,), memory="lstm", memory_size=8)
    plain = toys.trainer(Telling, None, network, num_envs=3)
    plain.step()  # The engine pickles its plans the first time.
    monkeypatch.delattr(ForkingPickler, "dumps")
    monkeypatch.delattr(pickle, "dumps")
    monkeypatch.setattr("upswing.envs.making.usable_cores", lambda: 2)
    spread = toys.trainer(Telling, None, network, num_envs=3, vector=vector)
    spread.step()
    pids = pids_of(spread)
    assert len(pids) == count and os.getpid() not in pids
    for pid in pids:
        os.kill(pid, signal.SIGINT)
    plain.step(), spread.step()
    spread.close()
    assert torch.equal(toys.weights(plain.policy), toys.weights(spread.policy))
    assert all(map(toys.has_ended, pids))


def test_processes_do_not_share_the_global_random_stream():
    collector = toys.collector(Telling, 3, 2, vector="async")
    collector.collect(), collector.close()
    assert len({episode.info["draw"] for episode in collector.episodes}) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: 1 / 0, r"(?s)process of env 0 .* raised an error.*in step.*ZeroDivisionError.*in env 0 at step 7"),
        (lambda: sys.exit(2), r"(?s)raised an error.*SystemExit: 2"),
        (lambda: os._exit(3), r"process of env 0 \(pid \d+\) died at step 7: it exited with code 3"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "signal 9.*memory"),
    ],
)
def test_a_process_that_fails_is_named_and_the_next_rollout_has_new_ones(fault, message):
    collector = toys.collector(lambda: Telling(fault), 4, 3, vector="pool", processes=2)
    collector.collect()
    pids = {int(episode.info["pid"]) for episode in collector.episodes}
    with pytest.raises(EnvError, match=message):
        collector.collect()
    assert all(map(toys.has_ended, pids))
    collector.collect(), collector.close()
    assert len(collector.episodes) == 3


@pytest.mark.parametrize("owned", [True, False])
def test_a_dead_subprocess_of_a_users_vector_env_is_named_and_it_still_closes(owned):
    def make():
        return AsyncVectorEnv([Telling, lambda: Telling(lambda: os._exit(3))])

    env = make if owned else make()
    trainer = toys.trainer(env)
    with pytest.raises(EnvError, match="that of env 1 exited with code 3"):
        trainer.train(64)
    (trainer if owned else env).close()


def test_final_observations_that_a_users_subprocesses_would_lose_are_refused():
    def collect(make):
        with closing(AsyncVectorEnv([make] * 2, autoreset_mode=AutoresetMode.SAME_STEP)) as env:
            return toys.collector(env, 4, engine="torch").collect()

    with pytest.raises(EnvError, match="Return a copy"):
        collect(toys.Counter)
    assert collect(lambda: gymnasium.wrappers.TransformObservation(toys.Counter(), np.zeros_like, None)).truncated.any()


def test_dropping_a_trainer_ends_its_processes():
    collector = toys.collector(Telling, 3, 2, vector="async")
    collector.collect()
    pids = {int(episode.info["pid"]) for episode in collector.episodes}
    del collector
    gc.collect()
    assert all(map(toys.has_ended, pids))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_an_id_registered_at_run_time_is_found_and_no_process_outlives_a_kill(method, tmp_path):
    script = f"""
        import multiprocessing, os, time, gymnasium, upswing as up

        if __name__ == "__main__":
            from gymnasium.envs.classic_control import CartPoleEnv

            class Stuck(CartPoleEnv):
                steps = 0

                def step(self, action):
                    self.steps += 1
                    if self.steps == 5:
                        os.write(1, b"%d\\n" % os.getpid())  # One write, so that two lines cannot mix.
                        time.sleep({2 * toys.PATIENCE})
                    return super().step(action)

            multiprocessing.set_start_method({method!r})
            gymnasium.register("Stuck-v0", Stuck)
            up.Trainer("Stuck-v0", num_envs=2, vector="async", engine="torch").step()
    """
    with run_script(tmp_path, script) as trainer:
        pids = [int(trainer.stdout.readline()) for _ in range(2)]
        trainer.kill()
    assert not toys.outliving(pids)


def test_what_cannot_run_in_subprocesses_is_named(capsys):
    with pytest.raises(ConfigError, match="not a ready env"):
        toys.trainer(toys.Counter(), vector="async")
    toys.trainer("upswing/RepeatAfterMe-v0", vector="async")
    assert "is compiled" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("cores", "vector", "times"), [(4, "sync", 1), (1, "sync", 0), (4, "pool", 0)])
def test_idle_cores_are_mentioned_once(cores, vector, times, monkeypatch, capsys):
    for module in ("setup", "trainer"):
        monkeypatch.setattr(f"upswing.training.{module}.usable_cores", lambda: cores)
    trainer = up.Trainer(toys.Counter, num_envs=2, rollout_steps=2, vector=vector, engine="torch", compile_env=False)
    trainer._state.source.seconds["env"] = 1000.0
    trainer.step(), trainer.step(), trainer.close()
    assert capsys.readouterr().err.count("--vector pool") == times
