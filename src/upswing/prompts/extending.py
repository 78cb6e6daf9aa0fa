"""Gives a run higher limits. It goes on from its policy, its replay and every reward that it paid for."""

import dataclasses
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from upswing.base.errors import ConfigError
from upswing.prompts import saving
from upswing.prompts.budget import run_budget
from upswing.prompts.journal import CallJournal
from upswing.prompts.settings import Settings
from upswing.runs.folder import RunFolder

# These pick the same examples however long the policy learns, so their calls serve the next comparison too.
UNLEARNT = "zero-shot", "random", "nearest"


def extend(run: RunFolder, limits: Mapping[str, Any]) -> None:
    """Write those of `train_calls`, `patience`, `max_calls` and `max_cost` that are not None into the run's config."""
    old = saving.settings_of(run)
    given = {name: limit for name, limit in limits.items() if limit is not None}
    new = replace(
        old,
        max_calls=given.get("max_calls", old.max_calls),
        prices=replace(old.prices, max_cost=given.get("max_cost", old.prices.max_cost)),
        learning=replace(old.learning, **{name: given[name] for name in ("train_calls", "patience") if name in given}),
    )
    if new == old:
        return
    before = vars(old) | vars(old.prices) | vars(old.learning)
    finished = saving.is_finished(run)
    for name, limit in given.items():
        if before[name] is not None and limit < before[name] and (finished or name != "max_cost"):
            raise ConfigError(f"{name} counts from the run's start, and was {before[name]:,}. Give a higher one.")
    if finished or (new.max_calls, new.learning.train_calls) != (old.max_calls, old.learning.train_calls):
        new = _rescheduled(run, old, new, finished)
    run.update_config({"settings": dataclasses.asdict(new)})


def _rescheduled(run: RunFolder, old: Settings, new: Settings, finished: bool) -> Settings:
    state, sizes = run.load_to_resume(), run.load("questions")["sizes"]
    learnt, paid = len(state["ledger"]["rewards"]) if state else 0, list[None]()
    CallJournal(run.path / saving.REWARDS).replay(lambda *_: paid.append(None))
    report = finished and (saving.newest_selector(run) or {})["report"]
    reusable = sum(report["evaluation_calls"].get(method, 0) for method in UNLEARNT) if report else 0
    new = replace(new, extensions=old.extensions + 1, spent_calls=max(len(paid) - learnt - reusable, 0))
    before, after = run_budget(old, sizes), run_budget(new, sizes)
    if after.dev < before.dev or after.test < before.test:
        new = replace(new, spent_calls=max(len(paid) - learnt, 0))
        after = run_budget(new, sizes)
    if after.train <= learnt < new.learning.train_calls and after.dev + after.test <= before.dev + before.test:
        raise ConfigError(
            f"max_calls is {new.max_calls:,}, of which {len(paid):,} are spent. That leaves none for more learning "
            "beside a new comparison. Give a higher max_calls."
        )
    return new.scheduled(state["round"] if state else 0, after.train - learnt)
