"""What is checked before a run goes on: that its reward is the one that it has learnt from, and any higher limits."""

import dataclasses
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from upswing.base.errors import ConfigError
from upswing.base.guards import Alerts
from upswing.prompts import saving
from upswing.prompts.evaluation.comparison import interruptible_progress
from upswing.prompts.planning import run_budget
from upswing.prompts.rewards.calls import CallLog
from upswing.prompts.rewards.costs import Journal, UsageMeter
from upswing.prompts.rewards.model_reward import ModelReward, Reward
from upswing.prompts.saving import CODE
from upswing.prompts.settings import Settings
from upswing.runs.folder import CONFIG, RunFolder

MOST_RECHECKED = 8  # The most calls that are spent on telling whether edited code gives other rewards.
# These pick the same examples however long the policy learns, so their calls serve the next comparison too.
STABLE_METHODS = "zero-shot", "random", "nearest"


def require_same_rewards(run: RunFolder, reward: Reward) -> None:
    """Code may be fixed after a crash. Then the cached answers are scored again, and a few others are asked for."""
    if not isinstance(reward, ModelReward):
        return
    settings, anew = saving.settings_of(run), "Start a new run: with the same cache, no answer is paid for twice."
    if settings.template not in (None, reward.template):
        raise ConfigError(f"{run.path} got its rewards with {settings.template}. Give that template. {anew}")
    code = reward.fingerprint()
    if run.config.get(CODE, code) == code:
        return
    calls = _paid_calls(run, reward, Alerts())
    if changed := calls.changed(MOST_RECHECKED):
        raise ConfigError(
            f"The model or the scorer has changed, and gives other rewards than {run.path} has learnt "
            f"from: {calls.describe(changed[0])}. {anew} If they differ only by chance, delete {CODE} from {CONFIG}."
        )
    run.update_config({CODE: code})


def rescore_held_out(run: RunFolder, reward: Reward, alerts: Alerts, *, progress: bool) -> None:
    """Migrate a run with no fingerprint, whose local model may have been given other tokens for the same prompts.

    What it has learnt still serves. Its comparison must not set old answers against new ones, and these cost no money.
    """
    if CODE in run.config or not isinstance(reward, ModelReward) or not reward.has_token_conventions:
        return
    calls, trained = _paid_calls(run, reward, alerts), run.load("questions")["sizes"]["train"]
    held_out = [call for call in calls.paid if call[0] >= trained]
    alerts.warn(
        "earlier-tokens",
        f"{run.path} was begun by a version of Upswing that may have given this model other tokens for a prompt. "
        f"Learning keeps the rewards that it has, and the {len(held_out):,} held-out prompts answered so far are asked "
        "again, so the comparison is fair. To learn from this version's tokens alone, start a new run.",
    )
    with interruptible_progress("rescore", len(held_out), progress) as on_progress:
        calls.pay(held_out, on_progress)
    run.update_config({CODE: reward.fingerprint()})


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
        may_fall = name == "max_cost" and not finished
        if before[name] is not None and limit < before[name] and not may_fall:
            raise ConfigError(f"{name} counts from the run's start, and was {before[name]:,}. Give a higher one.")
    if finished or (new.max_calls, new.learning.train_calls) != (old.max_calls, old.learning.train_calls):
        new = _rescheduled(run, old, new, finished)
    run.update_config({"settings": dataclasses.asdict(new)})


def _paid_calls(run: RunFolder, reward: Reward, alerts: Alerts) -> CallLog:
    meter = UsageMeter(saving.settings_of(run).prices, journal=run.path / saving.TOKENS)
    return CallLog(saving.load_splits(run), reward, alerts, meter, journal=run.path / saving.REWARDS)


def _rescheduled(run: RunFolder, old: Settings, new: Settings, finished: bool) -> Settings:
    state, sizes = run.load_to_resume(), run.load("questions")["sizes"]
    learnt, paid = state["ledger"].get("used", len(state["ledger"]["rewards"])) if state else 0, set[Any]()
    Journal(run.path / saving.REWARDS).replay(lambda number, picks, *rest: paid.add((number, tuple(picks), rest[2:])))
    # After a screening, the next comparison may go on with other methods.
    report = (saving.newest_selector(run) or {})["report"] if finished else None
    if run_budget(old, sizes).screened is not None:
        report = None
    reusable = sum(report["evaluation_calls"].get(method, 0) for method in STABLE_METHODS) if report else 0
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
