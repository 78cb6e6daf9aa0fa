import json
import sys
import types

import pytest
import torch

import upswing as up
from tests import toys
from upswing.cli import main
from upswing.runs.folder import RunFolder

TRAIN = ["train", "upswing/CartPole-v1", "--num-envs", "2", "--rollout-steps", "16", "--hidden", "8", "--no-progress"]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def last_json(capsys):
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def test_resume_goes_to_the_target_and_then_to_a_new_one(capsys, tmp_path):
    toys.trainer("upswing/CartPole-v1", run_dir="run").train(48, callback=lambda _: True)
    assert main(["resume", "run", "--json"]) == 0 and last_json(capsys)["steps"] == 48
    assert (tmp_path / "run" / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert main(["resume", "run"]) == 0 and "has reached its 48 steps" in capsys.readouterr().err
    assert main(["resume", "run", "--steps", "64", "--json"]) == 0 and last_json(capsys)["steps"] == 64
    assert main(["resume", "absent"]) == 2 and main(["resume", "."]) == 2


def test_init_from_brings_the_network_as_the_default():
    network = up.Network((5,), memory=up.GTrXL(window=3), memory_size=4, comm=up.CommNet(hops=1))
    toys.trainer("upswing/Levers-v0", None, network, run_dir="first").save()
    from upswing.cli.train import read

    assert read(["upswing/Levers-v0", "--init-from", "first"])[2] == network


@pytest.mark.parametrize("kind", ["text", "prompts"])
def test_other_kinds_go_to_their_own_command(kind, monkeypatch, capsys):
    RunFolder.create("run", kind, {})
    monkeypatch.setitem(sys.modules, f"upswing.cli.{kind}", types.SimpleNamespace(resume=lambda run: len(run.kind)))
    assert main(["resume", "run"]) == len(kind)
    assert main(["resume", "run", "--steps", "5"]) == 2 and f"upswing {kind} resume" in capsys.readouterr().err


def test_seeds_are_ordinary_runs_with_a_summary(capsys, tmp_path):
    assert main([*TRAIN, "--steps", "128", "--seed", "4", "--seeds", "2", "--run-dir", "both", "--json"]) == 0
    summary = last_json(capsys)
    assert main([*TRAIN, "--steps", "128", "--seed", "5", "--run-dir", "alone", "--json"]) == 0
    returns = [run["return"] for run in summary["runs"]]
    assert [run["seed"] for run in summary["runs"]] == [4, 5] and returns[1] == last_json(capsys)["return"]
    assert summary["mean"] == pytest.approx(sum(returns) / 2) and (tmp_path / "both" / "curves.png").exists()
    fourth, fifth, alone = (toys.weights(up.load(run).policy) for run in ("both/seed-4", "both/seed-5", "alone"))
    assert torch.equal(fifth, alone) and not torch.equal(fourth, alone)
