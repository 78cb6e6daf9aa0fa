"""How a cap on calls is shared out, so that a capped run still ends with its comparison."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from upswing.base.errors import ConfigError
from upswing.config.prompts import Learning
from upswing.prompts.methods import TITLES
from upswing.prompts.settings import Settings

FEWEST_QUESTIONS = 2
FUTILE_QUESTIONS = 10  # Of each split, once the reward has proved constant.


@dataclass(frozen=True)
class Budget:
    """Calls for learning and for the fixed set's search, and how many dev and test questions are compared."""

    train: int
    fixed: int
    dev: int
    test: int
    methods: int = field(default=0, compare=False)

    def after_futile_learning(self) -> "Budget":
        return replace(self, fixed=0, dev=min(self.dev, FUTILE_QUESTIONS), test=min(self.test, FUTILE_QUESTIONS))


def run_budget(settings: Settings, sizes: Mapping[str, int], affordable: int | None = None, learnt: int = 0) -> Budget:
    """Under the run's cap, or the calls that are `affordable` if those are fewer. Learning has had `learnt`."""
    caps = affordable, settings.max_calls and max(settings.max_calls - settings.spent_calls, 0)
    cap, methods = min((cap for cap in caps if cap is not None), default=None), len(TITLES) - (not settings.zero_shot)
    budget = share_out(settings.learning, dev=sizes["dev"], test=sizes["test"], methods=methods, max_calls=cap)
    if cap is None or learnt <= budget.train:
        return budget
    rest = share_out(None, dev=budget.dev, test=budget.test, methods=methods, max_calls=cap - learnt)
    return replace(rest, train=learnt, fixed=min(budget.fixed, cap - learnt - methods * (rest.dev + rest.test)))


def share_out(learning: Learning | None, *, dev: int, test: int, methods: int, max_calls: int | None) -> Budget:
    """The comparison gets what learning leaves of the cap, or half of it if that is more."""
    train, fixed = (learning.train_calls, learning.fixed_calls if dev or test else 0) if learning else (0, 0)
    wanted = train + fixed
    if max_calls is None or wanted + methods * (dev + test) <= max_calls:
        return Budget(train, fixed, dev, test, methods)

    questions = min(dev + test, max(max_calls // 2, max_calls - wanted) // methods)
    fewest_dev, fewest_test = min(dev, FEWEST_QUESTIONS), min(test, FEWEST_QUESTIONS)
    if questions < fewest_dev + fewest_test:
        least = (2 if learning else 1) * methods * (fewest_dev + fewest_test)
        raise ConfigError(
            f"The cap allows {max_calls:,} calls, which cannot pay for {'learning and for ' * bool(learning)}a "
            f"comparison of {methods} methods. No call was made. Allow at least {least} with max_calls or max_cost."
        )
    kept_dev = min(max(questions * dev // max(dev + test, 1), fewest_dev), questions - fewest_test)
    left = min(max_calls - methods * questions, wanted)
    fixed = left * fixed // max(wanted, 1)
    return Budget(left - fixed, fixed, kept_dev, questions - kept_dev, methods)
