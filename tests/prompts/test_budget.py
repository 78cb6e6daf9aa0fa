import pytest
from hypothesis import given, settings
from hypothesis.strategies import integers

from upswing.prompts import Learning
from upswing.prompts.budget import Budget, share_out


@pytest.mark.slow
@settings(derandomize=True, deadline=None, database=None)
@given(integers(0, 2000), integers(0, 2000), integers(40, 30_000))
def test_the_parts_fit_the_cap_and_none_is_left_empty(dev, test, cap):
    budget = share_out(Learning(), dev=dev, test=test, methods=5, max_calls=cap)
    assert budget.train + budget.fixed + 5 * (budget.dev + budget.test) <= cap
    assert min(dev, 2) <= budget.dev <= dev
    assert min(test, 2) <= budget.test <= test
    assert budget.train > 0


def test_a_tight_cap_is_halved():
    assert share_out(Learning(), dev=100, test=300, methods=5, max_calls=1200) == Budget(500, 100, 30, 90)
