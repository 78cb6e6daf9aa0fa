"""What a run may send and spend, worked out before any call.

Learning has two thirds of the calls or more. A cap is shared out, so that a capped run still ends with its comparison.
"""

import random
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from upswing.base.errors import ConfigError
from upswing.prompts.data.examples import Example
from upswing.prompts.data.pool import Pool
from upswing.prompts.evaluation.comparison import screening_calls
from upswing.prompts.evaluation.methods import compared_methods
from upswing.prompts.evaluation.report import FEWEST_QUESTIONS as FEWEST_TO_TELL
from upswing.prompts.options import Learning
from upswing.prompts.rewards.costs import Prices
from upswing.prompts.rewards.model_reward import ModelReward, Reward, Trial
from upswing.prompts.settings import Settings

FEWEST_QUESTIONS = 2
CHOICE_QUESTIONS, CHOICE_SHARE = 200, 0.25  # The most that a choice on training questions takes, and of a cap.
CONSTANT_REWARD_QUESTIONS = 10  # Of each split, once the reward has proved constant.
SAMPLES = 100
# Where calls are short, every method answers a quarter of the questions, and the fixed set's search has a fifth.
SCREENED_SHARE, FEWEST_SCREENED, FIXED_SHARE = 0.25, 10, 0.2


@dataclass(frozen=True)
class Budget:
    """Calls for learning and for the fixed set's search, and how many dev and test questions are compared.

    With no dev split, the method is chosen on `choice` training questions, in `choice_calls` at most. Only the
    first `screened` questions of each go to every method.
    """

    train: int
    fixed: int
    dev: int
    test: int
    methods: int = field(default=0, compare=False)
    choice: int = 0
    choice_calls: int = 0
    screened: int | None = None

    @property
    def comparison_calls(self) -> int:
        held_out = (screening_calls(self.methods, count, self.screened) for count in (self.dev, self.test))
        return sum(held_out) + self.choice_calls

    def after_learning(self, learnt: int, possible: int) -> "Budget":
        """The fixed set's search shrinks if learning stopped short, but for the share of the `possible` calls made."""
        if not 0 < learnt < possible:
            return self
        spare = max((learnt - 1) // 2 - self.comparison_calls, learnt // 10)
        return replace(self, fixed=min(self.fixed, spare * possible // (possible - learnt)))

    def for_constant_reward(self) -> "Budget":
        fewer = {name: min(getattr(self, name), CONSTANT_REWARD_QUESTIONS) for name in ("dev", "test", "choice")}
        return replace(self, fixed=0, **fewer)


def tightest(*caps: int | None) -> int | None:
    return min((cap for cap in caps if cap is not None), default=None)


def run_budget(settings: Settings, sizes: Mapping[str, int], affordable: int | None = None, learnt: int = 0) -> Budget:
    """Under the run's cap, or the calls that are `affordable` if those are fewer. Learning has had `learnt`."""
    unspent = None if settings.max_calls is None else max(settings.max_calls - settings.spent_calls, 0)
    cap, methods = tightest(affordable, unspent), len(compared_methods(settings.zero_shot))
    choice = min(sizes["train"], CHOICE_QUESTIONS) if settings.chooses_on_train else 0
    # With nothing held out, neither random nor fixed sets compete. Cross-validation takes one more call.
    each = methods + 1 if sizes["dev"] or sizes["test"] else methods - 1
    if settings.screens:
        fixed = settings.learning.fixed_calls if sizes["dev"] or sizes["test"] else 0
        whole = Budget(
            settings.learning.train_calls, fixed, sizes["dev"], sizes["test"], methods, choice, choice * each
        )
        return _screened(whole, each, settings.learning.compare_calls, cap, learnt)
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


def _screened(whole: Budget, each: int, asked: int | None, cap: int | None, learnt: int) -> Budget:
    """As much of the `whole` as fits beside learning, in the calls that the user has `asked` for or else in a third.

    Choosing takes `each` calls for a question that all methods answer.
    """

    def sized(questions: int, *, chooses: bool = True) -> Budget:
        dev, test, choice = (min(count, questions) for count in (whole.dev, whole.test, whole.choice * chooses))
        screened = max(int(SCREENED_SHARE * questions), FEWEST_SCREENED)
        return Budget(
            0, 0, dev, test, whole.methods, choice, screening_calls(each - 1, choice, screened) + choice, screened
        )

    train, wanted = whole.train, whole.fixed + whole.comparison_calls
    fewest, telling = sized(FEWEST_QUESTIONS, chooses=False).comparison_calls, sized(FEWEST_TO_TELL).comparison_calls
    if cap is not None:
        if cap < (least := max(fewest, learnt) + fewest):
            raise _too_few(cap, least, f"learning and for a comparison of {whole.methods} methods")
        others = min(wanted, max(min(asked, cap // 2) if asked else (cap - 1) // 3, fewest))
        train = max(min(train, cap - others), learnt)
    # However little is learnt, a comparison on few questions would prove nothing.
    allowed = tightest(max(asked or max((train - 1) // 2, telling), fewest), cap and cap - train) or 0
    if wanted <= allowed:
        return replace(whole, train=train)
    chooses = sized(FEWEST_QUESTIONS).comparison_calls <= allowed
    sizes = range(FEWEST_QUESTIONS, int(max(whole.dev, whole.test, whole.choice) / SCREENED_SHARE) + 1)
    spare = max(allowed - min(whole.fixed, int(FIXED_SHARE * allowed)), min(telling, allowed))
    fitting = bisect_right(sizes, spare, key=lambda size: sized(size, chooses=chooses).comparison_calls)
    budget = sized(FEWEST_QUESTIONS + max(fitting - 1, 0), chooses=chooses)
    return replace(budget, train=train, fixed=min(whole.fixed, allowed - budget.comparison_calls))


def _too_few(cap: int, least: int, purpose: str) -> ConfigError:
    return ConfigError(
        f"The cap allows {cap:,} calls, which cannot pay for {purpose}. No call was made. "
        f"Allow at least {least} with max_calls or max_cost."
    )


def _after_learning(learning: Learning, sizes: Mapping[str, int], methods: int, cap: int | None, learnt: int) -> Budget:
    budget = allocate_calls(learning, dev=sizes["dev"], test=sizes["test"], methods=methods, max_calls=cap)
    if cap is None or learnt <= budget.train:
        return budget
    rest = allocate_calls(None, dev=budget.dev, test=budget.test, methods=methods, max_calls=cap - learnt)
    return replace(rest, train=learnt, fixed=min(budget.fixed, cap - learnt - methods * (rest.dev + rest.test)))


def allocate_calls(learning: Learning | None, *, dev: int, test: int, methods: int, max_calls: int | None) -> Budget:
    """The comparison gets what learning leaves of the cap, or half of it if that is more."""
    train = learning.train_calls if learning else 0
    fixed = learning.fixed_calls if learning and (dev or test) else 0
    wanted = train + fixed
    if max_calls is None or wanted + methods * (dev + test) <= max_calls:
        return Budget(train, fixed, dev, test, methods)

    questions = min(dev + test, max(max_calls // 2, max_calls - wanted) // methods)
    fewest_dev, fewest_test = min(dev, FEWEST_QUESTIONS), min(test, FEWEST_QUESTIONS)
    if questions < fewest_dev + fewest_test:
        least, purpose = methods * (fewest_dev + fewest_test), f"a comparison of {methods} methods"
        if learning:
            least, purpose = 2 * least, f"learning and for {purpose}"
        raise _too_few(max_calls, least, purpose)
    kept_dev = min(max(questions * dev // max(dev + test, 1), fewest_dev), questions - fewest_test)
    left = min(max_calls - methods * questions, wanted)
    fixed = left * fixed // max(wanted, 1)
    return Budget(left - fixed, fixed, kept_dev, questions - kept_dev, methods)


@dataclass(frozen=True)
class Plan:
    """The most calls that each part of a run makes. `left_out` held-out questions do not fit into those.

    With a `ModelReward`, `messages` are one full prompt, `input_tokens` are estimated from prompts with random
    examples, and `output_tokens` and `cost` are what it comes to if every reply is as long as it may be.
    """

    train_calls: int
    fixed_calls: int
    evaluation_calls: int
    left_out: int = 0
    messages: Sequence[Mapping[str, str]] = ()
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None

    @property
    def calls(self) -> int:
        return self.train_calls + self.fixed_calls + self.evaluation_calls

    def __str__(self) -> str:
        lines = [f"--- {message['role']} ---\n{message['content']}" for message in self.messages]
        if lines:
            lines += ["--- end of the prompt ---", ""]
        parts = {
            "to learn": self.train_calls,
            "for the fixed set": self.fixed_calls,
            "to compare": self.evaluation_calls,
        }
        lines.append(f"Calls: {self.calls:,} at most: {', '.join(f'{n:,} {part}' for part, n in parts.items() if n)}.")
        if self.left_out:
            lines.append(f"To save calls, {self.left_out:,} held-out questions are not compared.")
        if self.input_tokens is not None:
            lines.append(f"Tokens: about {self.input_tokens:,} input, and {self.output_tokens:,} output at most.")
        if self.cost is not None:
            lines.append(f"Cost: about {self.cost:.4g} if every reply is as long as it may be.")
        return "\n".join(lines)


def sample_trials(pool: Pool, questions: Sequence[Example], shots: int) -> list[tuple[Example, list[Example]]]:
    """Some questions from the first on, each with random examples."""
    generator = random.Random(0)
    return [
        (q, pool.take(generator.sample(pool.offered(q.text, q.candidates).nonzero()[0].tolist(), shots)))
        for q in questions[:: max(len(questions) // SAMPLES, 1)]
    ]


def tokens_per_call(reward: Reward, trials: Sequence[Trial]) -> tuple[float, float]:
    """The mean of a prompt, and the most of a reply."""
    if not isinstance(reward, ModelReward):
        return 0, 0
    return fmean(reward.count_tokens(*trial[:2]) for trial in trials), reward.longest_reply


def plan_of(prices: Prices, budget: Budget, held_out: int, reward: Reward, trials: Sequence[Trial]) -> Plan:
    counts = budget.train, budget.fixed, budget.comparison_calls
    left_out = held_out - budget.dev - budget.test
    if not isinstance(reward, ModelReward):
        return Plan(*counts, left_out)
    sent, received = (round(sum(counts) * tokens) for tokens in tokens_per_call(reward, trials))
    messages = reward.template.messages(*trials[0][:2])
    return Plan(*counts, left_out, messages, sent, received, prices.cost(sent, received))
