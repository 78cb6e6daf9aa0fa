"""How a cap on calls is shared out, so that a capped run still ends with its comparison."""

from dataclasses import dataclass

from upswing.base.errors import ConfigError
from upswing.config.prompts import Learning

FEWEST_QUESTIONS = 2


@dataclass(frozen=True)
class Budget:
    """Calls for learning and for the fixed set's search, and how many dev and test questions are compared."""

    train: int
    fixed: int
    dev: int
    test: int


def share_out(learning: Learning, *, dev: int, test: int, methods: int, max_calls: int | None) -> Budget:
    """The comparison gets what learning leaves of the cap, or half of it if that is more."""
    fixed = learning.fixed_calls if dev or test else 0
    wanted = learning.train_calls + fixed
    if max_calls is None or wanted + methods * (dev + test) <= max_calls:
        return Budget(learning.train_calls, fixed, dev, test)

    questions = min(dev + test, max(max_calls // 2, max_calls - wanted) // methods)
    fewest_dev, fewest_test = min(dev, FEWEST_QUESTIONS), min(test, FEWEST_QUESTIONS)
    if questions < fewest_dev + fewest_test:
        raise ConfigError(
            f"max_calls is {max_calls:,}, which cannot pay for learning and for a comparison of {methods} "
            f"methods. No call was made. Allow at least {2 * methods * (fewest_dev + fewest_test)}."
        )
    kept_dev = min(max(questions * dev // max(dev + test, 1), fewest_dev), questions - fewest_test)
    left = min(max_calls - methods * questions, wanted)
    fixed = left * fixed // wanted
    return Budget(left - fixed, fixed, kept_dev, questions - kept_dev)
