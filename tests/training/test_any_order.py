"""Whatever happens to a run folder, no finished work is erased, and there is a way on."""

import gc
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import upswing as up
from tests import toys
from upswing.base.errors import RunError
from upswing.runs.folder import RunFolder
from upswing.runs.json_values import decode, encode

pytestmark = pytest.mark.filterwarnings("ignore::upswing.UpswingWarning")
QUICK, TINY, UPDATE = up.PPO(epochs=1, minibatches=1), up.Network(hidden=()), 16
EVENTS = "train", "step", "save", "resume", "kill", "damage", "lose checkpoints", "lose metrics", "lose lock"


@pytest.fixture(autouse=True, scope="module")
def no_pictures():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("upswing.runs.loop.draw_run", lambda run: None)
        yield


def lines(path):
    return {line for file in path.glob("metrics*.jsonl") for line in file.read_text().splitlines()}


def saved_steps(path):
    with suppress(RunError):
        return RunFolder.open(path).load()["tally"]["steps"]
    return 0


def happen(event, trainer, trainers, path):
    if event == "resume":
        trainers.append(up.Trainer.resume(path, progress=False))
    elif event == "kill":
        trainers.clear()
    elif event == "damage":
        for newest in RunFolder.open(path).checkpoints()[:1]:
            (newest / "tensors.safetensors").write_bytes(b"torn")
    elif event == "lose checkpoints":
        shutil.rmtree(path / "checkpoints", ignore_errors=True)
    elif event.startswith("lose"):
        (path / {"lose metrics": "metrics.jsonl", "lose lock": ".lock"}[event]).unlink(missing_ok=True)
    elif trainer:
        trainer.train(trainer.steps + 2 * UPDATE) if event == "train" else getattr(trainer, event)()


@pytest.mark.slow
@given(st.lists(st.tuples(st.sampled_from(EVENTS + EVENTS[:4] * 2), st.integers(0, 3)), min_size=4, max_size=10))
def test_any_order_of_events(events):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder)
        trainers = [toys.trainer("upswing/CartPole-v1", QUICK, TINY, run_dir=path)]
        for event, who in events:
            logged, steps = lines(path), saved_steps(path)
            with suppress(RunError):  # A refusal is a right outcome, if it harms nothing.
                happen(event, trainers[who % len(trainers)] if trainers else None, trainers, path)
            if event == "kill":
                gc.collect()
            assert event == "lose metrics" or lines(path) >= logged
            assert event in ("damage", "lose checkpoints") or saved_steps(path) >= steps

        for trainer in trainers:
            trainer.close()
        steps = saved_steps(path)
        try:
            trainer = up.Trainer.resume(path, progress=False)
        except RunError as error:
            assert steps == 0 and "new folder" in str(error)
        else:
            assert trainer.steps == steps == trainer.train(steps + UPDATE)["steps"] - UPDATE


@pytest.mark.slow
@pytest.mark.parametrize(
    "value",
    [
        np.int64(2),
        np.float32(0.1),
        {0: 1.0, (1, 2): [3]},
        (1, [2, (3,)]),
        {"$tuple": 1},
        float("inf"),
        Path("a"),
        np.eye(2, dtype=np.int8),
    ],
    ids=repr,
)
def test_env_arguments_come_back_as_given(value, tmp_path):
    given = []

    def make(**arguments):
        given.append(arguments)
        return toys.Counter()

    toys.trainer(make, QUICK, TINY, env_kwargs={"x": value}, run_dir=tmp_path).train(UPDATE)
    up.Trainer.resume(tmp_path, make, progress=False).train(2 * UPDATE)
    up.Trainer.resume(tmp_path, make)
    assert repr(given[-1]) == repr(given[0]) == repr({"x": decode(encode(value))})


def test_an_argument_that_is_code_is_asked_for_again(tmp_path):
    def make(length):
        return toys.Counter(length())

    toys.trainer(make, QUICK, TINY, env_kwargs={"length": lambda: 2}, run_dir=tmp_path).train(UPDATE)
    with pytest.raises(RunError, match="'length', which is code"):
        up.Trainer.resume(tmp_path, make)
    assert up.Trainer.resume(tmp_path, make, env_kwargs={"length": lambda: 2}).step()["episode_length"] == 2


def test_an_env_given_again_as_a_function_keeps_its_name_and_arguments(tmp_path):
    toys.trainer("tests.toys:Counter", QUICK, TINY, env_kwargs={"length": np.int64(2)}, run_dir=tmp_path).train(UPDATE)
    before = RunFolder.open(tmp_path).config
    for env in (toys.Counter, lambda: toys.Counter(2)):
        trainer = up.Trainer.resume(tmp_path, env, progress=False)
        assert trainer.train(trainer.steps + UPDATE)["episode_length"] == 2
    assert RunFolder.open(tmp_path).config == before | {"target_steps": 3 * UPDATE, "aims": ANY}


def test_an_endless_evaluation_does_not_end_training(monkeypatch):
    monkeypatch.setattr("upswing.training.periodic_evaluation.MAX_EPISODE_STEPS", 100)
    trainer = toys.trainer(lambda: toys.Counter(10**9), QUICK, TINY, eval_every=UPDATE, eval_episodes=1)
    with pytest.warns(up.UpswingWarning, match="Training goes on"):
        assert "eval_return" not in trainer.train(3 * UPDATE) and trainer.steps == 3 * UPDATE
