import json
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.prompts.toys import (
    BRIEF,
    DEV,
    POOL,
    QUICK,
    TEST,
    TRAIN,
    Counted,
    encoder,
    kind,
    mean_reward,
    next_kind,
    quick_fit,
)
from upswing.base.errors import ConfigError, GuardError, RunError, ShapeError, UpswingWarning
from upswing.prompts import Example, load, resume
from upswing.runs.folder import RunFolder


def same_kind(question, shots):
    return float(bool(shots) and kind(shots[0]) == kind(question))


def untimed_metrics(path):
    return [line | {"seconds": 0} for line in RunFolder.open(path).metrics()]


def test_each_kind_of_question_learns_its_own_example_though_it_is_not_the_nearest():
    selector = quick_fit(next_kind)
    assert (mean_reward(selector, next_kind), selector.findings) == (1, [])
    assert mean_reward(quick_fit(next_kind, learning=replace(QUICK, rounds=0)), next_kind) == 0


@pytest.mark.slow
def test_the_defaults_learn_it_too():
    assert mean_reward(quick_fit(next_kind, learning=None), next_kind) == 1


def test_reinforce_learns_it_at_a_temperature_that_explores():
    learning = replace(QUICK, algo="reinforce", temperature=0.5, rounds=40, batch_size=16, lr=0.03)
    assert mean_reward(quick_fit(next_kind, learning=learning), next_kind) == 1


@pytest.mark.slow
def test_order_is_learnt_and_select_keeps_it():
    def ordered(question, shots):
        return float([kind(shot) for shot in shots] == [(kind(question) + 1) % 3, kind(question)])

    assert mean_reward(quick_fit(ordered, shots=2, learning=replace(QUICK, rounds=25)), ordered) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1000, -5000), (1e-4, 0)])
def test_graded_rewards_of_any_scale_lead_to_the_best_example(scale, shift):
    def graded(question, shots):
        return scale * (0.6, 0.0, 1.0)[(kind(shots[0]) - kind(question)) % 3] + shift

    assert mean_reward(quick_fit(graded, learning=replace(QUICK, rounds=25)), graded) == pytest.approx(scale + shift)


@pytest.mark.slow
def test_collapse_onto_one_set_is_reported():
    with pytest.warns(UpswingWarning, match="collapsed onto one set: 24 of 24 .* 'bee pool 4'"):
        selector = quick_fit(lambda question, shots: shots == [POOL[4]])
    assert [finding.code for finding in selector.findings] == ["collapse"]


def test_a_constant_reward_is_said_with_a_sample_and_teaches_nothing():
    with pytest.warns(UpswingWarning, match=r"always 0 .* no information.* train \d+', shown '\w+ pool"):
        selector = quick_fit(lambda question, shots: 0)
    assert mean_reward(selector, same_kind) == 1


def test_a_constant_reward_does_not_use_up_the_calls():
    reward = Counted(lambda question, shots: 0)
    with pytest.warns(UpswingWarning, match="constant-reward"):
        quick_fit(reward, shots=4, learning=None)
    assert 1000 <= len(reward.calls) < 1200


def test_a_reward_that_raises_surfaces_with_its_question():
    with pytest.raises(ZeroDivisionError) as raised:
        quick_fit(Counted(next_kind, 5, ZeroDivisionError))
    assert "train" in raised.value.__notes__[0]


@pytest.mark.parametrize(("value", "error"), [(np.nan, GuardError), (None, ConfigError), ("1", ConfigError)])
def test_a_reward_that_is_no_number_is_named(value, error):
    with pytest.raises(error, match=rf"reward .*{value}.* train \d"):
        quick_fit(lambda question, shots: value)


def test_calls_are_distinct_and_hold_distinct_examples_but_never_the_question():
    reward = Counted(next_kind)
    selector = quick_fit(reward, pool=POOL + POOL[:2], train=TRAIN + POOL, shots=2, dev=DEV)
    assert len(set(reward.calls)) == len(reward.calls) == selector.report.calls
    assert all(len(set(shots)) == 2 and question not in shots for question, shots in reward.calls)
    untrained = quick_fit(next_kind, learning=replace(QUICK, rounds=0))
    assert untrained.select(POOL[0].input) == untrained.select("ant  POOL 0") == [POOL[3]]


def test_each_question_keeps_to_its_own_candidates():
    def limited(questions):
        return [replace(q, candidates=(0, 1, 2) if i % 2 else (3, 4, 5)) for i, q in enumerate(questions)]

    reward = Counted(next_kind)
    selector = quick_fit(reward, train=limited(TRAIN), dev=limited(DEV))
    assert all(POOL.index(shots[0]) in question.candidates for question, shots in reward.calls)
    assert selector.select("ant new", candidates=[0, 4, 5]) == [POOL[4]]


