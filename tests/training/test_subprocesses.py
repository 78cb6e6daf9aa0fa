import multiprocessing
import os
import signal

import gymnasium
import numpy as np
import pytest
import torch

import upswing as up
from tests import toys
from upswing.base.errors import ConfigError


class Masked(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("MountainCar-v0", max_episode_steps=5))

    def action_masks(self):
        return np.arange(3) != int(1000 * abs(self.unwrapped.state[0])) % 3

    def step(self, action):
        assert self.action_masks()[action]
        *results, info = self.env.step(action)
        return *results, info | {"pid": os.getpid()}


def test_subprocesses_train_exactly_as_one_process_does_and_ignore_ctrl_c():
    network = up.Network((8,), memory="lstm", memory_size=8)
    plain, spread = (toys.trainer(Masked, None, network, num_envs=3, vector=vector) for vector in ("sync", "async"))
    plain.step(), spread.step()
    children = {child.pid for child in multiprocessing.active_children()}
    pids = {int(episode.info["pid"]) for episode in spread._collector.episodes}
    assert len(pids) == 3 and pids <= children
    for pid in pids:
        os.kill(pid, signal.SIGINT)
    plain.step(), spread.step()
    spread.close()
    assert torch.equal(toys.weights(plain.policy), toys.weights(spread.policy))
    assert not pids & {child.pid for child in multiprocessing.active_children()}


def test_what_cannot_run_in_subprocesses_is_named(capsys):
    with pytest.raises(ConfigError, match="Give a team workers"):
        toys.trainer(toys.Shifts, vector="async")
    with pytest.raises(ConfigError, match="not a ready env"):
        toys.trainer(toys.Counter(), vector="async")
    toys.trainer("upswing/CartPole-v1", vector="async")
    assert "is compiled" in capsys.readouterr().err
