"""A budget of time. The clock is the env's own, so no test depends on the machine's speed."""

import dataclasses
import json
import time

import pytest
import torch

import upswing as up
from tests import toys
from tests.training.test_autotune import Drift, trainer
from upswing.cli import main
from upswing.runs.folder import RunFolder
from upswing.training.bandits import SECONDS
from upswing.training.config_files import settings_of


class Clock:
    now = 0.0


class Costly(Drift):
    """A step takes `cost` seconds, and `later` times that once the clock has passed 20."""

    def __init__(self, cost=0.01, later=1):
        super().__init__()
        self.cost, self.later = cost, later

    def step(self, action):
        Clock.now += self.cost * (self.later if Clock.now > 20 else 1)
        return super().step(action)


@pytest.fixture
def clock(monkeypatch):
    def read():
        Clock.now += 1e-9
        return Clock.now

    monkeypatch.setattr(Clock, "now", 0.0)
    monkeypatch.setattr(time, "perf_counter", read)
    monkeypatch.setattr("upswing.training.bandits.SECONDS", SECONDS)  # As it was before `at_any_speed`.


@pytest.mark.parametrize("later", [1, 0.5, 2])
def test_it_ends_on_time_with_its_schedules_run_out_though_the_pace_changes(clock, later):
    made, rates = trainer(Costly, env_kwargs={"later": later}, rollout_steps=4), []
    made.train(seconds=60, callback=lambda metrics: rates.append(metrics["lr"]))
    assert Clock.now == pytest.approx(60, abs=1.3)
    assert rates == sorted(rates, reverse=True)
    assert rates[-1] < rates[0] / 15
    assert len(made.recipe.aims) < 20


def test_a_cheap_env_gets_wide_batches_and_few_epochs(clock):
    cheap, costly = (trainer(Costly, env_kwargs={"cost": cost}, num_envs=64) for cost in (1e-6, 1e-3))
    cheap.train(seconds=0.5, callback=lambda _: True), costly.train(seconds=0.5, callback=lambda _: True)
    assert cheap.objective.epochs < costly.objective.epochs
    assert cheap.recipe.rollout_steps >= costly.recipe.rollout_steps


def test_seconds_count_from_each_call(clock):
    made = trainer(Costly, rollout_steps=4)
    made.train(seconds=10), made.train(seconds=10)
    assert Clock.now == pytest.approx(20, abs=1)


def test_a_budget_shorter_than_an_update_takes_one(clock):
    assert trainer(Costly).train(seconds=0.01)["updates"] == 1


def test_a_very_slow_env_is_not_timed_or_played_far_past_the_budget(clock):
    trainer(Costly, env_kwargs={"cost": 0.2}).train(seconds=60)
    assert 50 < Clock.now < 60


def weights(run):
    return toys.weights(up.load(run).policy)


def test_its_config_repeats_a_run_exactly_and_another_budget_replaces_the_course(clock, tmp_path):
    env, first, again, other = f"{__name__}:Costly", *(str(tmp_path / name) for name in "abc")
    flags = [env, "--no-progress", "--compile-env=False"]
    assert main(["train", *flags, "--seconds=30", '--env-kwargs={"later": 2}', "--run-dir", first]) == 0
    config = RunFolder.open(first).config
    assert (config["target_seconds"], len(config["aims"]) > 1) == (30, True)
    assert main(["train", *flags, "--config", first, "--run-dir", again]) == 0
    assert torch.equal(weights(first), weights(again))
    assert main(["train", *flags, "--config", first, "--steps=256", "--run-dir", other]) == 0
    assert RunFolder.open(other).config["aims"] == []


def test_a_run_that_stopped_goes_on_as_its_config_would_have_it(tmp_path, monkeypatch):
    monkeypatch.setattr("upswing.training.budget.time", toys.clock(0.01))
    run, again = tmp_path / "run", tmp_path / "again"
    made = trainer("Pendulum-v1", run_dir=run, compile_env=True, rollout_steps=8)
    made.train(seconds=1000, callback=lambda metrics: metrics["updates"] == 4)
    config = json.loads((run / "config.json").read_text()) | {"target_steps": 1024}
    (run / "config.json").write_text(json.dumps(config))
    assert config["objective"]["noise_correlation"]
    assert main(["resume", str(run), "--no-progress"]) == 0
    assert main(["train", "--config", str(run), "--run-dir", str(again), "--no-progress"]) == 0
    assert torch.equal(weights(run), weights(again))


def test_a_game_takes_a_budget_of_time_too():
    made = toys.trainer("upswing/LeducPoker-v0", engine="torch")
    assert made.train(seconds=1e-6)["updates"] == 1


@pytest.mark.parametrize(
    ("budget", "message"),
    [
        ({"total_steps": 5, "seconds": 5}, "not both"),
        ({"seconds": 0}, "seconds"),
        ({"seconds": float("nan")}, "seconds"),
    ],
)
def test_a_bad_budget_is_refused(budget, message):
    with pytest.raises(up.UpswingError, match=message):
        trainer().train(**budget)


@pytest.mark.parametrize("line", ["seconds = 5\nsteps = 5", "aims = [[5, 0.5, 5]]", "aims = 3"])
def test_a_bad_budget_in_a_file_is_refused(line, tmp_path, capsys):
    (tmp_path / "bad.toml").write_text(line)
    assert main(["train", "--config", str(tmp_path / "bad.toml"), "--run-dir", str(tmp_path / "run")]) == 2
    assert line[:4] in capsys.readouterr().err


def test_the_config_of_a_timed_run_that_has_not_begun_keeps_its_seconds():
    recipe = toys.trainer("upswing/CartPole-v1", engine="torch", compile_env=False).recipe
    found = settings_of(dataclasses.replace(recipe, target_seconds=7.0))
    assert (found["seconds"], "steps" in found) == (7, False)
