"""What an env does to the world outside it stays done, and what it reads from there is never stale."""

import functools
import importlib
import itertools
import logging
import os
import subprocess
import sys
import time
import warnings
import weakref
from collections import defaultdict
from types import SimpleNamespace

import gymnasium
import numpy as np
import pandas as pd
import pytest
from gymnasium.envs.registration import EnvSpec

from tests.compiler.env_frontend.twins import Base, agree, assert_same, from_source, play
from upswing.base.errors import EnvError
from upswing.compiler.env_frontend.state.objects import survey

LOGGER = logging.getLogger("tests.env")


def sometimes(act):
    class Sometimes(Base):
        def act(self, action):
            return act(self) if self.age == 3 else 0

    return Sometimes


def _count_in_class(world):
    world.cls.count += 1


def _write_to_frame(world):
    world.frame.loc[0, "a"] += 1


# What an env does at every third step, and how to tell what has come of it.
EFFECTS = {
    "a list": (lambda world: world.items.append(1), lambda world: len(world.items)),
    "a class": (_count_in_class, lambda world: world.cls.count),
    "a defaultdict": (lambda world: world.table[len(world.table)], lambda world: len(world.table)),
    "an iterator": (lambda world: next(world.counter), lambda world: next(world.counter)),
    "an array": (lambda world: np.add.at(world.array, 0, 1), lambda world: world.array[0]),
    "a flat array": (lambda world: world.array.flat.__setitem__(0, 5), lambda world: world.array[0]),
    "a set": (lambda world: world.members.pop(), lambda world: len(world.members)),
    "a frame": (_write_to_frame, lambda world: world.frame.a[0]),
    "a frame's method": (lambda world: world.frame.insert(0, "b", 1, True), lambda world: world.frame.shape),
    "a saved frame": (
        lambda world: world.frame.to_csv(world.file, mode="a"),
        lambda world: len(pd.read_csv(world.file)),
    ),
    "a ufunc of a function": (lambda world: world.ufunc(1), lambda world: len(world.items)),
    "a key": (lambda world: max((1, 2), key=world.note), lambda world: len(world.items)),
}


@pytest.mark.parametrize("effect", EFFECTS)
def test_an_effect_happens_as_often_as_in_python(effect, tmp_path):
    act, observe = EFFECTS[effect]

    def outcome(compiled):
        items = []
        world = SimpleNamespace(items=items, cls=type("Shared", (), {"count": 0}), table=defaultdict(int))
        world.counter, world.array, world.members = itertools.count(), np.zeros(2), set(range(9))
        world.frame, world.file = pd.DataFrame({"a": [0]}), str(tmp_path / f"{compiled}.csv")
        world.note = lambda number: items.append(number) or 0
        world.ufunc = np.frompyfunc(world.note, 1, 1)
        played = play(sometimes(lambda _: act(world) and 0), compiled=compiled, steps=8, rollouts=1)
        return played.rollouts, observe(world)

    assert_same(outcome(compiled=True), outcome(compiled=False))


def test_what_is_printed_logged_and_warned_of_comes_out_once(capsys, caplog):
    def speak(env):
        print("step", env.age)
        LOGGER.warning("age %d", env.age)
        warnings.warn("careful", stacklevel=1)

    with pytest.warns(UserWarning, match="careful") as warned:
        play(sometimes(speak), compiled=True, steps=8, rollouts=1)
    assert capsys.readouterr().out == "step 3\n" * 2
    assert caplog.messages == ["age 3"] * 2 and len(warned) == 2


def test_a_message_below_the_loggers_level_costs_nothing_until_the_level_changes(caplog):
    class Logging(Base):
        def __init__(self):
            self.logger = LOGGER

        def act(self, action):
            self.logger.debug(f"action {action}")
            logging.getLogger("tests.other").debug("quiet")
            if self.age == 7 and self.is_curious:
                LOGGER.setLevel(logging.DEBUG)

    with caplog.at_level(logging.INFO, LOGGER.name):
        caplog.handler.setLevel(0)
        Logging.is_curious = False
        agree(Logging)
        Logging.is_curious = True
        play(Logging, compiled=True, steps=10, rollouts=1)
    assert len(caplog.messages) == 7


class Rules:
    bonus = 1

    def score(self, action):
        return action

    def __len__(self):
        return 1


def helper(action):
    return action


helper.weight = 1


@pytest.mark.parametrize(
    ("read", "change"),
    [
        (lambda rules: rules.score(2), lambda patch: patch.setattr(Rules, "score", lambda _, action: -action)),
        (len, lambda patch: patch.setattr(Rules, "__len__", lambda _: 9)),
        (lambda rules: rules.bonus, lambda patch: patch.setattr(Rules, "bonus", property(lambda _: 4))),
        (lambda _: helper(2), lambda patch: patch.setattr(helper, "__code__", (lambda action: -action).__code__)),
        (lambda _: helper.weight, lambda patch: patch.setattr(helper, "weight", 3)),
        (lambda _: int(os.environ.get("BONUS", "0")), lambda patch: patch.setenv("BONUS", "5")),
        (lambda _: os.getenv("BONUS") is None, lambda patch: patch.setenv("BONUS", "5")),
    ],
)
def test_a_change_in_the_code_or_its_settings_is_seen(read, change):
    def outcome(compiled):
        with pytest.MonkeyPatch.context() as patch:

            class Reading(Base):
                def begin(self):
                    self.rules, self.seen = Rules(), []

                def act(self, action):
                    if self.age == 3:
                        time.sleep(0)  # So that Python plays this step.
                        change(patch)
                    self.seen.append(read(self.rules))

            return play(Reading, compiled=compiled, steps=6, rollouts=1)

    ours = outcome(compiled=True)
    assert_same(ours.rollouts, outcome(compiled=False).rollouts)
    assert len(ours.in_python) == 2


