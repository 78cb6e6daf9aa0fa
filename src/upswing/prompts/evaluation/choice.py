"""Which method a run keeps: the best baseline, unless the learnt selector is shown to beat it.

With no dev split, the training questions decide. A policy may know those by heart, so it is cross-validated: learnt
again from the paid rewards of the other questions, and scored on those that it has not seen.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from upswing.prompts.data.pool import Splits
from upswing.prompts.evaluation.methods import SIMPLEST_FIRST, Method, Methods, picks_for
from upswing.prompts.evaluation.report import FEWEST_QUESTIONS, Choice
from upswing.prompts.rewards.calls import CallLog

FOLDS = 3
# No further fold is learnt once so many questions put the policy ahead by so many standard errors.
SURE_QUESTIONS, SURE_ERRORS = 8, 3


def best_methods(rewards: Mapping[Method, np.ndarray]) -> list[Method]:
    """The one to keep, from each one's rewards [Q], and then those that tie with it to within a standard error."""
    names = [method for method in SIMPLEST_FIRST if method in rewards]
    baselines = [method for method in names if method != "learnt"]
    if len(rewards[names[0]]) < FEWEST_QUESTIONS:  # Then a simpler one may well draw level by luck.
        baselines.sort(key=lambda method: method != "nearest")
    best = max(baselines, key=lambda method: math.fsum(rewards[method]))
    if "learnt" in rewards and is_ahead(rewards["learnt"] - rewards[best]):
        return ["learnt"]
    return [best, *(method for method in names if method != best and not is_ahead(rewards[best] - rewards[method]))]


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
) -> Choice:
    """Choose among `names` on `count` training questions. With none, it is nearest neighbour, where learning starts."""
    if not count or list(names) == ["nearest"] or _is_nearest_unbeaten(splits, calls, methods, names):
        return Choice("nearest")
    before = len(calls.known)
    numbers = np.random.default_rng(seed).permutation(splits.sizes["train"])[:count]

    def rewards_of(chooser: Methods, name: Method, questions: np.ndarray) -> np.ndarray:
        listed, done = questions.tolist(), len(calls.known) - before
        wanted = list(zip(listed, picks_for(splits, chooser, name, listed), strict=True))
        return calls.rewards(wanted, lambda more: on_progress(done + more))

    table = np.stack([rewards_of(methods, name, numbers) for name in names])
    answered = ~np.isnan(table).any(0)
    numbers, rewards = numbers[answered], dict(zip(names, table[:, answered], strict=True))
    if not len(numbers):
        return Choice("nearest", calls=len(calls.known) - before)
    baseline = best_methods({name: rewards[name] for name in names if name != "learnt"})[0]
    chosen, unseen = best_methods(rewards)[0], np.zeros(0)
    # Where the baseline has the lowest reward on every question, there is nothing to lose.
    if chosen == "learnt" and rewards[baseline].max() > np.nanmin(list(calls.known.values())):
        size = math.ceil(splits.sizes["train"] / FOLDS)
        for fold in np.split(numbers, range(size, len(numbers), size)):
            unseen = np.append(unseen, rewards_of(learnt_without(fold.tolist()), "learnt", fold))
            leads = unseen - rewards[baseline][: len(unseen)]
            leads = leads[~np.isnan(leads)]
            if len(leads) >= SURE_QUESTIONS and is_ahead(leads, SURE_ERRORS):
                break
        if not is_ahead(leads):
            chosen = baseline
    means = {name: float(each.mean()) for name, each in rewards.items()}
    cross_validated = float(np.nanmean(unseen)) if np.isfinite(unseen).any() else None
    return Choice(chosen, len(numbers), len(calls.known) - before, means, cross_validated)


def _is_nearest_unbeaten(splits: Splits, calls: CallLog, methods: Methods, names: Sequence[Method]) -> bool:
    """Whether only learning competes, and has seen nearest neighbour get the highest reward whenever it was tried."""
    if set(names) != {"nearest", "learnt"}:
        return False
    numbers = splits.numbers("train")
    known = {call: reward for call, reward in calls.known.items() if not math.isnan(reward)}
    tried = known.keys() & zip(numbers, picks_for(splits, methods, "nearest", numbers), strict=True)
    return len(tried) >= FEWEST_QUESTIONS and min(known[call] for call in tried) == max(known.values())
