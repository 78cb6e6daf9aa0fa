import json
import sys
from pathlib import Path

import pytest
import torch

import upswing as up
from tests import toys
from tests.cli.test_train_and_eval import SMALL, run
from upswing.cli.train import read
from upswing.training.config_files import as_toml, settings_of
from upswing.training.presets import preset_for

RELEASED = Path(__file__).parents[1] / "runs" / "format-1"


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "a.toml").write_text(text, encoding)
        return ["--config", str(tmp_path / "a.toml")]

    return write


def test_flags_override_the_file_which_overrides_the_preset(config):
    file = config('env = "upswing/ConnectFour-v0"\nlr = 0.5\nepochs = 7\nprepare = true\nclip = 0.3')
    command, objective, network, options = read([*file, "--epochs", "10", "--no-prepare", "--clip=0.2"])
    assert (command.env, objective.lr, objective.gamma, network.shared) == ("upswing/ConnectFour-v0", 0.5, 0.92, True)
    assert (objective.epochs, objective.clip, options.prepare) == (10, 0.2, False)  # Though these are the defaults.
    assert (
        read(["upswing/Levers-v0", *file]).objective.value_weight
        == preset_for("upswing/Levers-v0").objective.value_weight
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("num-envs = 4\nsteps = 1e6\nhidden = [8, 9]\nlr = 1", "--num-envs 4 --steps 1000000 --hidden 8 9 --lr 1"),
        ('[objective]\nname = "awr"\nbeta = 2\n[network]\nmemory = "none"', "--algo awr --beta 2 --memory none"),
        ("[gtrxl]\nwindow = 9", "--memory gtrxl --gtrxl-window 9"),
        ('policies = {red = ["a"]}\n[league]\nsize = 4', '--policies {"red":["a"]} --league --league-size 4'),
        ('keep_keys = "arm"\n[env_kwargs]\ndelay = 3', '--keep-keys arm --env-kwargs {"delay":3}'),
        ('target_kl = "none"\nwrappers = ["TimeLimit(4)"]', "--wrappers TimeLimit(4)"),
    ],
)
def test_a_file_means_what_the_flags_do(config, text, flags):
    filed, flagged = read(config(text)), read(flags.split())
    assert (filed[1:], filed.command.steps) == (flagged[1:], flagged.command.steps)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_alike(config, encoding):
    assert read(config("# Größe\r\nlr = 0.5\r\n", encoding)).objective.lr == 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gama = 0.9", "unknown key 'gama'. Did you mean 'gamma'?"),
        ("learning_rate = 0.1", "Did you mean 'lr'?"),
        ("[network]\nhiden = [3]", "Did you mean 'hidden'?"),
        ("[netwrok]\nhidden = [3]", "Did you mean 'network'?"),
        ("beta = 1.0", "needs --algo awr"),
        ("gamma = 2", "gamma in .*a.toml"),
        ('lr = "fast"', "lr in .*a.toml"),
        ("memory = lstm", "not valid TOML.*line 1"),
        ("lr = 1\n[objective]\nlr = 2", "sets lr twice"),
        ("env = 3", "env in .*a.toml"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(config, text, message):
    with pytest.raises(up.UpswingError, match=message):
        read(config(text))


@pytest.mark.parametrize("line", ['env = "own_code:make"', 'algo = "own_code:Loss"', 'wrappers = ["own_code:Wrap()"]'])
def test_a_file_alone_imports_no_module(config, capsys, tmp_path, monkeypatch, line):
    (tmp_path / "own_code.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    code, _, err = run(capsys, "train", *config(line), *SMALL, "--run-dir", tmp_path / "run")
    assert (code, "own_code" in sys.modules, (tmp_path / "run").exists()) == (2, False, False)
    assert "give it again on the command line" in err


def test_code_that_is_given_again_keeps_the_files_other_settings(config):
    file = config('env = "tests.toys:Counter"\nalgo = "upswing:AWR"\nbeta = 3\nenv_kwargs = {length = 4}')
    _, objective, _, options = read([*file, "tests.toys:Counter", "--algo", "upswing:AWR"])
    assert (objective.beta, options.env_kwargs) == (3, {"length": 4})


@pytest.mark.parametrize(
    "flags",
    [
        "upswing/RepeatAfterMe-v0 --algo awr --batches 2 --memory gtrxl --gtrxl-window 4",
        "upswing/Levers-v0 --comm --lr 0.01",
        pytest.param("upswing/ConnectFour-v0 --league --league-size 3 --policies separate", marks=pytest.mark.slow),
    ],
)
def test_a_runs_config_trains_the_same_run_again(capsys, tmp_path, flags):
    first, second = tmp_path / "first", tmp_path / "second"
    assert run(capsys, "train", *flags.split(), *SMALL, "--run-dir", first)[0] == 0
    assert run(capsys, "train", "--config", first / "config.json", "--run-dir", second)[0] == 0
    configs = [json.loads((folder / "config.json").read_text()) for folder in (first, second)]
    assert configs[0] == configs[1]
    if "--league" not in flags:
        assert torch.equal(toys.weights(up.load(first).policy), toys.weights(up.load(second).policy))


def test_a_released_runs_config_takes_another_target_objective_and_memory(capsys):
    assert read(["--config", str(RELEASED)]).objective.beta == 0.5
    command, objective, network, _ = read(["--config", str(RELEASED), "--steps=99", "--algo=ppo", "--memory=gru"])
    assert (command.steps, type(objective), objective.anneal_steps, network.memory) == (99, up.PPO, None, "gru")
    assert "ppo has no such settings: beta" in capsys.readouterr().err


def test_what_was_code_in_a_run_must_be_given_again(tmp_path):
    toys.trainer(toys.Counter, up.PPO(lr_schedule=lambda done: 1), run_dir=tmp_path).save()
    with pytest.raises(up.UpswingError, match=r"was code.*--lr-schedule"):
        read(["--config", str(tmp_path), "CartPole-v1"])
    assert read(["--config", str(tmp_path), "CartPole-v1", "--lr-schedule", "cosine"]).options.num_envs == 2


def test_a_run_with_its_own_encoder_is_not_trained_again_without_it(tmp_path):
    network = up.Network(encoder=lambda space: torch.nn.Linear(1, 4))
    toys.trainer("tests.toys:Counter", network=network, run_dir=tmp_path).save()
    with pytest.raises(up.UpswingError, match="your own encoder"):
        read(["--config", str(tmp_path), "tests.toys:Counter"])


def test_written_settings_read_back(config):
    arguments = {"name": 'a "b"\n', "size": (2, 3), "limit": None}
    _, objective, network, options = read(
        config(as_toml({"target_kl": None, "hidden": (3,), "env_kwargs": arguments}, "A\nB"))
    )
    assert (objective.target_kl, network.hidden, options.env_kwargs) == (None, (3,), arguments)


def test_a_runs_settings_are_the_same_after_a_trip_through_toml(tmp_path):
    recipe = toys.trainer("CartPole-v1", limits={"cost": 2}, engine="torch", compile_env=False).recipe
    (tmp_path / "run.toml").write_text(as_toml(settings_of(recipe), ""))
    options = read(["--config", str(tmp_path / "run.toml")]).options
    assert (options.data, options.eval_env, options.limits) == (None, None, {"cost": 2})