class Cached(Base):
    @functools.cache  # noqa: B019
    def first_age(self):
        return self.age

    @functools.cache  # noqa: B019
    def secret(self):
        return self.np_random.random()


@functools.cache
def tally():
    return [0]


def _tally(_):
    tally()[0] += 1


@pytest.mark.parametrize(
    ("act", "reason"),
    [
        (lambda _: print(end=""), "a call of print"),
        (lambda _: time.time(), "a call of time.time"),
        (lambda _: time.perf_counter(), "a call of time.perf_counter"),
        (lambda _: os.urandom(1), "a call of os.urandom"),
        (lambda _: np.load("absent.npy"), "a call of numpy.load"),
        (lambda _: np.save("absent/table.npy", 1), "a call of numpy.save"),
        (lambda _: subprocess.run(["true"]), "a call of subprocess.run"),
        (lambda env: id(env), "a call of id"),
        (lambda _: LOGGER.error("no"), "logging a message"),
        (lambda _: sys.path.append(""), "changing a list that is shared with the world outside the env"),
        (lambda _: np.mean([1], colour=2), "colour of numpy.mean"),
        (lambda env: env.first_age(), "the env's state in Cached.first_age, whose results are cached"),
        (lambda env: env.secret(), "in Cached.secret, whose results are cached"),
        (_tally, "a cached list, which may be changed"),
    ],
)
def test_the_reason_is_the_true_one_at_the_users_line(act, reason):
    with pytest.raises(EnvError) as raised:
        play(type("Stuck", (Cached,), {"act": lambda env, _: act(env)}), compiled=True)
    assert reason in str(raised.value)
    assert "(test_outside_world.py, line" in str(raised.value) or "cached" in reason


def test_a_text_that_only_grows_is_left_to_python():
    class Growing(Base):
        def begin(self):
            self.log = ""

        def act(self, action):
            self.log += "x" if action else str(self.age)
            return len(self.log)

    agree(Growing, python_steps=True)


def test_an_env_is_private_unless_something_outside_holds_a_part_of_it():
    class Trading(Base):
        def __init__(self, prices, register=len):
            self.prices, self.book = prices, Rules()
            register([self.book])

    def is_private(**options):
        envs = [gymnasium.make(EnvSpec("Trading-v0", Trading, kwargs={"prices": pd.DataFrame({"a": [1]})}), **options)]
        return survey(envs, [envs])[1]

    kept, weakly = [], weakref.WeakSet()
    assert is_private()
    assert not is_private(register=kept.extend)
    assert not is_private(register=lambda books: weakly.update(books))


# Where the source comes from

SCRIPT = """
from tests.compiler.env_frontend.twins import Base
import math
class Env(Base):
    def act(self, action):
        if action:
            action += 1
        action *= 2
        return math.sqrt(action)
"""


@pytest.mark.parametrize("edit", [("+= 1", "+= 2"), ("        action *= 2", "            action *= 2")])
def test_a_file_that_was_edited_is_not_taken_for_the_code_that_is_loaded(edit, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (file := tmp_path / f"edited_{len(edit[0])}.py").write_text(SCRIPT)
    module = importlib.import_module(file.stem)
    file.write_text(SCRIPT.replace(*edit) + "\n")
    with pytest.raises(EnvError, match=r"Env\.act, whose source has been edited since it was loaded"):
        play(module.Env, compiled=True)
    file.write_text(SCRIPT.replace(*edit) + "\n\n")
    agree(importlib.reload(module).Env)
    del sys.modules[file.stem]


def test_a_cell_whose_statements_are_compiled_one_by_one():
    namespace = from_source(SCRIPT)
    file = namespace["Env"].act.__code__.co_filename
    exec(compile(SCRIPT.replace("import math", ""), file, "exec"), namespace)
    agree(namespace["Env"])


def test_a_command_and_what_was_typed_at_the_prompt(monkeypatch):
    lines = ["x = 1", "@staticmethod", "def f():", "    pass", *SCRIPT.splitlines()[3:], "print(x)"]
    history = SimpleNamespace(get_current_history_length=lines.__len__, get_history_item=lambda k: lines[k - 1])
    monkeypatch.setitem(sys.modules, "readline", history)
    monkeypatch.setattr(sys, "argv", ["-c"])
    monkeypatch.setattr(sys, "orig_argv", ["python", "-c", SCRIPT])
    for text, file in [(SCRIPT, "<string>"), (SCRIPT[SCRIPT.index("class") :], "<stdin>")]:
        namespace = from_source(SCRIPT)
        exec(compile(text, file, "exec"), namespace)
        agree(namespace["Env"])
    exec(SCRIPT.replace("2", "3"), namespace)
    with pytest.raises(EnvError, match="whose source is in no file"):
        play(namespace["Env"], compiled=True)
