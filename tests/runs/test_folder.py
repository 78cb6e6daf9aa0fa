import json
import math
import multiprocessing
import os
import signal
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import upswing as up
from tests import toys
from upswing.base.errors import RunError
from upswing.runs.folder import RunFolder


def in_another_process(job):
    """The message of the `RunError` that `job` raises there, or None."""

    def report():
        try:
            job()
            theirs.send(None)
        except RunError as error:
            theirs.send(str(error))

    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=report)
    process.start()
    process.join()
    return ours.recv() if ours.poll() else process.exitcode


def test_a_checkpoint_comes_back_as_it_was_and_is_strict_json(tmp_path):
    run = RunFolder.create(tmp_path, "text", {})
    folder = run.save({"a/b": torch.arange(3), "a": {"b": np.eye(2).T}, "$tensor": "x", "n": [2**100, -math.inf, None]})
    tree = run.load()
    assert tree.pop("a/b").tolist() == [0, 1, 2] and tree.pop("a")["b"].tolist() == [[1, 0], [0, 1]]
    assert tree == {"$tensor": "x", "n": [2**100, -math.inf, None]}
    json.loads((folder / "state.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize("name", ["state.json", "tensors.safetensors"])
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data.replace(b"7", b"8"), lambda _: b""])
def test_a_damaged_checkpoint_falls_back_or_is_refused_by_name(name, damage, tmp_path):
    run = RunFolder.create(tmp_path, "agent", {})
    folders = [run.save({"number": number, "x": torch.zeros(7)}, keep=2) for number in (5, 6, 7)]
    assert run.checkpoints() == folders[:0:-1]
    (folders[2] / name).write_bytes(damage((folders[2] / name).read_bytes()))
    with pytest.warns(up.UpswingWarning, match="last-000003.* Using last-000002"):
        assert run.load()["number"] == 6
    (folders[1] / name).unlink()
    with pytest.raises(RunError, match=r"last-000003.*No earlier checkpoint is whole"):
        run.load()


@pytest.mark.parametrize("name", ["config.json", "checkpoints/last-000001/state.json"])
def test_a_newer_format_is_refused(name, tmp_path):
    RunFolder.create(tmp_path, "agent", {}).save({})
    (tmp_path / name).write_text((tmp_path / name).read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(RunError, match=r"has format 2.*Upgrade Upswing"):
        RunFolder.open(tmp_path).load()


def test_a_line_cut_short_is_ignored_and_then_replaced(tmp_path):
    RunFolder.create(tmp_path, "prompts", {}).log({"round": 1, "reward": math.nan})
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"round": 2, "rew')
    run = RunFolder.open(tmp_path)
    assert run.metrics() == [{"round": 1, "reward": None}]
    run.log({"round": 2})
    assert [line["round"] for line in run.metrics()] == [1, 2]
    (tmp_path / "metrics.jsonl").write_text('{"round": 1}\noops\n{"round": 3}\n')
    with pytest.raises(RunError, match="line 2"):
        run.metrics()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["agent", "text", "prompts"])
def test_one_process_writes_and_any_may_read(kind, tmp_path):
    run = RunFolder.create(tmp_path, kind, {})
    run.save({"by": "first"})
    for write in (lambda other: other.log({}), lambda other: other.save({}), lambda other: other.update_config({})):
        assert "Another process is writing" in in_another_process(lambda write=write: write(RunFolder.open(tmp_path)))
    assert in_another_process(lambda: RunFolder.open(tmp_path).load()) is None

    run.release()
    assert in_another_process(lambda: RunFolder.open(tmp_path).claim()) is None
    run.log({})
    run.release()
    assert in_another_process(lambda: RunFolder.open(tmp_path).save({"by": "second"})) is None
    with pytest.raises(RunError, match="has written"):
        run.save({"by": "first"})
    assert run.load() == {"by": "second"}


def test_a_killed_writer_leaves_no_lock(tmp_path):
    def die():
        run = RunFolder.create(tmp_path, "agent", {})
        run.log({"line": 1})
        os.kill(os.getpid(), signal.SIGKILL)

    assert in_another_process(die) == -signal.SIGKILL
    RunFolder.open(tmp_path).log({"line": 2})
    assert len(RunFolder.open(tmp_path).metrics()) == 2


@pytest.mark.slow
def test_a_trainer_holds_its_run_only_while_it_trains(tmp_path):
    def resume_elsewhere(*_):
        outcomes.append(in_another_process(lambda: up.Trainer.resume(tmp_path)))

    trainer, outcomes = toys.trainer("upswing/CartPole-v1", run_dir=tmp_path), []
    trainer.train(16, callback=resume_elsewhere)
    resume_elsewhere()
    trainer.step()
    resume_elsewhere()
    trainer.save()
    resume_elsewhere()
    assert [outcome and outcome[:15] for outcome in outcomes] == ["Another process", None, "Another process", None]
    assert up.Trainer.resume(tmp_path).step()["steps"] == 48


def test_a_checkpoint_opens_by_its_full_name_and_no_other_stands_in(tmp_path):
    run = RunFolder.create(tmp_path, "agent", {})
    folders = [run.save({"number": number}) for number in range(1, 6)]
    assert [run.load(name)["number"] for name in ("last-000004", "last")] == [4, 5]
    with pytest.raises(RunError, match=r"no checkpoint named 'last-000001'.*last-000003, last-000004, last-000005"):
        run.load("last-000001")
    (folders[4] / "state.json").write_text("")
    with pytest.raises(RunError, match=r"last-000005.* is damaged"):
        run.load("last-000005")


def test_an_agent_opens_from_an_earlier_checkpoint(tmp_path):
    trainer = toys.trainer("upswing/CartPole-v1", run_dir=tmp_path)
    trainer.train(16)
    name, before = RunFolder.open(tmp_path).checkpoints()[0].name, up.load(tmp_path).policy.state_dict()
    trainer.step()
    trainer.save()
    torch.testing.assert_close(up.load(tmp_path, checkpoint=name).policy.state_dict(), before, rtol=0, atol=0)
    assert any(not torch.equal(now, before[key]) for key, now in up.load(tmp_path).policy.state_dict().items())


@pytest.mark.parametrize(
    ("link", "target", "is_refused"),
    [
        (".lock", "state.json", True),
        ("metrics.jsonl", "state.json", True),
        ("metrics-undone.jsonl", "state.json", True),
        ("checkpoints", "", True),
        ("tensorboard", "", True),
        (".config.json.partial", "state.json", False),
        ("checkpoints/.last-000001.partial", "", False),
    ],
)
def test_a_link_in_a_run_changes_nothing_outside_it(tmp_path, link, target, is_refused):
    path, outside = tmp_path / "run", tmp_path / "outside"
    RunFolder.create(path, "agent", {}).release()
    outside.mkdir()
    (outside / "state.json").write_text("mine")
    (path / link).parent.mkdir(exist_ok=True)
    (path / link).unlink(missing_ok=True)
    (path / link).symlink_to(outside / target)
    with pytest.raises(RunError, match="is a link") if is_refused else nullcontext():
        run = RunFolder.open(path)
        run.update_config({"a": 1})
        run.save({"b": 2})
    assert {file.name: file.read_text() for file in outside.iterdir()} == {"state.json": "mine"}
