"""Scores every method on the held-out questions, and chooses the one to keep."""

from collections.abc import Sequence

import numpy as np

from upswing.base.progress import Progress
from upswing.prompts.budget import Budget
from upswing.prompts.fixed_set import best_fixed_set
from upswing.prompts.ledger import BATCH, Ledger
from upswing.prompts.methods import TITLES, Method, Methods
from upswing.prompts.models.protocol import ModelError
from upswing.prompts.policy import SelectionPolicy
from upswing.prompts.report import Report, paired_scores
from upswing.prompts.task import Task


def compared_methods(zero_shot: bool) -> list[Method]:
    return [method for method in TITLES if zero_shot or method != "zero-shot"]


def picks_for(task: Task, methods: Methods, method: Method, numbers: Sequence[int]) -> list[tuple[int, ...]]:
    """What `method` picks for the questions with these numbers."""
    picks = []
    for start in range(0, len(numbers), BATCH):
        batch = list(numbers[start : start + BATCH])
        texts = [task.questions[number].input for number in batch]
        picks += methods.picks(method, texts, task.question_vectors[batch], task.offered(batch))
    return picks


def compare(
    task: Task,
    ledger: Ledger,
    policy: SelectionPolicy,
    budget: Budget,
    *,
    zero_shot: bool,
    seed: int,
    progress: bool,
) -> tuple[Methods, Report]:
    """Find the best fixed set, then score all methods. Only dev has a say in the choice."""
    names = compared_methods(zero_shot)
    train_calls, evaluation_calls = dict.fromkeys(names, 0), dict.fromkeys(names, 0)
    train_calls["learnt"] = len(ledger.known)
    rewards: dict[Method, np.ndarray] = {}
    generator = np.random.default_rng(seed)
    # A file may be sorted, so a cap keeps a random part of a split, not its start.
    dev = sorted(generator.permutation(task.split("dev"))[: budget.dev].tolist())
    numbers = dev + sorted(generator.permutation(task.split("test"))[: budget.test].tolist())

    with Progress("compare", budget.fixed + len(names) * len(numbers), unit="prompts", enabled=progress) as bar:
        favourites = picks_for(task, Methods(policy, (), seed), "learnt", task.split("train"))
        methods = Methods(policy, best_fixed_set(task, ledger, favourites, calls=budget.fixed, seed=seed), seed)
        train_calls["fixed"] = len(ledger.known) - train_calls["learnt"]
        for done, name in enumerate(names):
            calls, before = (
                list(zip(numbers, picks_for(task, methods, name, numbers), strict=True)),
                len(ledger.known),
            )
            for end in range(BATCH, len(calls) + BATCH, BATCH):
                ledger.rewards(calls[end - BATCH : end])
                bar.update(budget.fixed + done * len(calls) + min(end, len(calls)), {"calls": len(ledger.known)})
            rewards[name], evaluation_calls[name] = ledger.rewards(calls), len(ledger.known) - before

    answered = ~np.isnan(np.stack(list(rewards.values()))).any(0)
    in_dev = np.arange(len(numbers)) < len(dev)
    kept = {split: mask for split, mask in {"dev": answered & in_dev, "test": answered & ~in_dev}.items() if mask.any()}
    if not kept:
        raise ModelError("The model declined a prompt for every held-out question. Check its content filter.")
    scores = {split: paired_scores({name: rewards[name][mask] for name in names}) for split, mask in kept.items()}
    # A tie goes to the later method, and so to the learnt one first.
    chosen = max(reversed(names), key=lambda name: scores["dev"][name].mean) if "dev" in scores else "learnt"
    questions = {split: int(mask.sum()) for split, mask in kept.items()}
    return methods, Report(scores, questions, train_calls, evaluation_calls, chosen)
