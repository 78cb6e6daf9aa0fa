"""Scores every method on the same questions, and keeps the best baseline unless the learnt selector beats it.

With no dev split, the training questions decide. A policy may know those by heart, so it is cross-validated: learnt
again from the paid rewards of the other questions, and scored on those that it has not seen.

Where calls are short, all methods answer the first few questions, and only the learnt one and the best baseline go on.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from upswing.base.progress import Progress
from upswing.prompts.data.pool import Splits
from upswing.prompts.evaluation.methods import SIMPLEST_FIRST, Method, Methods, picks_for
from upswing.prompts.evaluation.report import FEWEST_QUESTIONS, Choice, Report, copied_method, paired_score
from upswing.prompts.models.protocol import ModelError
from upswing.prompts.rewards.calls import Call, CallLog
from upswing.runs.signals import HeldSignals

FOLDS = 3
# No further fold is learnt once so many questions put the policy ahead by so many standard errors.
SURE_QUESTIONS, SURE_ERRORS = 8, 3


class Table(NamedTuple):
    """Each method's `rewards` on the questions with these `numbers`, or on the first of them if it was screened out."""

    numbers: list[int]
    rewards: dict[Method, np.ndarray]


def compare(
    splits: Splits,
    calls: CallLog,
    methods: Methods,
    train_calls: Mapping[Method, int],
    counts: Mapping[str, int],
    *,
    seed: int,
    progress: bool,
    screened: int | None = None,
    choice: Choice | None = None,
) -> Report:
    """Score the methods of `train_calls` on `counts` questions of each split. Dev chooses, if no `choice` is made."""
    names, generator = list(train_calls), np.random.default_rng(seed)
    best: list[Method] = [choice.method if choice else "learnt"]
    evaluation_calls, tables, asked = dict.fromkeys(names, 0), dict[str, Table](), 0
    most = sum(screening_calls(len(names), count, screened) for count in counts.values())
    with interruptible_progress("compare", most, progress) as on_progress:
        before = calls.used

        def ask(names: Sequence[Method], numbers: list[int]) -> np.ndarray:
            wanted, counted = [calls_for(splits, methods, name, numbers) for name in names], set(calls.known)
            for name, own in zip(names, wanted, strict=True):
                evaluation_calls[name] += len(set(own) - counted)
                counted.update(own)
            done = calls.used - before
            rewards = calls.rewards([call for own in wanted for call in own], lambda more: on_progress(done + more))
            return rewards.reshape(len(names), -1)

        for split, count in counts.items():
            # A file may be sorted, so a cap keeps a random part of a split, not its start.
            numbers = generator.permutation(splits.unseen(split) or splits.numbers(split))[:count].tolist()
            first, rest, asked = sorted(numbers[:screened]), sorted(numbers[screened or count :]), asked + len(numbers)
            if table := screen(ask, names, first, rest, best[0]):
                tables[split] = table
            if split == "dev" and numbers and not choice:
                choice = None if table else Choice("nearest")
                best = best_methods(table.rewards) if table else ["nearest"]
    if not tables:
        raise ModelError("No held-out question got a whole answer under every method. Check the model's warnings.")

    scores, copy, copied = {}, {}, copied_method(best[0])
    for split, (numbers, rewards) in tables.items():
        scores[split] = {name: paired_score(own, rewards["learnt"]) for name, own in rewards.items()}
        if (copying := calls.copying_rewards(calls_for(splits, methods, copied, numbers))) is not None:
            copy[split] = paired_score(copying, rewards["learnt"])
    return Report(
        scores=scores,
        questions={split: len(table.numbers) for split, table in tables.items()},
        train_calls=dict(train_calls),
        evaluation_calls=evaluation_calls,
        chosen=best[0],
        tied=tuple(best[1:]),
        unanswered=asked - sum(len(table.numbers) for table in tables.values()),
        choice=choice,
        copy=copy,
        restricted_to=calls.model_reward.restricted_to if calls.model_reward else 0,
    )


def screen(
    ask: Callable[[Sequence[Method], list[int]], np.ndarray],
    names: Sequence[Method],
    first: list[int],
    rest: list[int],
    kept: Method = "learnt",
) -> Table | None:
    """All methods answer the `first` questions. The learnt one goes on, with the baseline that is `kept` or the best.

    `ask` gives the rewards `[methods, questions]`. A question that some method got no answer to is left out.
    """
    numbers, rewards, going = list[int](), dict.fromkeys(names, np.zeros(0)), list(names)
    for part in filter(None, (first, rest)):
        table = ask(going, part)
        answered = ~np.isnan(table).any(0)
        numbers += np.compress(answered, part).tolist()
        rewards |= {name: np.append(rewards[name], row[answered]) for name, row in zip(going, table, strict=True)}
        if not numbers:
            return None
        baseline = best_baseline(rewards) if kept == "learnt" else kept
        going = [name for name in names if name in ("learnt", baseline)]
    return Table(numbers, rewards) if numbers else None


def screening_calls(methods: int, questions: int, screened: int | None) -> int:
    """The most that `screen` takes."""
    return 2 * questions + (methods - 2) * min(questions, questions if screened is None else screened)


