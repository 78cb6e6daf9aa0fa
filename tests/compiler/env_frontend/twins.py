"""Plays an env compiled and in Python side by side, and compares all that comes out and all that it holds."""

import dataclasses
import enum
import itertools
import linecache
import random
import textwrap
from collections import deque
from typing import NamedTuple

import gymnasium
import numpy as np

import upswing as up
from tests import toys
from upswing.envs.compiled.batch import CompiledEnvs
from upswing.envs.plain import PlainEnvs
from upswing.envs.rollout import Rollout
from upswing.nn.policy import Policy

_files = itertools.count()


class Played(NamedTuple):
    batch: object
    rollouts: list
    in_python: list  # The reason for each step that Python played.


class Base(gymnasium.Env):
    """Subclasses write `begin()` and `act(action)`, whose result is kept as `self.result`."""

    observation_space, action_space, length = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(5), 7

    def begin(self):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        self.begin()
        return 0, {}

    def step(self, action):
        self.age += 1
        self.result = self.act(action)
        return 0, 0.0, self.age == self.length, False, {}


def from_source(source, **names):
    """The namespace of `source`, which the compiler can read as it does a notebook's cell."""
    file, source = f"<cell {next(_files)}>.py", textwrap.dedent(source)
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    namespace = {"__name__": "generated", "np": np, "Base": Base, **names}
    exec(compile(source, file, "exec"), namespace)
    return namespace


def play(make, *, compiled, envs=2, steps=16, rollouts=2, resumes=False):
    """If it `resumes`, the state goes through a checkpoint into new envs before each rollout but the first."""
    np.random.seed(0), random.seed(0)
    batch, rng = PlainEnvs([make() for _ in range(envs)], owned=True), np.random.default_rng(0)
    batch = CompiledEnvs(batch, required=True, announce=False) if compiled else batch
    rollout, records, in_python = Rollout(Policy(batch.interface, up.Network(())), steps, envs), [], []
    batch.reset(rollout, 0)
    for number in range(rollouts):
        if resumes and number and batch.is_exact:
            batch = _resumed(batch, make, rollout)
        if compiled:
            batch.begin(rollout)
        for t in range(steps):
            rollout.action[t] = rng.normal(size=rollout.action[t].shape)
            for column, logits in enumerate(rollout.actions.logit_slices):
                legal = rollout.legal[t][..., logits]
                rollout.action[t][..., column] = (rng.random(legal.shape) * legal).argmax(-1)
            batch.step(rollout, t)
        if compiled:
            in_python += batch.reasons
            batch.reasons.clear()
            assert batch.finish(rollout) and not batch.obstacle, batch.obstacle
            batch.store()
        shown = {name: array[: steps + 1].copy() for name, array in rollout.shown.items()}
        taken = {name: getattr(rollout, name).copy() for name in ("reward", "terminated", "truncated", "ended")}
        last = rollout.obs[steps + 1 :][rollout.ended]
        infos = toys.measured(rollout)
        states = [described(env.unwrapped) for env in (batch.plain if compiled else batch).envs]
        records.append({**shown, **taken, "last": last, "infos": infos, "states": states})
        rollout.begin_next()
    return Played(batch, records, in_python)


def _resumed(batch, make, rollout):
    state, shown = batch.state(), {name: array[0].copy() for name, array in rollout.shown.items()}
    batch = CompiledEnvs(PlainEnvs([make() for _ in range(batch.size)], owned=True), required=True, announce=False)
    batch.reset(rollout, 0)
    for name, array in rollout.shown.items():
        array[0] = shown[name]
    assert state is not None and batch.load_state(state), "It cannot be resumed."
    return batch


def agree(make, *, python_steps=False, resumes=False, **sizes):
    """`python_steps` says whether Python must have played some steps, or none. With None either will do."""
    ours, theirs = play(make, compiled=True, resumes=resumes, **sizes), play(make, compiled=False, **sizes)
    assert_same(ours.rollouts, theirs.rollouts)
    assert python_steps in (None, bool(ours.in_python)), set(ours.in_python)
    return ours


def described(value, seen=None):
    """Plain data with every type, and with a number in place of an object that was met before."""
    seen = {} if seen is None else seen
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return described(value.bit_generator.state if hasattr(value, "bit_generator") else value.get_state())
    if isinstance(value, tuple):
        return type(value).__name__, [described(item, seen) for item in value]
    if isinstance(value, list | deque | dict | set | np.ndarray) or _is_instance(value):
        if id(value) in seen:
            return "again", seen[id(value)][0]
        seen[id(value)] = len(seen), value
    if isinstance(value, np.ndarray):
        return described(value.tolist(), seen) if value.dtype == object else value.copy()
    if isinstance(value, list | deque | set):
        return type(value).__name__, [described(item, seen) for item in value]
    if isinstance(value, dict):
        return type(value).__name__, [[described(key, seen), described(item, seen)] for key, item in value.items()]
    if _is_instance(value):
        names = sorted(vars(value)) if hasattr(value, "__dict__") else value.__slots__
        return type(value).__name__, {name: described(getattr(value, name, None), seen) for name in names}
    return value if isinstance(value, int | float | str | np.generic | enum.Enum | None) else type(value).__name__


def _is_instance(value):
    is_users = type(value).__module__ == "generated" or type(value).__module__.startswith("tests.")
    is_record = dataclasses.is_dataclass(value) and not type(value).__module__.startswith("gymnasium")
    return (is_users or is_record or isinstance(value, gymnasium.Env)) and not isinstance(value, enum.Enum | type)


def assert_same(ours, theirs, path="rollouts"):
    assert type(ours) is type(theirs) or (isinstance(ours, str) and ours == theirs), f"{path}: {ours!r} != {theirs!r}"
    if isinstance(ours, dict):
        assert list(ours) == list(theirs), path
        for key in ours:
            assert_same(ours[key], theirs[key], f"{path}[{key!r}]")
    elif isinstance(ours, list | tuple):
        assert len(ours) == len(theirs), f"{path}: {ours!r} != {theirs!r}"
        for k, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{path}[{k}]")
    elif isinstance(ours, float | np.floating | np.ndarray) and np.asarray(ours).dtype.kind == "f":
        tolerance = 1e-9 if np.asarray(ours).dtype == float and "states" in path else 2e-5
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=path, strict=True)
    else:
        np.testing.assert_array_equal(ours, theirs, err_msg=path, strict=True)
