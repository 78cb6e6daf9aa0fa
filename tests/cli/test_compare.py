import json

import numpy as np
import pytest

import upswing as up
from tests import toys
from tests.cli.test_train_and_eval import run
from upswing.runs.comparison import estimate, iqm
from upswing.runs.folder import RunFolder


@pytest.fixture(scope="module")
def group():
    config = toys.trainer("upswing/CartPole-v1").recipe.to_json()

    def make(folder, scores, steps=100, **changes):
        for seed, score in enumerate(scores):
            made = RunFolder.create(folder / f"seed-{seed}", "agent", config | changes | {"seed": seed})
            made.log({"steps": steps // 2, "return": -99, "entropy": 1})
            made.log({"steps": steps, "return": score, "entropy": 0.5})
            made.release()
        return folder

    return make


def compared(capsys, *arguments):
    code, out, err = run(capsys, "compare", *arguments, "--json")
    assert code == 0, err
    return json.loads(out)["groups"]


def test_the_interquartile_mean_leaves_out_a_quarter_at_each_end():
    assert iqm(np.array([[1000, 3, 4, -50, 5, 8, 0, 9], [1] * 8])).tolist() == [5, 1]
    assert iqm(np.array([1, 2, 6])) == 3


@pytest.mark.slow
def test_intervals_cover_the_truth_about_as_often_as_they_say():
    rng = np.random.default_rng(0)
    intervals = [estimate([rng.normal(3, 1, 16)], 0.8) for _ in range(150)]
    assert np.mean([low < 3 < high for _, low, high in intervals]) == pytest.approx(0.8, abs=0.08)


def test_runs_are_drawn_within_their_own_task():
    assert estimate([np.zeros(4), np.ones(4)], 0.95) == (0.5, 0.5, 0.5)


@pytest.mark.slow
def test_groups_are_set_against_the_first(capsys, tmp_path, group):
    folders = group(tmp_path / "a", [1, 2, 3, 4, 900]), group(tmp_path / "b", [-900, 12, 13, 14, 15])
    first, second = compared(capsys, *folders)
    assert (first["iqm"], second["iqm"], second["difference"]["iqm"]) == (3, 13, 10)
    assert first["low"] < 3 < first["high"]
    assert compared(capsys, *folders, "--metric", "entropy")[1]["iqm"] == 0.5
    _, out, err = run(capsys, "compare", *folders)
    assert "+10" in out and "95% interval" in out and not err


def test_tasks_are_scaled_before_they_are_pooled(capsys, tmp_path, group):
    for name, score in (("a", 1), ("b", 2)):
        group(tmp_path / name / "small", [score] * 2)
        group(tmp_path / name / "large", [1000 * score] * 2, env="Other-v0")
    assert [row["iqm"] for row in compared(capsys, tmp_path / "a", tmp_path / "b") if row["task"] == "all"] == [0, 1]


def test_one_folder_is_split_by_settings(capsys, tmp_path, group):
    group(tmp_path / "a", [1, 1]), group(tmp_path / "b", [2, 2], num_envs=4)
    assert [(row["iqm"], row["runs"]) for row in compared(capsys, tmp_path)] == [(1, 2), (2, 2)]


def test_what_does_not_compare_is_said(capsys, tmp_path, group):
    folders = group(tmp_path / "a", [1]), group(tmp_path / "b", [2, 3], steps=500)
    _, out, err = run(capsys, "compare", *folders)
    assert "none" in out and "compare fairly" in err and "fewer than 5 runs" in err
    assert "has logged no 'retrun'" in run(capsys, "compare", *folders, "--metric", "retrun")[2]
    assert "does not exist" in run(capsys, "compare", tmp_path / "c")[2]


@pytest.mark.slow
def test_runs_can_be_scored_by_playing(capsys, tmp_path):
    toys.trainer("tests.toys:Counter", env_kwargs={"length": 7}, run_dir=tmp_path).save()
    assert compared(capsys, tmp_path, "--episodes", 2, "--env", "tests.toys:Counter")[0]["iqm"] == 7


@pytest.mark.slow
def test_a_game_is_scored_against_a_random_opponent(capsys, tmp_path):
    trainer = toys.trainer("upswing/ConnectFour-v0", run_dir=tmp_path)
    trainer.save()
    assert "plays against itself" in run(capsys, "compare", tmp_path)[2]
    score = up.evaluate(trainer.agent(), "upswing/ConnectFour-v0", episodes=10, opponent="random").mean
    assert compared(capsys, tmp_path, "--episodes", 10)[0]["iqm"] == score
