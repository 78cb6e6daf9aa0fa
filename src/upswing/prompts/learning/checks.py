"""Warnings about a run whose result may not mean what it seems to."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from upswing.base.guards import Alerts
from upswing.base.tables import column_key
from upswing.prompts.data.examples import INPUT_NAMES, Example, excerpt, normalize_text
from upswing.prompts.data.pool import Splits
from upswing.prompts.rewards.calls import CallLog
from upswing.prompts.rewards.templates import Template

CONSTANT = "constant-reward"
COLLAPSED_SHARE, LOW_SAMPLE_SHARE = 0.95, 0.02


def also_trained(splits: Mapping[str, Sequence[Example]], name: str) -> list[Example]:
    trained = {normalize_text(question.text) for question in splits["train"]}
    return [question for question in splits[name] if normalize_text(question.text) in trained]


def check_overlap(alerts: Alerts, splits: Mapping[str, Sequence[Example]]) -> None:
    for name in ("dev", "test"):
        if seen := also_trained(splits, name):
            outcome = "They are not compared"
            if len(seen) == len(splits[name]):
                outcome = "Their scores flatter the learnt selector, and have no say in which method is kept"
            alerts.warn(
                "split-overlap",
                f"{len(seen):,} of the {len(splits[name]):,} {name} questions are also training questions, "
                f"such as {excerpt(seen[0].text)}. {outcome}. Remove them from one split.",
            )


def check_braces(alerts: Alerts, template: Template, examples: Sequence[Example]) -> None:
    columns = {column_key(name) for example in examples for name in (*example.fields, *example.metadata)}
    if names := [name for name in template.undeclared() if column_key(name) in columns | set(INPUT_NAMES)]:
        alerts.warn(
            "undeclared-field",
            f"{{{names[0]}}} in the template is text, so every prompt shows it just so. To fill it in from a column "
            f"of that name, declare it: --fields {' '.join([*template.fields, *names])}, "
            "or fields= of read_examples and of Template.",
        )


def equal_rewards(calls: CallLog) -> int:
    """How many calls have been scored, if all got one reward, and otherwise 0."""
    return 0 if calls.varied() else sum(not math.isnan(reward) for reward in calls.known.values())


def check_rewards(alerts: Alerts, calls: CallLog, *, stopped: bool) -> None:
    """Warn if every reward has been the same, which may have `stopped` learning."""
    if count := equal_rewards(calls):
        call = next(call for call, reward in calls.known.items() if not math.isnan(reward))
        stop = " Learning has stopped, and few questions are compared. If all is well, resume with more patience."
        alerts.warn(
            CONSTANT,
            f"The reward was always {calls.known[call]:g} in {count:,} calls, so it carries no information to learn "
            f"from. For example, {calls.describe(call)}. Check the scorer and the template.{stop if stopped else ''}",
        )


def check_weights(alerts: Alerts, metrics: Mapping[str, float]) -> None:
    if (share := metrics.get("effective_samples", 1.0)) < LOW_SAMPLE_SHARE:
        alerts.warn(
            "low-effective-sample-size",
            f"AWR's weights leave an effective {share:.1%} of each batch in round {metrics['round']}, "
            "so a few episodes decide every update. Raise beta or lower max_weight.",
        )


def check_collapse(alerts: Alerts, splits: Splits, policy_picks: Sequence[tuple[int, ...]]) -> None:
    """`policy_picks` are the learnt policy's picks for the training questions."""
    ((picks, count),) = Counter(frozenset(picks) for picks in policy_picks).most_common(1)
    if len(policy_picks) > 1 and len(splits.pool) > len(picks) and count >= COLLAPSED_SHARE * len(policy_picks):
        shown = ", ".join(excerpt(example.text, 40) for example in splits.pool.take(sorted(picks)))
        alerts.warn(
            "collapse",
            f"The policy has collapsed onto one set: {count:,} of {len(policy_picks):,} training questions get "
            f"{shown}. If that set suits them all, a fixed prompt will do. If not, raise entropy_weight, "
            "or use an encoder that tells the questions apart.",
        )
