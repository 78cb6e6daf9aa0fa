"""Warnings about a run whose result may not mean what it seems to."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from upswing.base.guards import Alerts
from upswing.prompts.examples import Example, excerpt, folded
from upswing.prompts.ledger import Ledger
from upswing.prompts.task import Task

# Calls with one and the same reward: after the first count it is said, and after the second learning stops.
CONSTANT_WARNING, CONSTANT_STOP = 200, 1000
COLLAPSED_SHARE, LOW_SAMPLE_SHARE = 0.95, 0.02


def check_overlap(alerts: Alerts, splits: Mapping[str, Sequence[Example]]) -> None:
    trained = {folded(question.input) for question in splits["train"]}
    for name in ("dev", "test"):
        if seen := [question for question in splits[name] if folded(question.input) in trained]:
            alerts.warn(
                "split-overlap",
                f"{len(seen):,} of the {len(splits[name]):,} {name} questions are also training questions, "
                f"such as {excerpt(seen[0].input)}. That flatters the learnt selector. "
                "Remove them from one split.",
            )


def check_rewards(alerts: Alerts, ledger: Ledger, *, finished: bool) -> bool:
    """Warn if every reward has been the same. Returns whether further calls would be a waste."""
    scored = [call for call, reward in ledger.known.items() if not math.isnan(reward)]
    if not scored or ledger.varied() or not (finished or len(scored) >= CONSTANT_WARNING):
        return False
    alerts.warn(
        "constant-reward",
        f"The reward was always {ledger.known[scored[0]]:g} in the first {len(scored):,} calls, so it "
        f"carries no information to learn from. For example, {ledger.describe(scored[0])}. Check "
        f"the scorer and the template. Learning stops if {CONSTANT_STOP:,} calls all get the same reward.",
    )
    return len(scored) >= CONSTANT_STOP


def check_weights(alerts: Alerts, metrics: Mapping[str, float]) -> None:
    if (share := metrics.get("effective_sample_share", 1.0)) < LOW_SAMPLE_SHARE:
        alerts.warn(
            "low-effective-sample-size",
            f"AWR's weights leave an effective {share:.1%} of each batch in round {metrics['round']}, "
            "so a few episodes decide every update. Raise beta or lower max_weight.",
        )


def check_collapse(alerts: Alerts, task: Task, favourites: Sequence[tuple[int, ...]]) -> None:
    """`favourites` are the learnt policy's picks for the training questions."""
    ((picks, count),) = Counter(frozenset(picks) for picks in favourites).most_common(1)
    if len(favourites) > 1 and len(task.pool) > len(picks) and count >= COLLAPSED_SHARE * len(favourites):
        shown = ", ".join(excerpt(example.input, 40) for example in task.pool.take(sorted(picks)))
        alerts.warn(
            "collapse",
            f"The policy has collapsed onto one set: {count:,} of {len(favourites):,} training questions get "
            f"{shown}. If that set suits them all, a fixed prompt will do. If not, raise entropy_weight, "
            "or use an encoder that tells the questions apart.",
        )
