import dataclasses
import json
import subprocess
import sys

import pytest
from PIL import Image

import upswing as up
from upswing.base.overrides import settings
from upswing.cli import main
from upswing.cli.train import read
from upswing.objectives import OBJECTIVES
from upswing.training.presets import DEFAULT_TASK, preset_for

SMALL = ["--steps", "32", "--num-envs", "2", "--rollout-steps", "8", "--seed", "0"]


def run(capsys, *arguments):
    try:
        code = main([str(argument) for argument in arguments])
    except SystemExit as exit:
        code = exit.code
    return code, *capsys.readouterr()


@pytest.mark.slow
def test_train_then_eval_with_the_runs_own_env_arguments(capsys, tmp_path):
    arguments = "upswing/RepeatAfterMe-v0", "--env-kwargs", '{"steps": 5}', *SMALL, "--run-dir", tmp_path, "--json"
    code, out, err = run(capsys, "train", *arguments)
    assert (code, json.loads(out)["episode_length"]) == (0, 5)
    assert "Engine: native" in err
    assert "32/32 steps | return" in err
    code, out, _ = run(capsys, "eval", tmp_path, "--episodes", 3, "--json")
    result = json.loads(out)
    assert (code, result["lengths"], result["greedy"]) == (0, [5] * 3, True)
    assert result["mean"] == pytest.approx(sum(result["returns"]) / 3)
    assert "(100 episodes, sampled)" in run(capsys, "eval", tmp_path, "--no-greedy")[1]
    assert {path.suffix for path in tmp_path.rglob("*.*")} <= {".json", ".jsonl", ".safetensors", ".png", ".lock", ""}


@pytest.mark.slow
def test_a_team_reports_its_failure_rate_and_can_be_muted_and_filmed(capsys, tmp_path):
    folder, gif = tmp_path / "run", tmp_path / "junction.gif"
    assert run(capsys, "train", "upswing/TrafficJunctionEasy-v0", "--comm", *SMALL, "--run-dir", folder)[0] == 0
    code, out, _ = run(capsys, "eval", folder, "--mute", "--gif", gif, "--no-greedy")
    assert code == 0
    assert "muted" in out
    assert "failure rate" in out
    with Image.open(gif) as film:
        assert film.n_frames > 5


@pytest.mark.slow
def test_a_module_that_a_run_names_is_imported_only_when_given_again(capsys, tmp_path):
    assert run(capsys, "train", "tests.toys:Counter", *SMALL, "--run-dir", tmp_path)[0] == 0
    code, _, err = run(capsys, "eval", tmp_path)
    assert code == 2
    assert "--env tests.toys:Counter" in err
    assert "mean return 2," in run(capsys, "eval", tmp_path, "--env", "tests.toys:Counter")[1]
    assert "render_mode" in run(capsys, "eval", tmp_path, "--env", "tests.toys:Counter", "--gif", tmp_path / "a.gif")[2]


def test_a_flag_changes_one_field_of_the_preset():
    preset = preset_for(DEFAULT_TASK)
    assert read([])[1:3] == (preset.objective, preset.network)
    _, objective, network, _ = read(["--lr", "0.5", "--memory", "none", "--hidden"])
    assert objective == dataclasses.replace(preset.objective, lr=0.5)
    assert network == dataclasses.replace(preset.network, memory=None, hidden=())
    _, objective, network, _ = read(
        ["CartPole-v1", "--algo=impala", "--upgo-weight", "2", "--memory", "gtrxl", "--gtrxl-window", "7"]
    )
    assert (objective, network) == (up.IMPALA(upgo_weight=2), up.Network(memory=up.GTrXL(window=7)))


@pytest.mark.parametrize("algo", OBJECTIVES)
def test_every_field_is_a_flag(capsys, algo):
    code, out, _ = run(capsys, "train", "--algo", algo, "--help")
    configs = {"": OBJECTIVES[algo], "gtrxl-": up.GTrXL, "comm-": up.CommNet, "entities-": up.Entities}
    flags = [prefix + name for prefix, kind in (*configs.items(), ("", up.Network)) for name in settings(kind())]
    flags = sorted(
        {*flags} - {"encoder", "head", "normalize_encoder", "image_form", "reward_transforms"}
    )  # For code alone.
    assert code == 0
    assert [flag for flag in flags if f"--{flag.replace('_', '-')}" not in out] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "not a command"),
        (["train", "CartPole-v9"], "Did you mean CartPole-v1"),
        (["train", "--gamma", "2"], "--gamma must be at least 0 and at most 1, not 2.0"),
        (["train", "--lr", "nan"], "must be finite"),
        (["train", "--memory", "lstn"], "lstn"),
        (["train", "--nonsense"], "--nonsense"),
        (["train", "--beta", "1"], "needs --algo awr"),
        (["train", "--comm-hops", "3"], "need --comm"),
        (["train", "--comm"], "needs a team"),
        (["train", "--env-kwargs", "delay=3"], "JSON object"),
        (["train", "upswing/RepeatAfterMe-v0", "--env-kwargs", '{"delay": -1}'], "delay must be at least 0"),
        (["eval", "nowhere"], "nowhere is not a run folder"),
    ],
)
def test_bad_input_exits_2_with_its_cause_and_leaves_nothing(capsys, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    code, out, err = run(capsys, *arguments)
    assert (code, out) == (2, "")
    assert message in err
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "upswing", "train", "--help"]
    imported = {
        line.rpartition("|")[2].strip()
        for line in subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    }
    assert "tyro" in imported
    assert not imported & {"torch", "numba"}
