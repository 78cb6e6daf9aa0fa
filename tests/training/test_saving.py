import errno
import os
import signal
import threading
import time

import pytest
import torch

import upswing as up
from tests import toys
from tests.training.test_resume import no_pictures  # noqa: F401
from upswing.base.errors import ConfigError, RunError
from upswing.runs import loop
from upswing.runs.folder import RunFolder
from upswing.runs.loop import SAVE_PERIOD
from upswing.training import periodic_evaluation

POLE, QUICK = "upswing/CartPole-v1", up.PPO(epochs=1, minibatches=1)


def saved_steps(run):
    return RunFolder.open(run).load()["tally"]["steps"]


class Signalling(toys.Counter):
    """Does `action` in its 20th step, which is in the middle of the third rollout."""

    def __init__(self, action):
        super().__init__()
        self.action, self.calls = action, 0

    def step(self, action):
        self.calls += 1
        if self.calls == 20:
            self.action()
        return super().step(action)


@pytest.mark.parametrize(("cost", "saves_at"), [(0.1, [1, 17, 33]), (0.5, [1, 26])])
def test_saves_come_after_the_first_update_then_every_15_seconds_or_at_2_percent(cost, saves_at, tmp_path, monkeypatch):
    class Clock:
        now = 0.0

        perf_counter = time.perf_counter

        def monotonic():
            return Clock.now

    def save(*_, keep):
        saves.append(training.metrics["updates"])
        Clock.now += cost

    monkeypatch.setattr(loop, "time", Clock)
    monkeypatch.setattr(loop, "SAVE_PERIOD", SAVE_PERIOD)  # As it was before `at_any_speed`.
    monkeypatch.setattr(RunFolder, "save", save)
    training, saves = toys.trainer(POLE, QUICK, run_dir=tmp_path), []
    for _ in range(40):
        training.step()
        Clock.now += 0.99 if cost < 0.3 else 1.001
    assert saves == saves_at


@pytest.mark.parametrize(("number", "outcome"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_waits_for_the_update_and_saves_it(number, outcome, tmp_path, capsys):
    before = signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    try:
        handler = signal.getsignal(number)
        training = toys.trainer(Signalling(lambda: signal.raise_signal(number)), QUICK, num_envs=1, run_dir=tmp_path)
        with pytest.raises(outcome):
            training.train(1000)
        assert signal.getsignal(number) == handler
    finally:
        signal.signal(number, before)
    assert saved_steps(tmp_path) == 24 and "Saved at step 24" in capsys.readouterr().err
    assert torch.equal(toys.weights(up.load(tmp_path).policy), toys.weights(training.policy))


def test_an_envs_crash_keeps_the_updates_before_it(tmp_path):
    training = toys.trainer(Signalling(lambda: 1 / 0), QUICK, num_envs=1, run_dir=tmp_path)
    with pytest.raises(ZeroDivisionError):
        training.train(1000)
    assert saved_steps(tmp_path) == 16
    assert up.Trainer.resume(tmp_path, toys.Counter).step()["steps"] == 24


def test_a_half_done_update_of_a_built_in_task_is_not_saved(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    def arm(metrics):
        if metrics["updates"] == 2:
            monkeypatch.setattr(up.PPO, "targets", interrupt)

    with pytest.raises(KeyboardInterrupt):
        toys.trainer(POLE, QUICK, run_dir=tmp_path).train(1000, callback=arm)
    assert saved_steps(tmp_path) == 16


def test_training_works_off_the_main_thread(tmp_path):
    thread = threading.Thread(target=toys.trainer(POLE, QUICK, run_dir=tmp_path).train, args=(32,))
    thread.start()
    thread.join()
    assert saved_steps(tmp_path) == 32


def test_a_full_disk_leaves_a_run_that_resumes(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill(metrics):
        if metrics["updates"] == 2:
            disk.setattr(os, "fsync", full)

    with monkeypatch.context() as disk, pytest.raises(RunError, match="No space left"):
        toys.trainer(POLE, QUICK, run_dir=tmp_path, save_every=0).train(80, callback=fill)
    assert saved_steps(tmp_path) == 32 and not list(tmp_path.rglob("*.partial"))
    up.Trainer.resume(tmp_path).train()
    assert [line["updates"] for line in RunFolder.open(tmp_path).metrics()] == [1, 2, 3, 4, 5]


def test_the_best_checkpoint_is_the_best_evaluated_even_across_a_resume(tmp_path, monkeypatch):
    scores, weights = iter([1.0, 5.0, 3.0, 4.0]), []

    def evaluate(agent, *_, **__):
        weights.append(toys.weights(agent.policy))
        return up.Evaluation(next(scores), 0.0, True, {}, [], [])

    monkeypatch.setattr(periodic_evaluation, "evaluate", evaluate)
    toys.trainer(POLE, QUICK, run_dir=tmp_path, eval_every=30).train(96)
    up.Trainer.resume(tmp_path).train(128)
    lines = RunFolder.open(tmp_path).metrics()
    assert {line["steps"]: line["eval_return"] for line in lines if "eval_return" in line} == {
        32: 1,
        64: 5,
        96: 3,
        128: 4,
    }
    assert torch.equal(toys.weights(up.load(tmp_path, checkpoint="best").policy), weights[1])
    with pytest.raises(ConfigError, match="not a ready env"):
        toys.trainer(toys.Counter(), num_envs=1, eval_every=10)


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    killed = toys.trainer(POLE, QUICK, run_dir=tmp_path, tensorboard=True)
    for _ in range(3):
        killed.step()
    killed.close()
    resumed = up.Trainer.resume(tmp_path)
    assert resumed.steps == 16
    resumed.train(64)
    resumed.close()
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("entropy")
    assert [event.step for event in events] == [16, 32, 48, 64]
    assert events[-1].value == pytest.approx(resumed.metrics["entropy"])
