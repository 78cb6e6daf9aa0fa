"""How a cap on calls is shared out, so that a capped run still ends with its comparison."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from upswing.base.errors import ConfigError
from upswing.prompts.methods import TITLES
from upswing.prompts.options import Learning
from upswing.prompts.settings import Settings

FEWEST_QUESTIONS = 2
CHOICE_QUESTIONS, CHOICE_SHARE = 200, 0.25  # The most that a choice on training questions takes, and of a cap.
FUTILE_QUESTIONS = 10  # Of each split, once the reward has proved constant.


@dataclass(frozen=True)
class Budget:
    """Calls for learning and for the fixed set's search, and how many dev and test questions are compared.

    With no dev split, the method is chosen on `choice` training questions, in `choice_calls` at most.
    """

    train: int
    fixed: int
    dev: int
    test: int
    methods: int = field(default=0, compare=False)
    choice: int = 0
    choice_calls: int = 0

    def after_futile_learning(self) -> "Budget":
        fewer = {name: min(getattr(self, name), FUTILE_QUESTIONS) for name in ("dev", "test", "choice")}
        return replace(self, fixed=0, **fewer)


def run_budget(settings: Settings, sizes: Mapping[str, int], affordable: int | None = None, learnt: int = 0) -> Budget:
    """Under the run's cap, or the calls that are `affordable` if those are fewer. Learning has had `learnt`."""
    caps = affordable, settings.max_calls and max(settings.max_calls - settings.spent_calls, 0)
    cap, methods = min((cap for cap in caps if cap is not None), default=None), len(TITLES) - (not settings.zero_shot)
    choice = min(sizes["train"], CHOICE_QUESTIONS) if settings.chooses_on_train else 0
    # With nothing held out, neither random nor fixed sets compete. Cross-validation takes one more call.
    each = methods + 1 if sizes["dev"] or sizes["test"] else methods - 1
    if cap is not None:
        whole = _after_learning(settings.learning, sizes, methods, None, 0)
        spare = cap - whole.train - whole.fixed - methods * (whole.dev + whole.test)
        fewest = methods * (min(sizes["dev"], FEWEST_QUESTIONS) + min(sizes["test"], FEWEST_QUESTIONS))
        room = min(max(spare, int(CHOICE_SHARE * cap)), cap - fewest - max(fewest, learnt))
        choice = min(choice, max(room, 0) // each)
        cap -= choice * each
    return replace(
        _after_learning(settings.learning, sizes, methods, cap, learnt), choice=choice, choice_calls=choice * each
    )


def _after_learning(learning: Learning, sizes: Mapping[str, int], methods: int, cap: int | None, learnt: int) -> Budget:
    budget = share_out(learning, dev=sizes["dev"], test=sizes["test"], methods=methods, max_calls=cap)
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
