import json
import shutil
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import gymnasium
import psutil
import pytest
from PIL import Image

import upswing as up
from tests import toys
from tests.cli.test_train_and_eval import SMALL, run
from upswing.cli.train import read
from upswing.runs.folder import RunFolder
from upswing.training.presets import SMALL_LSTM
from upswing.training.settings import resolve
from upswing.training.sweeps.earlier import starting_settings
from upswing.training.sweeps.sweep import SweepSettings

PAYS = "tests.training.sweeps.envs:Pays"
QUICK = *SMALL, "--epochs", 1, "--finalists", 1, "--seeds", 1, "--jobs", 1, "--eval-episodes", 2
FIXTURE = Path(__file__).parent / "format-1"


def trials(folder):
    return [line for line in RunFolder.open(folder).metrics() if "trial" in line]


@pytest.mark.slow
def test_a_sweep_outlives_a_diverged_trial_and_a_dead_process_and_its_best_trains(capsys, tmp_path):
    (tmp_path / "space.toml").write_text("env_kwargs = [{reward = 1}, {reward = 5}, {reward = nan}, {dies = true}]")
    folder, own = tmp_path / "sweep", ("--space", tmp_path / "space.toml", "--trials", 4)
    code, out, err = run(capsys, "sweep", PAYS, *QUICK, *own, "--run-dir", folder, "--json")
    assert code == 0, err
    assert (json.loads(out)["mean"], json.loads(out)["settings"]) == (5, {"env_kwargs": {"reward": 5}})
    errors = " ".join(line.get("error", "") for line in trials(folder))
    assert "nan" in errors and "Its process" in errors
    with Image.open(folder / "sweep.png") as picture:
        assert len(picture.getcolors(2**24)) > 20
    _, out, _ = run(capsys, "train", PAYS, "--config", folder / "best.toml", "--run-dir", tmp_path / "best", "--json")
    assert (json.loads(out)["return"], json.loads(out)["steps"]) == (5, 32)
    assert "a file alone never" in run(capsys, "resume", folder)[2]
    assert "trials must compare" in run(capsys, "sweep", PAYS, *QUICK, *own, "--lr", 1, "--run-dir", folder)[2]


@pytest.mark.slow
def test_a_killed_sweep_leaves_no_process_and_goes_on(capsys, tmp_path):
    arguments = [*map(str, ("sweep", "upswing/CartPole-v1", *QUICK, "--run-dir", tmp_path))]
    with subprocess.Popen([sys.executable, "-m", "upswing", *arguments, "--trials=9999", "--no-progress"]) as process:
        while not (tmp_path / "metrics.jsonl").exists() or len(trials(tmp_path)) < 3:
            assert process.poll() is None
            time.sleep(0.05)
        children = psutil.Process(process.pid).children()
        process.kill()
    assert children and not toys.outliving([child.pid for child in children])

    before = trials(tmp_path)
    assert run(capsys, *arguments, "--trials", len(before) + 2)[0] == 0
    assert trials(tmp_path)[:-2] == before
    assert all(not {"epochs", "rollout_steps"} & line["settings"].keys() for line in before)  # They were given.
    assert read(["--config", str(tmp_path / "best.toml")]).objective.epochs == 1


@pytest.mark.slow
def test_a_runs_config_is_where_the_search_starts(capsys, tmp_path):
    toys.trainer("upswing/CartPole-v1", num_envs=3, run_dir=tmp_path / "run").train(1)
    flags = "--config", tmp_path / "run", "--steps=32", "--gamma=0.7", "--trials=1", "--seeds=1", "--jobs=1"
    assert run(capsys, "sweep", *flags, "--run-dir", tmp_path / "sweep")[0] == 0
    assert {"lr", "gamma"} & trials(tmp_path / "sweep")[0]["settings"].keys() == {"lr"}
    _, objective, _, options = read(["--config", str(tmp_path / "sweep" / "best.toml")])
    assert (objective.gamma, options.num_envs) == (0.7, 3)


