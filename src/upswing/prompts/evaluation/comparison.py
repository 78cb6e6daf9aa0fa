"""Scores every method on the same questions, and keeps the best baseline unless the learnt selector beats it.

With no dev split, the training questions decide. A policy may know those by heart, so it is cross-validated: learnt
again from the paid rewards of the other questions, and scored on those that it has not seen.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from upswing.base.progress import Progress
from upswing.prompts.data.pool import Splits
from upswing.prompts.evaluation.methods import SIMPLEST_FIRST, Method, Methods, picks_for
from upswing.prompts.evaluation.report import FEWEST_QUESTIONS, Choice, Report, paired_scores
from upswing.prompts.models.protocol import ModelError
from upswing.prompts.rewards.calls import CallLog
from upswing.runs.signals import HeldSignals

FOLDS = 3
# No further fold is learnt once so many questions put the policy ahead by so many standard errors.
SURE_QUESTIONS, SURE_ERRORS = 8, 3


def compare(
    splits: Splits,
    calls: CallLog,
    methods: Methods,
    train_calls: Mapping[Method, int],
    counts: Mapping[str, int],
    *,
    seed: int,
    progress: bool,
    choice: Choice | None = None,
) -> Report:
    """Score the methods of `train_calls` on `counts` questions of each split. Dev chooses, if no `choice` is made."""
    names, generator = list(train_calls), np.random.default_rng(seed)
    # A file may be sorted, so a cap keeps a random part of a split, not its start.
    numbers: list[int] = []
    for split, count in counts.items():
        shuffled = generator.permutation(splits.unseen(split) or splits.numbers(split))
        numbers += sorted(shuffled[:count].tolist())
    wanted = {name: list(zip(numbers, picks_for(splits, methods, name, numbers), strict=True)) for name in names}
    evaluation_calls, counted = {}, set(calls.known)
    for name in names:
        evaluation_calls[name] = len(set(wanted[name]) - counted)
        counted.update(wanted[name])
    with interruptible_progress("compare", len(names) * len(numbers), progress) as on_progress:
        table = calls.rewards([call for name in names for call in wanted[name]], on_progress).reshape(len(names), -1)

    answered, in_dev = ~np.isnan(table).any(0), np.isin(numbers, splits.numbers("dev"))
    kept = {split: mask for split, mask in {"dev": answered & in_dev, "test": answered & ~in_dev}.items() if mask.any()}
    if not kept:
        raise ModelError("No held-out question got a whole answer under every method. Check the model's warnings.")
    rewards = {split: dict(zip(names, table[:, mask], strict=True)) for split, mask in kept.items()}
    if in_dev.any() and "dev" not in rewards:
        choice = choice or Choice("nearest")
    best: list[Method] = ["learnt"]
    if choice:
        best = [choice.method]
    elif "dev" in rewards:
        best = best_methods(rewards["dev"])
    return Report(
        scores={split: paired_scores(each) for split, each in rewards.items()},
        questions={split: int(mask.sum()) for split, mask in kept.items()},
        train_calls=dict(train_calls),
        evaluation_calls=evaluation_calls,
        chosen=best[0],
        tied=tuple(best[1:]),
        unanswered=int((~answered).sum()),
        choice=choice,
    )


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
