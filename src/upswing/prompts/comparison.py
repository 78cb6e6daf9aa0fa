"""Scores every method on the same held-out questions, and chooses the one to keep."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from upswing.base.progress import Progress
from upswing.prompts.budget import Budget
from upswing.prompts.calls import CallLog
from upswing.prompts.choosing import best_methods
from upswing.prompts.fixed_set import best_fixed_set
from upswing.prompts.methods import TITLES, Method, Methods, picks_for
from upswing.prompts.models.protocol import ModelError
from upswing.prompts.policy import SelectionPolicy
from upswing.prompts.report import Choice, Report, paired_scores
from upswing.prompts.splits import Splits
from upswing.runs.signals import HeldSignals


def compared_methods(zero_shot: bool) -> list[Method]:
    return [method for method in TITLES if zero_shot or method != "zero-shot"]


def with_fixed_set(
    splits: Splits, calls: CallLog, policy: SelectionPolicy, budget: int, *, seed: int, progress: bool
) -> Methods:
    """All methods, once the best fixed set is found."""
    favourites = picks_for(splits, Methods(policy, (), seed), "learnt", splits.numbers("train"))
    with watching("fixed set", budget, progress) as watch:
        return Methods(policy, best_fixed_set(splits, calls, favourites, watch, budget=budget, seed=seed), seed)


def compare(
    splits: Splits,
    calls: CallLog,
    methods: Methods,
    budget: Budget,
    train_calls: Mapping[Method, int],
    *,
    seed: int,
    progress: bool,
    choice: Choice | None = None,
) -> Report:
    """Score the methods that `train_calls` names. Dev chooses among them, unless the `choice` is made."""
    names, generator = list(train_calls), np.random.default_rng(seed)
    # A file may be sorted, so a cap keeps a random part of a split, not its start.
    dev = sorted(generator.permutation(splits.unseen("dev") or splits.numbers("dev"))[: budget.dev].tolist())
    test = sorted(generator.permutation(splits.unseen("test") or splits.numbers("test"))[: budget.test].tolist())
    numbers = dev + test
    wanted = {name: list(zip(numbers, picks_for(splits, methods, name, numbers), strict=True)) for name in names}
    evaluation_calls, counted = {}, set(calls.known)
    for name in names:
        evaluation_calls[name] = len(set(wanted[name]) - counted)
        counted.update(wanted[name])
    with watching("compare", len(names) * len(numbers), progress) as watch:
        table = calls.rewards([call for name in names for call in wanted[name]], watch).reshape(len(names), -1)

    answered, in_dev = ~np.isnan(table).any(0), np.arange(len(numbers)) < len(dev)
    kept = {split: mask for split, mask in {"dev": answered & in_dev, "test": answered & ~in_dev}.items() if mask.any()}
    if not kept:
        raise ModelError("No held-out question got a whole answer under every method. Check the model's warnings.")
    rewards = {split: dict(zip(names, table[:, mask], strict=True)) for split, mask in kept.items()}
    if dev and "dev" not in rewards:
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
def watching(title: str, total: int, progress: bool) -> Iterator[Callable[[int], None]]:
    """Shows progress. After Ctrl-C or SIGTERM no request is begun, and those under way are waited for and kept."""
    with HeldSignals() as signals, Progress(title, total, unit="prompts", enabled=progress and total > 0) as bar:

        def watch(done: int) -> None:
            if signals.received:
                raise InterruptedError  # Leaving the block puts the signal in its place.
            bar.update(done, {})

        yield watch
        bar.update(total, {})
