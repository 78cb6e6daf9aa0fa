import numpy as np
import pytest

from upswing.prompts.evaluation.comparison import best_methods
from upswing.prompts.evaluation.report import Report, paired_score


def paired_scores(rewards):
    return {name: paired_score(own, rewards["learnt"]) for name, own in rewards.items()}


def test_intervals_are_paired():
    learnt = np.random.default_rng(0).normal(size=400)
    scores = paired_scores({"nearest": learnt - 0.01, "learnt": learnt})
    assert scores["nearest"].difference_interval == pytest.approx((-0.01, -0.01))
    margin = 1.96 * learnt.std() / 20
    assert scores["learnt"].interval == pytest.approx((learnt.mean() - margin, learnt.mean() + margin), abs=0.01)


@pytest.mark.parametrize(
    ("learnt", "nearest", "verdict"),
    [
        ([1] * 30, [1, 0] * 15, "learnt selection beats the best other method, nearest neighbour"),
        ([1, 0] * 15, [1] * 30, "loses to"),
        ([1, 0] * 15, [0, 1] * 14 + [0, 0], "cannot be told apart from"),
        ([1] * 3, [0] * 3, "the intervals prove nothing"),
    ],
)
def test_the_verdict_follows_the_paired_interval(learnt, nearest, verdict):
    rewards = {"random": np.zeros(len(learnt)), "nearest": np.array(nearest), "learnt": np.array(learnt)}
    calls = dict.fromkeys(rewards, 0)
    assert verdict in str(Report({"test": paired_scores(rewards)}, {"test": len(learnt)}, calls, calls, "learnt"))


def test_a_tie_on_dev_is_said_and_goes_to_the_simplest():
    fixed = np.array([1.0, 0.0] * 50)
    nearly, clearly = np.roll(fixed, 1), fixed.copy()
    nearly[0] = clearly[1:21] = 1
    assert best_methods({"fixed": fixed, "learnt": clearly}) == ["learnt"]
    rewards = {"random": fixed * 0, "fixed": fixed, "learnt": nearly}
    (chosen, *tied), calls = best_methods(rewards), dict.fromkeys(rewards, 0)
    said = str(Report({"dev": paired_scores(rewards)}, {"dev": 100}, calls, calls, chosen, tuple(tied)))
    assert "best fixed set and learnt tie" in said
    assert "the simplest of them, best fixed set" in said