def test_each_text_is_embedded_once():
    seen = []
    quick_fit(
        next_kind,
        train=TRAIN + TRAIN[:3],
        dev=DEV,
        encoder=lambda texts: seen.extend(texts) or encoder(texts),
    )
    assert len(seen) == len(set(seen)) == len(POOL + TRAIN + DEV)


def test_the_report_scores_every_method_on_the_same_questions():
    report = quick_fit(next_kind, dev=DEV, test=TEST, zero_shot=True).report
    means = {method: score.mean for method, score in report.scores["test"].items()}
    assert means | {"random": 0} == {"zero-shot": 0, "random": 0, "fixed": 1 / 3, "nearest": 0, "learnt": 1}
    assert (report.chosen, report.questions) == ("learnt", {"dev": 9, "test": 12})


@pytest.mark.parametrize(
    ("reward", "method", "picks"),
    [
        (lambda question, shots: shots == [POOL[4]], "fixed", [POOL[4]]),
        (lambda _, shots: not shots, "zero-shot", []),
    ],
)
def test_the_best_method_on_dev_is_the_one_saved(tmp_path, reward, method, picks):
    quick_fit(reward, dev=DEV, zero_shot=True, learning=replace(QUICK, rounds=0), run_dir=tmp_path)
    selector = load(tmp_path, encoder=encoder)
    assert (selector.method, selector.select("cat new")) == (method, picks)
    assert "not the learnt one" in str(selector.report)


def test_the_test_split_has_no_say():
    def reward(question, shots):
        return shots == [POOL[4]] if question in TEST else same_kind(question, shots)

    selector = quick_fit(reward, test=TEST, learning=replace(QUICK, rounds=0))
    assert selector.report.scores["test"]["nearest"].mean < 1 / 3
    assert selector.method == "nearest"


def test_held_out_questions_that_were_trained_on_are_reported():
    with pytest.warns(UpswingWarning, match="2 of the 11 dev questions"):
        assert quick_fit(next_kind, dev=DEV + TRAIN[:2]).report.questions == {"dev": 9}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::upswing.UpswingWarning")
@pytest.mark.parametrize("cap", [40, 97, 260])
def test_a_capped_run_keeps_to_the_cap_and_still_compares(cap):
    reward = Counted(next_kind)
    report = quick_fit(reward, shots=2, dev=DEV, test=TEST, zero_shot=True, max_calls=cap).report
    assert cap / 2 < len(reward.calls) == report.calls <= cap
    assert report.scores.keys() == {"dev", "test"}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shots": 7}, ConfigError, "shots is 7, but the pool has only 6"),
        ({"shots": 6, "train": POOL}, ConfigError, "offered only 5 of the pool's 6"),
        ({"shots": 0}, ConfigError, "shots must be at least 1"),
        ({"train": []}, ConfigError, "train is empty"),
        ({"pool": [("a", "b")]}, ConfigError, "pool must hold Example"),
        ({"train": [Example("ant", "", candidates=[6])]}, ConfigError, "lists candidate 6"),
        ({"max_calls": 10, "dev": DEV}, ConfigError, "Allow at least 16"),
        ({"encoder": lambda texts: np.ones(4)}, ShapeError, r"shape \[4\] for a list of 30"),
        (
            {"encoder": lambda texts: encoder(texts) * np.inf},
            GuardError,
            "encoder gave -?inf for 'ant pool 0",
        ),
    ],
)
def test_bad_input_is_refused_before_any_call(tmp_path, options, error, message):
    reward = Counted(next_kind)
    with pytest.raises(error, match=message):
        quick_fit(reward, run_dir=tmp_path / "run", **options)
    assert not reward.calls
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def whole_run(tmp_path_factory):
    path, reward = tmp_path_factory.mktemp("whole"), Counted(next_kind)
    return path, reward.calls, quick_fit(reward, dev=DEV, run_dir=path)


@pytest.mark.slow
def test_a_round_that_was_logged_but_not_saved_is_logged_once(tmp_path, whole_run):
    path = shutil.copytree(whole_run[0], tmp_path / "run")
    for newest in RunFolder.open(path).checkpoints("selector")[0], RunFolder.open(path).checkpoints()[0]:
        shutil.rmtree(newest)
    resume(path, Counted(next_kind, 0), encoder=encoder, progress=False)
    assert untimed_metrics(path) == untimed_metrics(whole_run[0])


