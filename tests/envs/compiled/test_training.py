"""Compiling an env changes how fast it trains, and nothing else that its owner can see."""

import random
import shutil
import weakref
import zlib
from typing import ClassVar

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from numpy.testing import assert_allclose, assert_array_equal

import upswing as up
from tests import toys
from tests.cli.test_train_and_eval import run
from upswing.compiler.env_frontend.emit.rules import WRITTEN
from upswing.envs.compiled import batch
from upswing.envs.plain import PlainEnvs

pytestmark = pytest.mark.filterwarnings("ignore::upswing.UpswingWarning")
BONUS, DIARY = 0.0, []


class Walk(gymnasium.Env):
    observation_space, action_space = Box(-99, 99, (2,)), Discrete(2)
    stride = 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.age = self.draw(), 0
        self.steps = getattr(self, "steps", 0)
        return self.show(), {}

    def step(self, action):
        self.place += self.stride * (2 * action - 1) + self.draw()
        self.age, self.steps = self.age + 1, self.steps + 1
        self.visit()
        return self.show(), BONUS - abs(self.place), abs(self.place) > 4, self.age == 9, {"age": self.age}

    def draw(self):
        return self.np_random.normal(0, 0.3)

    def show(self):
        return np.array([self.place, self.age], np.float32)

    def visit(self):
        pass


def records(trainer, updates=4, between=lambda update: None):
    """Every rollout. With no learning, rounding cannot move the actions."""
    kept = []
    for update in range(updates):
        between(update)
        trainer.step()
        rollout = trainer._state.source.rollout
        kept.append({name: getattr(rollout, name).copy() for name in ("reward", "terminated", "truncated", "action")})
        kept[-1] |= {"obs": rollout.obs[: rollout.steps + 1].copy(), "infos": toys.measured(rollout)}
    return kept


def frozen(env, **options):
    options = {"num_envs": 3, "compile_env": "auto"} | options
    return toys.trainer(env, up.PPO(lr=1e-12, epochs=1, minibatches=1), **options)


