"""Scores every method on the same held-out questions, and chooses the one to keep."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from upswing.base.progress import Progress
from upswing.prompts.data.pool import Splits
from upswing.prompts.evaluation.choice import best_methods
from upswing.prompts.evaluation.fixed_set import best_fixed_set
from upswing.prompts.evaluation.methods import Method, Methods, picks_for
from upswing.prompts.evaluation.report import Choice, Report, paired_scores
from upswing.prompts.learning.policy import SelectionPolicy
from upswing.prompts.models.protocol import ModelError
from upswing.prompts.rewards.calls import CallLog
from upswing.runs.signals import HeldSignals


def with_fixed_set(
    splits: Splits, calls: CallLog, policy: SelectionPolicy, budget: int, *, seed: int, progress: bool
) -> Methods:
    """All methods, once the best fixed set is found."""
    policy_picks = picks_for(splits, Methods(policy, (), seed), "learnt", splits.numbers("train"))
    with interruptible_progress("fixed set", budget, progress) as on_progress:
        return Methods(policy, best_fixed_set(splits, calls, policy_picks, on_progress, budget=budget, seed=seed), seed)


def compare(
    splits: Splits,
    calls: CallLog,
    methods: Methods,
    train_calls: Mapping[Method, int],
    *,
    dev: int,
    test: int,
    seed: int,
    progress: bool,
    choice: Choice | None = None,
) -> Report:
    """Score the methods that `train_calls` names, on so many `dev` and `test` questions.

    Dev chooses among them, unless the `choice` is made.
    """
    names, generator = list(train_calls), np.random.default_rng(seed)
    # A file may be sorted, so a cap keeps a random part of a split, not its start.
    numbers: list[int] = []
    for split, count in {"dev": dev, "test": test}.items():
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
def interruptible_progress(title: str, total: int, progress: bool) -> Iterator[Callable[[int], None]]:
    """Shows progress. After Ctrl-C or SIGTERM no request is begun, and those under way are waited for and kept."""
    with HeldSignals() as signals, Progress(title, total, unit="prompts", enabled=progress and total > 0) as bar:

        def on_progress(done: int) -> None:
            if signals.received:
                raise InterruptedError  # Leaving the block puts the signal in its place.
            bar.update(done, {})

        yield on_progress
        bar.update(total, {})
