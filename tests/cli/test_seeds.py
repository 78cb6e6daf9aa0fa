"""`--seeds`: each seed is the run that it would be alone."""

import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import upswing as up
from tests import toys
from upswing.cli import main
from upswing.runs.folder import RunFolder

pytestmark = pytest.mark.slow

TINY = ["--num-envs", "4", "--rollout-steps", "16", "--hidden", "8"]
GAME = ["upswing/LeducPoker-v0", "--policies", "separate", "--league", "--league-every", "2"]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def last_json(capsys):
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def weights(run):
    policies = up.Trainer.resume(run, progress=False).policies
    return torch.cat([toys.weights(policy) for policy in policies.values()])


@pytest.mark.parametrize(
    ("task", "scores"),
    [(["upswing/CartPole-v1"], ["return"]), (GAME, ["rating", "return", "player_0/return", "player_1/return"])],
    ids=["one agent", "a league of two policies"],
)
def test_seeds_are_ordinary_runs_with_a_summary(task, scores, capsys):
    train = ["train", *task, *TINY, "--steps", "256", "--json"]
    assert main([*train, "--seed", "4", "--seeds", "2", "--run-dir", "both"]) == 0
    printed, said = capsys.readouterr()
    assert "2 seeds 512/512 steps" in said and "starts again" not in said
    assert main([*train, "--seed", "5", "--run-dir", "alone"]) == 0
    summary, alone = json.loads(printed), last_json(capsys)

    assert [run["seed"] for run in summary["runs"]] == [4, 5] and list(summary["scores"]) == scores
    for name in scores:
        fourth, fifth = (run[name] for run in summary["runs"])
        assert fifth == alone[name] and summary["scores"][name]["mean"] == pytest.approx((fourth + fifth) / 2)
    assert summary["mean"] == summary["scores"]["return"]["mean"] and Path("both/curves.png").exists()
    assert torch.equal(weights("both/seed-5"), weights("alone"))
    assert not torch.equal(weights("both/seed-4"), weights("alone"))


def test_a_seed_that_fails_is_named_and_the_other_finishes(capsys):
    for seed in (0, 1):
        toys.trainer("upswing/CartPole-v1", seed=seed, run_dir=f"both/seed-{seed}").train(48)
    config = Path("both/seed-1/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_envs": -1}))
    assert main(["resume", "both", "--steps", "96"]) == 1
    said = capsys.readouterr().err
    assert "seed-1: error: " in said and "1 of 2 seeds stopped early" in said
    assert RunFolder.open("both/seed-0").metrics()[-1]["steps"] == 96


def test_seeds_save_and_stop_when_their_command_is_killed():
    train = ["train", "upswing/CartPole-v1", *TINY, "--steps", "1000000000", "--seed", "0", "--seeds", "2"]
    command = subprocess.Popen([sys.executable, "-m", "upswing", *train, "--save-every", "1e9", "--run-dir", "both"])
    while not Path("both/seed-0/metrics.jsonl").exists() and command.poll() is None:
        time.sleep(0.1)
    seeds = {seed.pid: seed for seed in psutil.Process(command.pid).children()}
    command.kill(), command.wait()
    alive = toys.outliving(seeds)
    for pid in alive:
        seeds[pid].kill()
    assert seeds and not alive
    assert up.Trainer.resume("both/seed-0").steps == RunFolder.open("both/seed-0").metrics()[-1]["steps"]
