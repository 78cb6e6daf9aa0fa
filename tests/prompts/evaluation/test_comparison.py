"""Which method a run keeps."""

import zlib
from dataclasses import replace

import numpy as np
import pytest

from tests.prompts.toys import QUICK, TEST, TRAIN, Counted, encoder, next_kind, quick_fit
from upswing.prompts import Example, load, resume
from upswing.prompts.evaluation.comparison import best_methods

pytestmark = pytest.mark.filterwarnings("ignore::upswing.UpswingWarning")
TOPICS = 20
EAGER = replace(QUICK, rounds=12, episodes=128, lr=0.03, rank=16, temperature=0.3, fixed_calls=40)


def topics(name, count):
    return [Example(f"{i % TOPICS} {name}{i}", str(i % TOPICS)) for i in range(count)]


def by_topic(texts):
    noise = [np.random.default_rng(zlib.crc32(text.encode())).normal(size=TOPICS) for text in texts]
    return np.eye(TOPICS)[[int(text.split()[0]) for text in texts]] + 0.1 * np.array(noise)


def same_topic(question, shots):
    return float(shots[0].output == question.output)


def mislabelled(question, shots):
    """A third of the training questions want one example that helps no other question."""
    if "train" in question.input and int(question.output) % 3 == 0:
        return float(shots[0].output == str(TOPICS - 1 - int(question.output) // 3))
    return same_topic(question, shots)


@pytest.mark.parametrize(
    ("reward", "options"),
    [
        (same_topic, {}),
        (same_topic, {"max_calls": 400}),
        (mislabelled, {}),
        (mislabelled, {"dev": topics("train", 12)}),
    ],
)
def test_a_policy_that_knows_twelve_questions_by_heart_is_not_kept(reward, options):
    pool, train, test = topics("pool", TOPICS), topics("train", 12), topics("test", 40)
    learning = replace(EAGER, imagined=0, beta=1.0) if reward is mislabelled else EAGER
    selector = quick_fit(reward, pool, train, test=test, encoder=by_topic, learning=learning, **options)
    assert selector.method == selector.report.chosen == "nearest"
    assert all(same_topic(question, selector.select(question)) for question in test)
    if reward is mislabelled:
        choice = selector.report.choice
        assert choice.means["learnt"] > choice.means["nearest"] >= choice.cross_validated
    assert selector.report.scores["test"]["learnt"].mean < 1


def test_with_nothing_held_out_the_choice_is_saved_with_the_run(tmp_path):
    pool, train = topics("pool", TOPICS), topics("train", 12)
    quick_fit(same_topic, pool, train, encoder=by_topic, learning=replace(EAGER, rounds=2), run_dir=tmp_path)
    selector = load(tmp_path, encoder=by_topic)
    assert (selector.method, selector.report) == ("nearest", None)


def test_a_policy_that_generalises_is_kept_and_its_calls_are_counted_and_never_repeated(tmp_path):
    first, second = Counted(lambda *trial: 1 / 0 if trial[0] in TEST else next_kind(*trial)), Counted(next_kind)
    with pytest.raises(ZeroDivisionError):
        quick_fit(first, test=TEST, zero_shot=True, run_dir=tmp_path)
    report = resume(tmp_path, second, encoder=encoder, progress=False).report
    assert (report.chosen, report.choice.questions, report.choice.cross_validated) == ("learnt", len(TRAIN), 1)
    assert report.calls == len(first.calls) - 1 + len(second.calls) == len({*first.calls, *second.calls})
    assert "the learnt one, chosen on 24 training questions" in str(report)


def test_no_examples_win_where_all_examples_fail():
    selector = quick_fit(lambda question, shots: not shots, zero_shot=True, learning=replace(QUICK, patience=20))
    assert selector.method == "zero-shot"


def test_no_baseline_has_a_higher_mean_than_the_method_that_is_kept():
    generator = np.random.default_rng(0)
    for count in (1, 2, 4, 12, 50):
        for table in generator.integers(2, size=(40, 4, count)):
            rewards = dict(zip(("zero-shot", "fixed", "nearest", "learnt"), table, strict=True))
            assert rewards[best_methods(rewards)[0]].mean() >= table[:3].mean(1).max()


@pytest.mark.parametrize(("count", "kept"), [(3, "nearest"), (20, "zero-shot")])
def test_a_simpler_baseline_must_draw_level_on_more_than_a_few_questions(count, kept):
    assert best_methods(dict.fromkeys(("zero-shot", "nearest", "learnt"), np.ones(count)))[0] == kept
