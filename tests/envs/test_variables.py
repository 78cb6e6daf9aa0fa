"""A change that cannot reach envs in other processes is refused by name, and nothing else is."""

import importlib
import multiprocessing
import os
import pickle
import re
import sys
import types

import gymnasium
import numpy as np
import pytest
import torch

from tests import toys
from upswing.base.errors import ConfigError
from upswing.envs.variables import Variables, Watch, adopt

LEVEL, START, TABLE, OPTIONS, CACHE = 1.0, 0, np.zeros(3), {"wind": [0.0, np.nan]}, {}
RIVAL = torch.nn.Linear(1, 1)


def bonus():
    return TABLE[1] + OPTIONS["wind"][0] + float(os.environ.get("UPSWING_TEST_BONUS", "0"))


class Levelled(toys.Counter):
    gain = 1.0

    def __init__(self, config):
        super().__init__()
        self.config, self.start = config, START

    def step(self, action):
        CACHE[len(CACHE)] = RIVAL
        obs, _, *rest = super().step(action)
        return obs, LEVEL * self.gain * self.config.scale + bonus(), *rest


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("LEVEL", lambda patch, env: patch.setitem(globals(), "LEVEL", 2.0)),
        ("TABLE", lambda patch, env: TABLE.__iadd__(1)),
        ("OPTIONS['wind']", lambda patch, env: OPTIONS["wind"].append(1)),
        ("Levelled.gain", lambda patch, env: patch.setattr(Levelled, "gain", 2.0)),
        ("env.config.scale", lambda patch, env: setattr(env.config, "scale", 2.0)),
        ("env.length", lambda patch, env: setattr(env, "length", 5)),
        ("RIVAL.bias", lambda patch, env: RIVAL.bias.data.add_(1)),
        ("os.environ['UPSWING_TEST_BONUS']", lambda patch, env: patch.setenv("UPSWING_TEST_BONUS", "1")),
    ],
)
def test_each_kind_of_variable_is_named(name, change, monkeypatch):
    env = Levelled(types.SimpleNamespace(scale=1.0, updates=0))
    watch = Watch(gymnasium.wrappers.TimeLimit(env, 9), "elsewhere")
    env.config.updates += 1  # No step reads this, or the next.
    monkeypatch.setitem(globals(), "START", 1)
    watch.require_unchanged()
    change(monkeypatch, env)
    with pytest.raises(ConfigError, match=re.escape(f"`{name}` has changed")):
        watch.require_unchanged()


def test_a_pool_stops_before_it_plays_with_an_old_value():
    level = 1.0

    def raise_level(metrics):
        nonlocal level
        level += metrics["steps"] >= 32

    trainer = toys.trainer(toys.Counter, wrappers=[paying(lambda: level)], vector="pool", engine="torch")
    with pytest.raises(ConfigError, match="`level` has changed"):
        trainer.train(64, callback=raise_level)
    trainer.close()
    assert trainer.steps == 32


def paying(amount):
    return lambda env: gymnasium.wrappers.TransformReward(env, lambda _: amount())


def test_shared_memory_reaches_a_pool_and_an_evaluation_may_fill_a_cache():
    level, table = multiprocessing.Value("d", 1.0), np.frombuffer(multiprocessing.RawArray("d", 1))
    wrappers, config = [paying(lambda: level.value + table[0])], types.SimpleNamespace(scale=1.0)
    trainer = toys.trainer(lambda: Levelled(config), wrappers=wrappers, vector="pool", engine="torch", eval_every=16)
    trainer.step()
    level.value, table[0] = 2, 1
    trainer.step()
    assert (trainer.rollout.reward == 3).all()
    trainer.close()


def test_a_module_that_is_imported_afresh_gets_the_values_that_the_script_gave_it(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "levels.py").write_text(
        "import enum, types\nfrom tests import toys\n"
        "SIZE, CONFIG, READY, Move = 2, types.SimpleNamespace(gain=1), False, enum.IntEnum('Move', 'UP')\n"
        "class Env(toys.Counter):\n"
        "    pay = 1\n"
        "    def __init__(self):\n"
        "        global READY\n"
        "        self.is_first, READY = not READY, True\n"
        "        super().__init__(SIZE)\n"
        "    def reward(self):\n"
        "        return abs(self.pay * CONFIG.gain * Move.UP)\n"
    )
    levels = importlib.import_module("levels")
    levels.SIZE, levels.CONFIG.gain, levels.Env.pay = 7, 3, 5
    sent = pickle.dumps(Variables(levels.Env(), levels.Env).settings())
    del sys.modules["levels"]
    adopt(pickle.loads(sent))
    env = sys.modules.pop("levels").Env()
    assert (env.length, env.reward(), env.is_first) == (7, 15, True)
