"""Which policy a run returns, where it has limits to keep or a rule to match. As a rule it is the last."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from upswing.agents.evaluation import MAX_ENVS
from upswing.base.guards import Alerts
from upswing.base.progress import format_number
from upswing.nn.policy import Policy
from upswing.training.judge import SURE, Judge, Trial, Weights, standard_error

MARKS = 0.5, 0.7, 0.8, 0.9, 0.95  # The progress at which a copy is kept.
MOST_ALLOWANCES = 4  # Once trials have taken so many, no further copy is tried.
UNMET, BELOW_RULE = "limit-unmet", "below-rule"


class Shortlist:
    """`returned` has the `policy` that was chosen, and whether it is `randomized`, until training goes on.

    `rule` is None until the rule has been imitated. Then it has the rule's `returns`, whether it `keeps_limits`, and
    the weights of its `clone`.
    """

    def __init__(self, policy: Policy, alerts: Alerts) -> None:
        self._policy, self._alerts, self._copies = policy, alerts, list[Weights]()
        self.returned: dict[str, Any] | None = None
        self.rule: dict[str, Any] | None = None

    def follow(self, before: float, progress: float) -> None:
        """Call it after each update, with the share of the budget that was spent before and after."""
        self.returned = None
        if any(before < mark <= progress < 1 for mark in MARKS):
            self._copies = [self._copy(), *self._copies][: len(MARKS)]

    def note_rule(self, trial: Trial) -> None:
        self.rule = {"returns": trial.returns, "keeps_limits": trial.keeps_limits, "clone": self._copy()}

    def choose(self, judge: Judge, steps: int, usual_length: float) -> Trial:
        """Try the last, and then ever older ones, until one will do. Failing that, return the best of them."""
        rule, tried = self.rule, list[tuple[Trial, Weights]]()
        episodes, began = len(rule["returns"]) if rule else MAX_ENVS, judge.steps
        for weights in (self._copy(), *self._copies, clone := rule and rule["clone"]):
            is_spent = judge.steps - began > MOST_ALLOWANCES * judge.allowance(steps)
            if weights and (weights is clone or not is_spent):
                tried.append((trial := judge.trial(weights, episodes, usual_length, steps), weights))
                if trial.keeps_limits and self._lead(trial) >= 0:
                    break
        trial, weights = max(tried, key=lambda each: each[0].rank)
        self.returned = {"policy": weights, "randomized": trial.randomized}
        self._report(trial)
        return trial

    def state(self) -> dict[str, Any]:
        state = {"shortlist": {"copies": self._copies, "rule": self.rule}}
        return state | {"returned": self.returned} if self.returned else state

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._copies, self.rule = state["shortlist"]["copies"], state["shortlist"]["rule"]
        self.returned = state.get("returned")

    def _copy(self) -> Weights:
        return {name: part.detach().cpu().clone() for name, part in self._policy.state_dict().items()}

    def _lead(self, trial: Trial) -> float:
        """Over the rule, on the same episodes. One that breaks a limit is no rival."""
        if not (self.rule and self.rule["keeps_limits"]):
            return 0.0
        theirs = self.rule["returns"]
        return float(np.mean(trial.returns[: len(theirs)] - theirs)) if trial.episodes else -np.inf

    def _report(self, trial: Trial) -> None:
        self._alerts.findings[:] = [each for each in self._alerts.findings if each.code not in (UNMET, BELOW_RULE)]
        if not trial.keeps_limits:
            costs = {name: trial.cost(name)[0] for name in trial.limits}
            found = "has " + " and ".join(
                f"{name} {costs[name]:.4g} against {most:g}" for name, most in trial.limits.items()
            )
            if not trial.episodes:
                found = "never ends its episodes"
            elif unseen := [name for name in costs if costs[name] == np.inf]:
                found = f"was tried on an env whose info has no {unseen[0]!r}"
            self._alerts.warn(
                UNMET,
                f"No policy of this run was seen to keep its limits. The nearest is returned, and {found}. "
                "If that is on an eval_env, see that training is as hard. Else train for longer, or ease the limit.",
            )
        elif self.rule and self._lead(trial) < -SURE * standard_error(self.rule["returns"]):
            ours, theirs = map(format_number, (trial.mean, float(self.rule["returns"].mean())))
            self._alerts.warn(
                BELOW_RULE,
                f"The best policy of this run earns {ours}, and the rule {theirs}. Train for longer, or with a "
                "wider network. If the rule knows more than the observation shows, add that to the observation.",
            )