def calls_for(splits: Splits, methods: Methods, name: Method, numbers: Sequence[int]) -> list[Call]:
    return list(zip(numbers, picks_for(splits, methods, name, numbers), strict=True))


@contextmanager
def interruptible_progress(title: str, total: int, progress: bool) -> Iterator[Callable[[int], None]]:
    """Shows progress. After Ctrl-C or SIGTERM no request is begun, and those under way are waited for and kept."""
    with HeldSignals() as signals, Progress(title, total, unit="prompts", enabled=progress and total > 0) as bar:

        def on_progress(done: int) -> None:
            if signals.received:
                raise InterruptedError  # Leaving the block puts the signal in its place.
            bar.update(done, {})

        yield on_progress
        bar.update(total, {})


def best_methods(rewards: Mapping[Method, np.ndarray]) -> list[Method]:
    """The one to keep, from each one's rewards [Q], and then those that tie with it to within a standard error."""
    names, best = _finalists(rewards), best_baseline(rewards)
    if "learnt" in rewards and is_ahead(rewards["learnt"] - rewards[best]):
        return ["learnt"]
    return [best, *(method for method in names if method != best and not is_ahead(rewards[best] - rewards[method]))]


def best_baseline(rewards: Mapping[Method, np.ndarray]) -> Method:
    """Of equals, the simplest."""
    baselines = [method for method in _finalists(rewards) if method != "learnt"]
    if len(rewards[baselines[0]]) < FEWEST_QUESTIONS:  # Then a simpler one may well draw level by luck.
        baselines.sort(key=lambda method: method != "nearest")
    return max(baselines, key=lambda method: math.fsum(rewards[method]))


def _finalists(rewards: Mapping[Method, np.ndarray]) -> list[Method]:
    most = max(map(len, rewards.values()))
    return [method for method in SIMPLEST_FIRST if method in rewards and len(rewards[method]) == most]


def is_ahead(leads: np.ndarray, errors: float = 1) -> bool:
    """Whether the mean of `leads` [Q] is above zero by more than so many standard errors."""
    error = leads.std(ddof=1) / np.sqrt(len(leads)) if len(leads) > 1 else 0.0
    return bool(len(leads) and leads.mean() > errors * error * (1 + 1e-9))


def choose_on_train(
    splits: Splits,
    calls: CallLog,
    methods: Methods,
    names: Sequence[Method],
    learnt_without: Callable[[Sequence[int]], Methods],
    on_progress: Callable[[int], None],
    *,
    count: int,
    seed: int,
    screened: int | None = None,
) -> Choice:
    """Choose among `names` on `count` training questions. With none, it is nearest neighbour, where learning starts."""
    if not count or list(names) == ["nearest"] or _is_nearest_unbeaten(splits, calls, methods, names):
        return Choice("nearest")
    before, drawn = calls.used, np.random.default_rng(seed).permutation(splits.sizes["train"])[:count].tolist()

    def rewards_of(chooser: Methods, name: Method, numbers: list[int]) -> np.ndarray:
        done = calls.used - before
        return calls.rewards(calls_for(splits, chooser, name, numbers), lambda more: on_progress(done + more))

    def ask(names: Sequence[Method], numbers: list[int]) -> np.ndarray:
        return np.stack([rewards_of(methods, name, numbers) for name in names])

    if not (table := screen(ask, names, drawn[:screened], drawn[screened or count :])):
        return Choice("nearest", calls=calls.used - before)
    (numbers, rewards), baseline = table, best_baseline(table.rewards)
    chosen, unseen = best_methods(rewards)[0], np.zeros(0)
    # Where the baseline has the lowest reward on every question, there is nothing to lose.
    if chosen == "learnt" and rewards[baseline].max() > np.nanmin(list(calls.known.values())):
        size = math.ceil(splits.sizes["train"] / FOLDS)
        for fold in (numbers[start : start + size] for start in range(0, len(numbers), size)):
            unseen = np.append(unseen, rewards_of(learnt_without(fold), "learnt", fold))
            leads = unseen - rewards[baseline][: len(unseen)]
            leads = leads[~np.isnan(leads)]
            if len(leads) >= SURE_QUESTIONS and is_ahead(leads, SURE_ERRORS):
                break
        if not is_ahead(leads):
            chosen = baseline
    means = {name: float(each.mean()) for name, each in rewards.items() if len(each) == len(numbers)}
    cross_validated = float(np.nanmean(unseen)) if np.isfinite(unseen).any() else None
    return Choice(chosen, len(numbers), calls.used - before, means, cross_validated)


def _is_nearest_unbeaten(splits: Splits, calls: CallLog, methods: Methods, names: Sequence[Method]) -> bool:
    """Whether only learning competes, and has seen nearest neighbour get the highest reward whenever it was tried."""
    if set(names) != {"nearest", "learnt"}:
        return False
    numbers = splits.numbers("train")
    known = {call: reward for call, reward in calls.known.items() if not math.isnan(reward)}
    tried = known.keys() & calls_for(splits, methods, "nearest", numbers)
    return len(tried) >= FEWEST_QUESTIONS and min(known[call] for call in tried) == max(known.values())