@pytest.mark.slow
def test_a_saved_sweep_goes_on(capsys, tmp_path):
    """`format-1` is the first sweep, stopped after two of three trials. Never write it again."""
    folder = shutil.copytree(FIXTURE, tmp_path / "sweep")
    code, out, _ = run(capsys, "resume", folder)
    assert (code, out[:9], trials(folder)[:2]) == (0, "3 trials:", trials(FIXTURE))
    assert tomllib.loads((folder / "best.toml").read_text())["steps"] == 32


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("gama = [0.9]", "Did you mean 'gamma'?"),
        ("gamma = [0.9, 2]", "gamma in the space"),
        ("lr = 0.1", "Give a list of choices"),
        ("lr = {low = 0, high = 1, log = true}", "low of lr"),
        ("epochs = {low = 4, high = 2}", "high of epochs"),
        ("steps = [1, 2]", "cannot be searched"),
        ('wrappers = [["own_code:Wrap()"]]', "a file alone never"),
    ],
)
def test_a_bad_space_is_refused_before_anything_is_written(capsys, tmp_path, space, message):
    (tmp_path / "space.toml").write_text(space)
    code, _, err = run(capsys, "sweep", PAYS, "--space", tmp_path / "space.toml", "--run-dir", tmp_path / "sweep")
    assert (code, (tmp_path / "sweep").exists()) == (2, False)
    assert message in err


def test_without_optuna_the_extra_is_named(capsys, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert "upswing[sweep]" in run(capsys, "sweep", PAYS, "--run-dir", tmp_path)[2]


@pytest.mark.slow
def test_the_start_wins_if_nothing_in_the_users_space_is_as_good(capsys, tmp_path):
    (tmp_path / "space.toml").write_text("env_kwargs = [{reward = 2}]")
    own = "--env-kwargs", '{"reward": 3}', "--space", tmp_path / "space.toml", "--trials", 1
    code, out, err = run(capsys, "sweep", PAYS, *QUICK, *own, "--run-dir", tmp_path / "sweep", "--json")
    assert code == 0, err
    assert (json.loads(out)["trial"], json.loads(out)["mean"]) == (None, 3)
    assert read([PAYS, "--config", str(tmp_path / "sweep" / "best.toml")]).options.env_kwargs == {"reward": 3}


def make_blind():
    return gymnasium.make("upswing/StatelessCartPole-v0")


@pytest.mark.parametrize(
    ("env", "settings", "network", "length"),
    [
        (
            "Hopper-v5",
            {"minibatches": 4, "horizon_growth": 4, "target_kl": 0.05},
            up.Network((128, 128), "tanh", initial_std=0.5),
            64,
        ),
        ("LunarLander-v3", {"gamma": 0.995}, up.Network((128, 128), "relu", initial_std=0.5), 128),
        ("upswing/StatelessCartPole-v0", {"lr": 2e-3, "gamma": 0.995, "epochs": 6}, SMALL_LSTM, 64),
    ],
)
def test_a_sweep_that_began_with_a_former_preset_goes_on_with_it(env, settings, network, length):
    _, objective, found, options = resolve(starting_settings({"settings": {"env": env, "algo": "ppo"}}), SweepSettings)
    trainer = up.Trainer(env, objective, found, **vars(options) | {"num_envs": 1, "engine": "torch"}, progress=False)
    assert trainer.objective == up.PPO(**{"lr": 5e-4, "anneal_to": 0} | settings)
    assert trainer.policy.network == network.with_settings(world_gain=1.0)
    assert (trainer.recipe.rollout_steps, trainer.recipe.open) == (length, ())


def test_a_sweep_that_began_with_the_papers_messages_or_with_gtrxl_goes_on_with_them():
    talking, remembering = (
        resolve(starting_settings({"settings": {"algo": "ppo", **given}}), SweepSettings)
        for given in ({"env": "upswing/TrafficJunctionHard-v0", "comm": True}, {"env": "popgym-AutoencodeEasy-v0"})
    )
    assert talking.network.comm == up.CommNet(nonlinearity="relu", attention=False, bypass=False)
    assert (talking.objective.gamma, talking.objective.minibatches, talking.network.world_gain) == (0.98, 8, 1)
    assert (remembering.objective.lam, remembering.network.memory) == (0.5, up.GTrXL(1, 4, 104, qk_norm=True))


def test_a_sweep_saved_without_the_preset_of_what_its_callable_makes_goes_on_without_it():
    settings = {"env": f"{__name__}:make_blind", "algo": "ppo", "lr": 0.5}
    _, objective, network, options = resolve(starting_settings({"settings": settings}), SweepSettings)
    assert (objective, network) == (up.PPO(lr=0.5), up.Network(world_gain=1.0))
    assert (options.num_envs, options.rollout_steps) == (16, 128)
    assert resolve(settings, SweepSettings).network.memory == "lstm"
