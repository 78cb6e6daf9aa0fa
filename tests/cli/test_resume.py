import json
import sys
import types

import pytest

import upswing as up
from tests import toys
from upswing.cli import main
from upswing.runs.folder import RunFolder


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def last_json(capsys):
    return json.loads(capsys.readouterr().out.splitlines()[-1])


@pytest.mark.slow
def test_resume_goes_to_the_target_and_then_to_a_new_one(capsys, tmp_path):
    toys.trainer("upswing/CartPole-v1", run_dir="run").train(48, callback=lambda _: True)
    assert main(["resume", "run", "--json"]) == 0 and last_json(capsys)["steps"] == 48
    assert (tmp_path / "run" / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert main(["resume", "run"]) == 0 and "has reached its 48 steps" in capsys.readouterr().err
    assert main(["resume", "run", "--steps", "64", "--json"]) == 0 and last_json(capsys)["steps"] == 64
    assert main(["resume", "absent"]) == 2 and main(["resume", "."]) == 2


def test_init_from_brings_the_network_as_the_default():
    network = up.Network((5,), memory=up.GTrXL(window=3), memory_size=4, comm=up.CommNet(hops=1))
    first = toys.trainer("upswing/Levers-v0", None, network, run_dir="first")
    first.save()
    from upswing.cli.train import read

    assert read(["upswing/Levers-v0", "--init-from", "first"])[2] == first.policy.network.with_settings(
        initial_std=None
    )


@pytest.mark.parametrize("kind", ["text", "prompts"])
def test_other_kinds_go_to_their_own_command_with_their_flags(kind, monkeypatch):
    RunFolder.create("run", kind, {})
    given = []
    command = types.SimpleNamespace(resume=lambda arguments: given.append(list(arguments)) or 7)
    monkeypatch.setitem(sys.modules, f"upswing.cli.{kind}", command)
    assert main(["resume", "run", "--steps", "5"]) == 7 and given == [["run", "--steps", "5"]]