@pytest.mark.slow
@pytest.mark.parametrize("stop", [3, 70, -5], ids=["first round", "later round", "comparison"])
def test_an_interrupted_run_resumes_to_the_same_result_without_paying_twice(tmp_path, whole_run, stop):
    path, calls, whole = whole_run
    before, after = Counted(next_kind, stop % len(calls)), Counted(next_kind)
    with pytest.raises(KeyboardInterrupt):
        quick_fit(before, dev=DEV, run_dir=tmp_path)
    with (tmp_path / "rewards.jsonl").open("a") as journal:
        journal.write("[3, [")
    assert resume(tmp_path, after, encoder=encoder, progress=False).report == whole.report
    assert before.calls + after.calls == calls
    runs = RunFolder.open(path), RunFolder.open(tmp_path)
    torch.testing.assert_close(*(run.load("selector")["policy"] for run in runs), rtol=0, atol=0)
    assert untimed_metrics(path) == untimed_metrics(tmp_path)
    assert len([json.loads(line) for line in (tmp_path / "rewards.jsonl").read_text().splitlines()]) == len(calls)


def test_a_finished_run_loads_and_is_never_overwritten(whole_run):
    path, _, whole = whole_run
    for loaded in load(path, encoder=encoder), resume(path, Counted(next_kind, 0), encoder=encoder):
        assert [loaded.select(q.input) for q in TEST] == [whole.select(q.input) for q in TEST]
        assert loaded.report == whole.report
    with pytest.raises(ConfigError, match="pass the same one as encoder="):
        load(path)
    with pytest.raises(ShapeError, match="Use the encoder that it was trained with"):
        load(path, encoder=lambda texts: [[1, 2]]).select("ant")
    with pytest.raises(RunError, match="never overwritten"):
        quick_fit(next_kind, run_dir=path)


def test_the_logged_losses_add_up(whole_run):
    for line in RunFolder.open(whole_run[0]).metrics()[-3:]:
        parts = line["policy_loss"] + 0.5 * line["value_loss"] - 0.001 * line["entropy"]
        assert line["loss"] == pytest.approx(parts, rel=1e-5)
        assert line["lr"] == pytest.approx(QUICK.lr * (1 - (line["round"] - 1) / QUICK.rounds))
        assert line["reward_abs_max"] == 1
        assert line["grad_norm"] > 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::upswing.UpswingWarning")
@pytest.mark.parametrize(
    "change",
    [
        {"value_weight": 0.0},
        {"entropy_weight": 1.0},
        {"advantage_range": (-0.1, 0.1)},
        {"beta": 2.0},
        {"max_weight": 2.0},
        {"betas": (0.5, 0.9)},
        {"eps": 0.01},
        {"max_grad_norm": None},
        {"weight_decay": 0.0},
        {"replay": 20},
    ],
    ids=lambda change: next(iter(change)),
)
def test_every_setting_has_an_effect(tmp_path, change):
    def key(name, learning):
        quick_fit(next_kind, learning=learning, run_dir=tmp_path / name)
        return RunFolder.open(tmp_path / name).load("selector")["policy"]["key"]

    short = replace(QUICK, rounds=2, updates=3)
    assert not torch.equal(key("changed", replace(short, **change)), key("plain", short))


def test_progress_shows_calls_and_no_reward(capsys):
    quick_fit(next_kind, learning=BRIEF, progress=True)
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("learn")]
    assert lines[-1].startswith("learn 3/3 rounds | calls ")
    assert not any(re.search(r"nan|reward [\d.]+(?!\d*%)", line) for line in lines)


def test_sigterm_waits_for_the_round_and_saves_it(tmp_path):
    def reward(question, shots):
        signal.raise_signal(signal.SIGTERM)
        return next_kind(question, shots)

    with pytest.raises(SystemExit):
        quick_fit(reward, run_dir=tmp_path)
    assert RunFolder.open(tmp_path).load()["round"] == 1


def test_a_run_is_locked_to_its_end_and_logs_to_tensorboard(tmp_path):
    claim, refusals = f"from upswing.runs.folder import RunFolder; RunFolder.open({str(tmp_path)!r}).claim()", []

    def reward(question, shots):
        if question in DEV and not refusals:
            refusals.append(subprocess.run([sys.executable, "-c", claim], capture_output=True, text=True, check=False))
        return next_kind(question, shots)

    quick_fit(reward, dev=DEV, learning=BRIEF, run_dir=tmp_path, tensorboard=True)
    assert "Another process is writing" in refusals[0].stderr
    assert any(b"policy_loss" in path.read_bytes() for path in tmp_path.rglob("events.*"))


def test_a_damaged_selector_is_made_again_with_no_call(tmp_path, whole_run):
    path = shutil.copytree(whole_run[0], tmp_path / "run")
    (RunFolder.open(path).checkpoints("selector")[0] / "tensors.safetensors").write_bytes(b"")
    with pytest.warns(UpswingWarning, match="Resuming the run makes it again"):
        assert resume(path, Counted(next_kind, 0), encoder=encoder, progress=False).report == whole_run[2].report