def assert_alike(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        assert one.pop("infos") == other.pop("infos")
        for name in one:
            assert_allclose(one[name], other[name], atol=1e-5, err_msg=name)


class GlobalDraws(Walk):
    def draw(self):
        return np.random.normal(0, 0.3) + random.random() - 0.5


class Rare(Walk):
    def visit(self):
        if self.steps % 23 == 7:
            self.place += zlib.crc32(bytes(self.age)) / 2**32


class RareWithGlobalDraws(Rare, GlobalDraws):
    pass


@pytest.mark.parametrize("engine", ["native", "torch"])
@pytest.mark.parametrize("env", [Walk, GlobalDraws, Rare, RareWithGlobalDraws])
def test_the_same_seed_gives_the_same_episodes(env, engine):
    played = []
    for how in (True, False):
        np.random.seed(0), random.seed(0)
        trainer = frozen(env, compile_env=how, engine=engine)
        played.append(records(trainer, 8))
        assert trainer._state.source.is_exact == (how and not issubclass(env, Rare))
        assert trainer.env_engine == ("compiled" if how else "python")
        played[-1][-1]["drawn next"] = np.random.random(), random.random()
    assert_alike(*played)


def test_the_share_of_steps_in_python_is_logged():
    trainer = frozen(Rare)
    assert [trainer.step()["python_steps"] for _ in range(4)] == [1 / 8, 0, 0, 1 / 8]
    assert "python_steps" not in frozen(Walk, compile_env=False).step()


class Seldom(Walk):
    def visit(self):
        if self.np_random.random() < 0.02:
            zlib.crc32(str(self.place).encode())


@pytest.mark.parametrize(("env", "notices"), [(Walk, 0), (Seldom, 1)])
def test_the_line_that_leaves_many_steps_to_python_is_named_once(env, notices, capsys):
    trainer = frozen(env, progress=True, rollout_steps=400)
    trainer.train(3600)
    told = [line for line in capsys.readouterr().err.splitlines() if "are played in Python" in line]
    assert trainer.env_engine == "compiled" and len(told) == notices
    assert all("test_training.py, line" in line for line in told)


@pytest.mark.parametrize("env", [Walk, Rare])
def test_threads_play_the_same_episodes(env):
    one, two = (frozen(env, threads=count, num_envs=1024, rollout_steps=2) for count in (1, 2))
    assert_alike(records(one), records(two))
    assert len(two._state.source._groups) == 2


class Fails(Walk):
    def visit(self):
        assert self.steps < 13, f"Too many: {self.steps}"  # here


def test_an_error_is_the_envs_own_with_its_line():
    trainer = frozen(Fails)
    with pytest.raises(AssertionError, match=r"(?s)Too many: 13.*in env 0 at step 13 .*given the action") as caught:
        records(trainer)
    assert str(caught.traceback[-1].statement).endswith("# here")


class Writes(Walk):
    def visit(self):
        DIARY.append(self.place)


class Counts(Walk):
    visits: ClassVar = {"all": 0}

    def visit(self):
        self.visits["all"] += 1


class Prints(Walk):
    def visit(self):
        if self.steps == 11:
            print("Eleven.")


def test_an_effect_outside_the_env_is_kept_and_happens_once(capsys):
    DIARY.clear()
    Counts.visits["all"] = 0
    for env in (Writes, Counts, Prints):
        records(frozen(env), 3)
    assert len(DIARY) == Counts.visits["all"] == 3 * 8 * 3
    assert capsys.readouterr().out == "Eleven.\n" * 3


@pytest.mark.parametrize("count", [1, 3])
def test_a_list_that_the_user_gave_is_filled(count):
    def run_with(how):
        log = []

        class Logs(Walk):
            def __init__(self):
                self.log = log

            def visit(self):
                if self.age == 2:
                    self.log.append(self.steps)

        records(frozen(Logs, num_envs=count, compile_env=how))
        return log

    assert run_with("auto") == run_with(False) != []


@pytest.mark.parametrize("hold", [lambda env: lambda: env, weakref.ref])
def test_changes_between_updates_are_seen_and_the_users_envs_show_their_state(hold, monkeypatch):
    def play(how):
        held, states = [], []

        def make():
            held.append(hold(env := Walk()))
            return env

        def between(update):
            states.append([(env().place, env().steps, env().np_random.random()) for env in held])
            monkeypatch.setitem(globals(), "BONUS", float(update))
            monkeypatch.setattr(Walk, "stride", 1 / (1 + update // 2))
            held[1]().place = 0.5 * update
            if update == 3:
                held[2]().stride = 2
                monkeypatch.setattr(Walk, "visit", lambda self: setattr(self, "place", self.place / 2))

        played = records(trainer := frozen(make, compile_env=how), 6, between)
        assert trainer.env_engine == ("compiled" if how else "python")
        monkeypatch.undo()
        return played, states

    (ours, our_states), (theirs, their_states) = play(True), play(False)
    assert_alike(ours, theirs)
    assert_allclose(our_states, their_states, atol=1e-9)


SEASON, PRICES = 0, np.zeros(1000)


class Seasons(Walk):
    def visit(self):
        global SEASON
        self.place += 0.1 * SEASON + PRICES[self.age]
        if self.np_random.random() < 0.04:
            SEASON += 1
            PRICES[:] -= 0.13


def test_what_one_env_changes_outside_itself_reaches_the_others_from_that_step_on(monkeypatch):
    played = []
    for how in (True, False):
        monkeypatch.setitem(globals(), "SEASON", 0)
        PRICES[:] = 0
        played.append(records(frozen(Seasons, compile_env=how, rollout_steps=32)))
    assert SEASON > 8
    assert_alike(*played)


def test_closing_finds_the_true_state():
    closed = []

    class Closes(Walk):
        def close(self):
            closed.append(self.steps)

    records(trainer := frozen(Closes), 3)
    trainer.close()
    assert closed == [24] * 3


def miscompiled(steps):
    return 0.0


class Miscompiled(Walk):
    def visit(self):
        self.place += miscompiled(self.steps)


@pytest.mark.parametrize("first_wrong", [0, 17])
def test_a_difference_from_python_is_caught_and_never_learnt_from(first_wrong, monkeypatch, capsys):
    monkeypatch.setitem(WRITTEN, miscompiled, lambda steps: 50.0 * (steps >= first_wrong))
    trainer = frozen(Miscompiled, progress=True)
    assert all(np.abs(each["obs"]).max() < 20 for each in records(trainer))
    assert trainer.env_engine == "python"
    assert "a difference between compiled code and Python" in capsys.readouterr().err


class Sleeps(Walk):
    def visit(self):
        open("/dev/null").close()  # noqa: PTH123


def test_the_notice_says_what_plays_the_env_and_why(capsys):
    frozen(Walk, progress=True).train(16)
    assert "Env: compiled" in capsys.readouterr().err
    frozen(Sleeps, progress=True).train(16)
    line = Sleeps.visit.__code__.co_firstlineno + 1
    assert f"open (test_training.py, line {line})" in " ".join(capsys.readouterr().err.split())
    with pytest.raises(up.UpswingError, match=f"cannot be compiled.*line {line}"):
        toys.trainer(Sleeps, compile_env=True)
    with pytest.raises(up.UpswingError, match="neither a vector env nor a pool"):
        toys.trainer(lambda: gymnasium.make_vec("CartPole-v1", 2, "sync"), compile_env=True)


def test_an_env_that_often_needs_python_is_left_to_it(monkeypatch):
    class Often(Walk):
        def visit(self):
            if self.age == 2:
                DIARY.append(0)

    monkeypatch.setattr(batch, "JUDGED_OVER", 40)
    trainer = frozen(Often)
    assert trainer.env_engine == "compiled"
    assert_alike(records(trainer), records(frozen(Often, compile_env=False)))
    assert trainer.env_engine == "python"


def test_numpy_that_is_told_to_raise_does():
    class Overflows(Walk):
        def visit(self):
            self.size = np.exp(100.0 * self.steps)

    trainer = frozen(Overflows, rollout_steps=7)
    trainer.step()
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        trainer.step()


class Board(gymnasium.Env):
    """An image, and a mask in the observation."""

    observation_space = Dict({"board": Box(0, 255, (5, 6, 1), np.uint8), "action_mask": Box(0, 1, (30,), np.int8)})
    action_space = Discrete(30)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.board, self.moves = np.zeros((5, 6, 1), np.uint8), []
        return self.show(), {}

    def step(self, action):
        assert action not in self.moves
        self.moves.append(action)
        self.board[divmod(action, 6)] = self.np_random.integers(1, 256)
        return self.show(), float(action), False, len(self.moves) == 11, {}

    def show(self):
        return {"board": self.board, "action_mask": (self.board.ravel() == 0).astype(np.int8)}


@pytest.mark.parametrize("env", [Walk, GlobalDraws, Board, "Blackjack-v1", "MinAtar/Breakout-v1"])
def test_a_run_resumes_bit_for_bit(env, tmp_path):
    whole = toys.trainer(env, up.PPO(anneal_steps=96), run_dir=tmp_path / "run", compile_env=True)
    whole.train(48)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    whole.train(96)
    again = up.Trainer.resume(tmp_path / "copy", env, progress=False)
    again.train(96)
    assert torch.equal(toys.weights(whole.policy), toys.weights(again.policy))


def test_images_and_masks_are_as_in_python():
    rollouts = [toys.collector(Board, 30, size=2, compile_env=how).collect() for how in (True, False)]
    assert rollouts[0].masked and not rollouts[0].legal.all()
    for name in ("pixels", "legal", "action"):
        assert_array_equal(*(getattr(rollout, name) for rollout in rollouts))


def test_a_long_evaluation_is_compiled_on_the_way_and_gives_the_same_returns(monkeypatch):
    agent, steps_in_python = toys.trainer(Walk).agent(), []
    monkeypatch.setattr("upswing.agents.evaluation.STEPS_BEFORE_COMPILING", 512)
    step = PlainEnvs.step
    theirs = up.evaluate(agent, Walk, episodes=600, compile_env=False)
    monkeypatch.setattr(PlainEnvs, "step", lambda *given: steps_in_python.append(1) or step(*given))
    assert_allclose(up.evaluate(agent, Walk, episodes=600).returns, theirs.returns, atol=1e-9)
    assert 32 <= len(steps_in_python) < sum(theirs.lengths) / 16 / 2


@pytest.mark.parametrize(("flags", "is_compiled"), [((), True), (("--compile-env", "False"), False)])
def test_the_command_compiles_by_default(flags, is_compiled, tmp_path, capsys):
    code, _, err = run(capsys, "train", "Pendulum-v1", "--steps", 64, "--run-dir", tmp_path / "run", *flags)
    assert (code, "Env: compiled" in err) == (0, is_compiled)
