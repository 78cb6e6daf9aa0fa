import numpy as np
import pytest

from upswing.prompts.report import paired_scores


def test_intervals_are_paired():
    learnt = np.random.default_rng(0).normal(size=400)
    scores = paired_scores({"nearest": learnt - 0.01, "learnt": learnt})
    assert scores["nearest"].difference_interval == pytest.approx((-0.01, -0.01))
    margin = 1.96 * learnt.std() / 20
    assert scores["learnt"].interval == pytest.approx(
        (learnt.mean() - margin, learnt.mean() + margin), abs=0.01
    )
