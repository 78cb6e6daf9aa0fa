"""PettingZoo's envs fill a rollout compiled as they do in Python."""

import functools
from typing import ClassVar

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from numpy.testing import assert_allclose
from pettingzoo import ParallelEnv
from pettingzoo.classic.tictactoe import tictactoe
from pettingzoo.utils.conversions import parallel_to_aec

import upswing as up
from tests import toys
from upswing.envs import tasks


class Market(ParallelEnv):
    """A seller and a buyer, whose spaces differ. The buyer has a mask, and may leave first."""

    metadata: ClassVar = {}
    possible_agents: ClassVar = ["seller", "buyer"]
    render_mode = None

    def observation_space(self, agent):
        return Box(0, 9, (2,)) if agent == "seller" else Dict(price=Discrete(10), action_mask=Box(0, 1, (5,), np.int8))

    def action_space(self, agent):
        return Box(0, 9, (1,)) if agent == "seller" else MultiDiscrete([2, 3])

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.price, self.day = self.possible_agents[:], self.rng.uniform(0, 9), 0
        return self.show(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.price, self.day = float(actions["seller"][0]), self.day + 1
        sold = actions["buyer"][1] if "buyer" in actions else 0
        rewards = {agent: sold * (self.price if agent == "seller" else 5 - self.price) for agent in self.agents}
        terminated = {agent: agent == "buyer" and self.rng.random() < 0.3 for agent in self.agents}
        results = self.show(), rewards, terminated, dict.fromkeys(self.agents, self.day == 4)
        infos = {agent: {"sold": sold, "price": {"last": self.price}} for agent in self.agents}
        self.agents = [agent for agent in self.agents if not terminated[agent] and self.day < 4]
        return *results, infos

    def show(self):
        seen = {"seller": np.array([self.price, self.day], np.float32)}
        if "buyer" in self.agents:
            seen["buyer"] = {"price": int(self.price), "action_mask": np.array([1, 1, 1, self.day % 2, 1], np.int8)}
        return seen


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "network"),
    [
        (toys.Shifts, up.Network(comm=up.CommNet(range=1.5))),
        (toys.Shifts, up.Network(comm=up.CommNet(neighbours=True), central_critic=True)),
        (Market, up.Network(central_critic=True)),
        (tictactoe.env, None),
        (lambda: parallel_to_aec(Market()), up.Network(previous_action=True)),
        (functools.partial(tasks.make_env, "upswing/LeducPoker-v0"), up.Network(central_critic=True)),
    ],
)
def test_it_plays_as_in_python(env, network):
    ours, theirs = (
        toys.trainer(env, up.PPO(lr=1e-12), network, compile_env=how, rollout_steps=24, engine="torch")
        for how in (True, False)
    )
    for _ in range(2):
        assert ours.step()["python_steps"] == 0 < theirs.step()["episodes"]
        compiled, plain = (trainer._state.source.rollout for trainer in (ours, theirs))
        for name, array in compiled.record.items():
            assert_allclose(array, plain.record[name], atol=1e-5, err_msg=name)
        assert toys.measured(compiled) == toys.measured(plain)


@pytest.mark.slow
def test_tic_tac_toe_resumes_bit_for_bit(tmp_path):
    whole, part = (
        toys.trainer(tictactoe.env, up.PPO(anneal_steps=64), run_dir=tmp_path / name, compile_env=True)
        for name in ("whole", "part")
    )
    whole.train(64), part.train(32)
    (again := up.Trainer.resume(tmp_path / "part", tictactoe.env, progress=False)).train(64)
    assert toys.weights(whole.policy).equal(toys.weights(again.policy))
