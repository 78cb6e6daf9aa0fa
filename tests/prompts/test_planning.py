import pytest
from hypothesis import given, settings
from hypothesis.strategies import booleans, floats, integers, none

from upswing.prompts import Learning
from upswing.prompts.planning import Budget, allocate_calls, run_budget
from upswing.prompts.settings import Settings


@pytest.mark.slow
@settings(derandomize=True, deadline=None, database=None)
@given(integers(0, 2000), integers(0, 2000), integers(40, 30_000))
def test_the_parts_fit_the_cap_and_none_is_left_empty(dev, test, cap):
    budget = allocate_calls(Learning(), dev=dev, test=test, methods=5, max_calls=cap)
    assert budget.train + budget.fixed + 5 * (budget.dev + budget.test) <= cap
    assert min(dev, 2) <= budget.dev <= dev
    assert min(test, 2) <= budget.test <= test
    assert budget.train > 0


def test_a_tight_cap_is_halved():
    assert allocate_calls(Learning(), dev=100, test=300, methods=5, max_calls=1200) == Budget(500, 100, 30, 90)


@settings(derandomize=True, deadline=None, database=None)
@given(integers(1, 500), integers(0, 300), integers(20, 9000), floats(0, 1), booleans())
def test_choosing_on_training_questions_keeps_to_the_cap(train, test, cap, learnt_share, screens):
    chosen = Settings(1, 0, True, cap, None, Learning(), None, chooses_on_train=True, screens=screens)
    sizes = {"train": train, "dev": 0, "test": test}
    planned = run_budget(chosen, sizes)
    assert planned.train > 0 and (planned.choice > 0 or cap < 67)
    assert run_budget(chosen, sizes, learnt=int(learnt_share * planned.train)) == planned
    assert planned.train + planned.fixed + planned.comparison_calls <= cap


@settings(derandomize=True, deadline=None, database=None)
@given(integers(0, 3000), integers(0, 3000), integers(330, 20_000), none() | integers(61, 30_000))
def test_all_but_learning_takes_under_a_third(dev, test, steps, cap):
    chosen = Settings(1, 0, True, cap, None, Learning(train_calls=steps), None, chooses_on_train=not dev)
    planned = run_budget(chosen, {"train": 900, "dev": dev, "test": test})
    assert 2 * (planned.fixed + planned.comparison_calls) < planned.train
    assert planned.dev >= min(dev, 2) and planned.test >= min(test, 2)


def test_the_default_budget_scores_the_best_two_on_every_question():
    planned = run_budget(Settings(1, 0, True, None, None, Learning(), None), {"train": 2000, "dev": 200, "test": 400})
    assert (planned.dev, planned.test) == (200, 400) and planned.screened < 200
