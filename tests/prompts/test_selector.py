"""What can be done with a selector once it is trained."""

import shutil

import pytest

from tests.prompts.toys import DEV, POOL, TEST, Counted, encoder, kind, next_kind, quick_fit
from upswing.base.errors import ConfigError, RunError
from upswing.prompts import Example, load


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    path = tmp_path_factory.mktemp("trained")
    quick_fit(next_kind, dev=DEV, run_dir=path)
    return path


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


@pytest.mark.slow
def test_a_batch_is_embedded_at_once_and_gets_what_each_question_would(run):
    batches = []
    selector = load(run, encoder=lambda texts: batches.append(texts) or encoder(texts))
    picks = selector.select_many(question.input for question in TEST)
    assert len(batches) == 1
    assert picks == [selector.select(question.input) for question in TEST]
    with pytest.raises(ConfigError, match="For one, use select"):
        selector.select_many("ant")


def test_evaluation_under_another_reward_leaves_the_selector_alone(run):
    selector = load(run, encoder=encoder)
    reward = Counted(lambda question, shots: kind(shots[0]) == kind(question))
    report = selector.evaluate(TEST, reward, progress=False)
    assert [report.scores["test"][method].mean for method in ("nearest", "learnt")] == [1, 0]
    assert report.calls == len(reward.calls)
    assert (selector.method, selector.report) == ("learnt", load(run, encoder=encoder).report)
    assert selector.evaluate(TEST, next_kind, max_calls=20, progress=False).questions == {"test": 5}


def test_examples_come_and_go_without_training_and_the_run_keeps_that(run):
    selector, new = load(run, encoder=encoder), Example("bee new", "bee")
    assert selector.add([new]) == [6]
    selector.remove([POOL[1], 4])
    assert load(run, encoder=encoder).select("ant") != [new]
    selector.save()
    for each in selector, load(run, encoder=encoder):
        assert (each.select("ant"), list(each.pool)) == ([new], [0, 2, 3, 5, 6])
        assert each.select("bee", candidates=[1, 3, 5]) == [POOL[5]]
        assert each.evaluate(TEST, next_kind, progress=False).scores["test"]["learnt"].mean == 1


@pytest.mark.parametrize(("gone", "message"), [([9], "no position 9"), (range(6), "would leave 0")])
def test_a_removal_that_cannot_be_changes_nothing(run, gone, message):
    selector = load(run, encoder=encoder)
    with pytest.raises(ConfigError, match=message):
        selector.remove(gone)
    assert list(selector.pool.values()) == POOL


def test_one_edit_never_erases_another(run):
    first, second = load(run, encoder=encoder), load(run, encoder=encoder)
    first.remove([0])
    first.save()
    with pytest.raises(RunError, match="has changed since"):
        second.save()
