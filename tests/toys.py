"""Small envs and filled rollouts that several test files share."""

import itertools
import time
from types import SimpleNamespace
from typing import ClassVar

import gymnasium
import numpy as np
import psutil
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from pettingzoo import ParallelEnv

import upswing as up
from upswing.agents.sources.collector import Collector
from upswing.engines.choice import make_engine
from upswing.envs.making import compiled, make_envs
from upswing.envs.rollout import Rollout
from upswing.nn.policy import Policy
from upswing.nn.spaces.interface import Interface

PATIENCE = 300  # Seconds. A wait is that long only where something hangs.


class Counter(gymnasium.Env):
    """Shows its step count in a buffer that it reuses, pays 1, and ends after `length` steps."""

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Discrete(2)

    def __init__(self, length=2, ending="truncated"):
        self.length, self.ending, self.buffer = length, ending, np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.buffer[0] = 0
        return self.buffer, {}

    def step(self, action):
        self.buffer[0] += 1
        over = bool(self.buffer[0] == self.length)
        info = {"count": float(self.buffer[0]), "note": "text", "deep": {"flag": True}} if over else {}
        return self.buffer, 1.0, over and self.ending != "truncated", over and self.ending != "terminated", info


class Random(gymnasium.Env):
    """Samples its observations from any space, and keeps the actions that it gets."""

    def __init__(self, observation_space=None, action_space=None, length=5):
        self.observation_space = Box(-1, 1, (3,)) if observation_space is None else observation_space
        self.action_space = Discrete(3) if action_space is None else action_space
        self.length, self.actions, self.calls = length, [], 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(action)
        self.calls += 1
        return self.observation_space.sample(), self.np_random.normal(), False, self.calls % self.length == 0, {}


class Shifts(ParallelEnv):
    """Each agent is live from its first step up to its last, sees the clock, and earns its number plus 1."""

    metadata: ClassVar = {}

    def __init__(self, shifts=None, terminating=("a",), reverse=False):
        self.shifts = shifts or {"a": (0, 1), "b": (0, 4), "c": (2, 4)}
        self.possible_agents, self.terminating, self.reverse = list(self.shifts), terminating, reverse

    def observation_space(self, agent):
        return Box(-np.inf, np.inf, (2,))

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, seed=None, options=None):
        self.clock, self.agents = 0, []
        obs, *_, infos = self._results()
        return obs, infos

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        self.clock += 1
        return self._results()

    def _results(self):
        live = [agent for agent, (first, last) in self.shifts.items() if first <= self.clock < last]
        told = sorted({*self.agents, *live}, reverse=self.reverse)
        self.agents, number = sorted(live, reverse=self.reverse), list(self.shifts).index
        return (
            {agent: np.array([self.clock, number(agent)], np.float32) for agent in told},
            {agent: number(agent) + 1.0 for agent in told},
            {agent: agent not in live and agent in self.terminating for agent in told},
            {agent: agent not in live and agent not in self.terminating for agent in told},
            {agent: {"position": [number(agent)], "neighbours": ["a"]} for agent in told},
        )


def trainer(env, objective=None, network=None, **options):
    """A toy stays in Python unless told otherwise, since compiling it would take longer than the rest of its test."""
    defaults = {"seed": 0, "progress": False, "num_envs": 2, "rollout_steps": 8}
    defaults["compile_env"] = "auto" if isinstance(env, str | up.envs.Task) else False
    return up.Trainer(env, objective, network, **(defaults | options))


def collector(env, steps, size=1, network=None, engine="auto", seed=0, compile_env="auto", **options):
    batch = compiled(make_envs(env, None, size, **options), compile_env)
    torch.manual_seed(seed)
    return Collector(batch, make_engine(Policy(batch.interface, network or up.Network()), engine)[0], steps, seed)


def policy(network, observation_space=None, action_space=None, agents=1):
    """A policy with no weight left at a value, such as zero, that could hide a mistake."""
    spaces = (
        Box(-1, 1, (3,)) if observation_space is None else observation_space,
        Discrete(3) if action_space is None else action_space,
    )
    torch.manual_seed(0)
    made = Policy(Interface((spaces[0],) * agents, (spaces[1],) * agents, is_team=agents > 1), network)
    with torch.no_grad():
        for tensor in (*made.parameters(), made.inputs.mean, made.inputs.scale):
            tensor += 0.1 * torch.randn_like(tensor)
    return made


