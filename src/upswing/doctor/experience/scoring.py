"""`wrong-action`: whether the loss scores the action that the env was given."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from upswing.base.sites import Site
from upswing.doctor.experience.env_steps import EnvStep
from upswing.doctor.experience.fingerprints import Numbers, numbers
from upswing.doctor.report import Findings, Tally
from upswing.doctor.tracing.tape import Entry

REMEMBERED_SAMPLES = 1024
ENOUGH = 12
CHANGED = (
    "This scores {} actions as they were after a clip or a rescaling, but their old log-probabilities are those of "
    "the draws, so the ratio is not 1 even before any step. Keep the draw for the loss, and change only the env's copy."
)


@dataclass
class ScoredActions:
    """The first number of each action that was scored on one line, beside the others that it might have been."""

    is_discrete: bool
    scored: list[float] = field(default_factory=list)
    given: list[float] = field(default_factory=list)
    former: list[float] = field(default_factory=list)  # given one step before
    draws: list[list[float]] = field(default_factory=list)
    mean: list[float] = field(default_factory=list)


class ScoringCheck:
    def __init__(self) -> None:
        self.is_a_step_late = False  # each observation is kept with the action that led to it
        self._samples: dict[Site, ScoredActions] = {}
        self._changed = Tally()  # actions that are scored otherwise than they were drawn

    def see(self, score: Entry, steps: list[EnvStep | None]) -> None:
        """`steps` are those that the policy's outputs prove to be each row's."""
        if score.action is None or score.action.numel() % len(steps):
            return
        for step, action in zip(steps, numbers(score.action).reshape(len(steps), -1), strict=True):
            if step and not step.is_idle and step.action is not None and len(step.action) == len(action):
                self._keep(score, step, action, step.action)

    def report(self, findings: Findings, *, has_other_ratio: bool) -> None:
        for site, samples in self._samples.items():
            if len(samples.scored) >= ENOUGH and (fault := self._fault(samples)):
                findings.add("wrong-action", site, fault)
                return
        if self._changed.site and has_other_ratio:
            findings.add("wrong-action", self._changed.site, CHANGED.format(self._changed.count))

    def _keep(self, score: Entry, step: EnvStep, action: Numbers, given: Numbers) -> None:
        decision, is_discrete = step.decision, step.stream.choices is not None
        policy, *draws = (
            numbers(each.reshape(decision.rows, -1)[step.row]) for each in (decision.policy, *decision.draws[:2])
        )
        if step.stream.choices == 2 and len(policy) == 1:
            policy = np.append(1 - policy, policy)
        samples = self._samples.setdefault(score.node.site, ScoredActions(is_discrete))
        if (is_discrete and len(policy) != step.stream.choices) or len(samples.scored) > REMEMBERED_SAMPLES:
            return
        samples.scored.append(action[0])
        samples.given.append(given[0])
        samples.former.append(np.nan if step.former_action is None else step.former_action[0])
        samples.draws.append([*(draw[0] for draw in draws), np.nan, np.nan][:2])
        samples.mean.append(float(policy.argmax()) if is_discrete else policy[0])
        if len(draws) == 1 and draws[0].shape == action.shape and not np.allclose(draws[0], action, atol=1e-3):
            self._changed.add(score.node.site)

    def _fault(self, samples: ScoredActions) -> str | None:
        scored, given, former, mean = map(np.array, (samples.scored, samples.given, samples.former, samples.mean))
        draws = np.array(samples.draws).T

        def follows(effect: Numbers, cause: Numbers) -> bool:
            known = ~np.isnan(cause + effect)
            return known.sum() >= ENOUGH and _share_at_odds(effect[known], cause[known], samples.is_discrete) <= 0.03

        # The env may be given any fixed function of the action: a clip, a rescaling, a table of moves.
        if follows(given, scored) or _share_at_odds(given, scored, samples.is_discrete) * len(given) < 4:
            return None
        if len(set(former)) > 1 and follows(former, scored):
            self.is_a_step_late = True
            why = (
                "Each observation is paired with the action of the step before. Keep the observation that the action "
                "was chosen from, not the one that step() returns."
            )
        elif follows(given, mean):
            why = "The env is given the most likely action. Give it the one that is drawn."
        elif any(follows(given, draw) for draw in draws):
            why = "The env is given one draw, and another action is scored. Draw once, keep it, and use it for both."
        elif samples.is_discrete or follows(given[1:], scored[:-1]) or abs(np.corrcoef(given, scored)[0, 1]) < 0.3:
            why = "Score the action that the env gets, and explore by drawing from the policy alone."
        else:
            return None  # A controller that adds its own part to each action is only part of the env.
        count = (
            f"in {(given != scored).sum()} of {len(given)} steps" if samples.is_discrete else f"in {len(given)} steps"
        )
        return (
            f"The action that is scored here is not the one that the env was given, {count}, so an action is "
            f"credited with what another earned. {why}"
        )


def _share_at_odds(effect: Numbers, cause: Numbers, is_discrete: bool) -> float:
    """The share of samples at odds with `effect` being a function of `cause`: for numbers, a monotone one."""
    if is_discrete:
        agreeing = sum(max(Counter(effect[cause == each]).values()) for each in set(cause))
        # An env that is always given one action is given none of the policy's.
        return 1 - agreeing / len(cause) if len(set(effect)) > 1 or len(set(cause)) == 1 else 1.0
    steps = np.diff(effect[np.argsort(cause)])
    rounding = 1e-4 * np.abs(effect).max()
    return float(min((steps < -rounding).mean(), (steps > rounding).mean()))