def random_rollout(made, steps, envs, seed=0):
    """Random observations, resets, absences, masks, legal actions and first memory."""
    rng, rollout = np.random.default_rng(seed), Rollout(made, steps, envs)
    layout, actions = rollout.observations, rollout.actions
    rollout.obs[:] = rng.normal(size=rollout.obs.shape)
    rollout.obs[..., layout.discrete] = rng.integers(-1, layout.choices, rollout.obs[..., layout.discrete].shape)
    rollout.pixels[:] = rng.integers(2 + 254 * (rollout.pixels.dtype == np.uint8), size=rollout.pixels.shape)
    rollout.position[:] = rng.normal(size=rollout.position.shape)
    rollout.neighbours[:] = rng.random(rollout.neighbours.shape) < 0.7
    rollout.start[:] = rng.random(rollout.start.shape) < 0.25
    rollout.valid[:] = rng.random(rollout.valid.shape) < 0.8
    rollout.action[:] = rng.normal(size=rollout.action.shape)
    rollout.action[..., actions.discrete] = rng.integers(
        actions.choices, size=(*rollout.reward.shape, len(actions.choices))
    )
    rollout.legal[:], rollout.masked = rng.random(rollout.legal.shape) < 0.7, True
    for column, part in enumerate(actions.logit_slices):
        np.put_along_axis(rollout.legal[:steps, ..., part], rollout.action[..., column, None].astype(int), True, -1)
    for part in rollout.state:
        part[:] = rng.normal(size=part.shape)
    if made.network.gtrxl:  # Which places in the cache are filled.
        rollout.state[0][:] = rollout.state[0] > 0
    if made.network.comm and rollout.state:  # The last output and a stock cell's first part are always equal.
        for first in range(0, len(rollout.state), len(made.actor.initial_state())):
            rollout.state[first][:] = rollout.state[first + 1]
    return rollout


def measured(rollout, digits=None):
    """Each number that an info gave, by its step, env, slot and name."""
    measures, names = rollout.measures, list(rollout.measures.columns)
    values = measures.values if digits is None else measures.values.round(digits)
    return dict(sorted(((*at, names[k]), float(values[*at, k])) for *at, k in np.argwhere(measures.given).tolist()))


def learn(trainer, rollout):
    assert rollout is trainer._state.learner.rollout
    return trainer._state.learner.update(0.0, trainer._state.updates)


def weights(made):
    return torch.nn.utils.parameters_to_vector(made.parameters()).detach().clone()


class Leaky(torch.nn.Module):
    """A user's memory cell, whose initial state is not zero."""

    output_size = 5

    def __init__(self, input_size):
        super().__init__()
        self.mix = torch.nn.Linear(input_size, 5)

    def initial_state(self):
        return (torch.ones(5),)

    def forward(self, x, state):
        y = torch.tanh(0.9 * state[0] + self.mix(x))
        return y, (y,)


class Masked(gymnasium.Env):
    """Refuses an illegal action. Its final observation, and the one at `stuck_at`, have no legal action at all."""

    def __init__(self, source, choices=3, legal=1, stuck_at=3):
        self.source, self.legal, self.stuck_at = source, legal, stuck_at
        self.action_space, self.observation_space = Discrete(choices, start=-1), Box(0, 9, (1,))
        if source == "obs":
            self.observation_space = Dict(observation=self.observation_space, action_mask=MultiBinary(choices))
        if source in ("method", "attribute"):
            self.action_masks = (lambda: self.mask) if source == "method" else None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self._show()

    def step(self, action):
        assert self.mask[action + 1]
        self.age += 1
        obs, info = self._show()
        return obs, float(action), False, self.age == 3, info

    def _show(self):
        self.mask = np.int8(
            (self.np_random.permutation(self.action_space.n) < self.legal) & (self.age != self.stuck_at)
        )
        obs = np.float32([self.age])
        if self.source == "attribute":
            self.action_masks = self.mask
        if self.source == "obs":
            return {"observation": obs, "action_mask": self.mask}, {}
        return obs, {"action_mask": self.mask} if self.source == "info" else {}


def clock(tick):
    """In the place of a module's `time`. Each reading is `tick` seconds after the last."""
    return SimpleNamespace(perf_counter=itertools.count(step=tick).__next__)


def outliving(pids):
    """Wait for these processes to end, and give those that never do."""
    deadline = time.monotonic() + PATIENCE
    while (alive := [pid for pid in pids if not has_ended(pid)]) and time.monotonic() < deadline:
        time.sleep(0.05)
    return alive


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
