"""`wrong-action`, and one kind of `state-survives-reset`: whether the loss scores what really happened."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from upswing.base.sites import Site
from upswing.doctor.experience.acting import SURVIVES
from upswing.doctor.experience.env_steps import EnvStep
from upswing.doctor.experience.episode_ends import Share
from upswing.doctor.experience.fingerprints import Numbers, numbers
from upswing.doctor.report import Findings, Tally
from upswing.doctor.tracing.tape import Entry, PolicyTerm

REMEMBERED_SAMPLES = 1024
ENOUGH = 12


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
        self._compared = 0
        self._clipped = Tally()  # actions whose ratio is not 1, and which are their draws after clipping
        self._has_other_ratio = False  # that is not 1, with no clip to explain it
        # How often the policy differs from the one that acted: before a stream's first new episode, and at its start.
        self._differs_before = self._differs_at_start = Share()
        self._state_site: Site | None = None

    def see(self, score: Entry, steps: list[EnvStep | None], term: PolicyTerm, stepped_at: int) -> None:
        """Only while the policy is the one that acted can its outputs prove that a sample is a certain step."""
        if score.policy is None or score.action is None or self._compared > REMEMBERED_SAMPLES:
            return
        rows = [
            (row, step)
            for row, step in enumerate(steps)
            if step and step.is_sure and step.decision.policy is not None and step.decision.time >= stepped_at
        ]
        if not rows or score.policy.numel() % len(steps) or score.action.numel() % len(steps):
            return
        policies, actions = (numbers(each).reshape(len(steps), -1) for each in (score.policy, score.action))
        agree = {}
        for row, step in rows[:256]:
            acted = numbers(step.decision.policy).reshape(step.decision.rows, -1)[step.row]
            if acted.shape == policies[row].shape:
                agree[step] = bool(np.abs(acted - policies[row]).max() < 2e-6 * max(1, np.abs(acted).max()))
                if agree[step] and not step.is_idle:
                    self._keep(score, step, actions[row], acted, _ratio(term, row, len(steps)))
        self._compared += len(agree)
        if (site := score.node.input_rows.state_site) is not None:
            self._see_states(site, agree)

    def report(self, findings: Findings) -> None:
        for site, samples in self._samples.items():
            if len(samples.scored) >= ENOUGH and (fault := self._fault(samples)):
                findings.add("wrong-action", site, fault)
                break
        if self._clipped.site and self._clipped.count >= 3 and not self._has_other_ratio:
            findings.add(
                "wrong-action",
                self._clipped.site,
                f"This scores {self._clipped.count} actions as they were after clipping, but their old "
                "log-probabilities are those of the draws, so the ratio is not 1 even before any step. Keep the draw "
                "for the loss, and clip only the copy that the env gets.",
            )
        if self._state_site and self._differs_only_after_resets() and not findings.has("state-survives-reset"):
            findings.add(
                "state-survives-reset",
                self._state_site,
                "When the rollout is run again here for the loss, the policy is the one that acted until an episode "
                f"ends, and another from then on ({self._differs_at_start} times): the state is reset in acting and "
                f"in learning at different steps. {SURVIVES}",
            )

    def _differs_only_after_resets(self) -> bool:
        before, at_start = self._differs_before, self._differs_at_start
        return at_start.count >= max(2, 0.8 * at_start.total) and before.count < 0.05 * before.total

    def _keep(self, score: Entry, step: EnvStep, action: Numbers, policy: Numbers, ratio: float | None) -> None:
        is_discrete = step.stream.choices is not None
        if step.stream.choices == 2 and len(policy) == 1:
            policy = np.append(1 - policy, policy)
        if (
            step.action is None
            or len(step.action) != len(action)
            or (is_discrete and len(policy) != step.stream.choices)
        ):
            return
        draws = [numbers(draw).reshape(step.decision.rows, -1)[step.row] for draw in step.decision.draws[:2]]
        samples = self._samples.setdefault(score.node.site, ScoredActions(is_discrete))
        samples.scored.append(action[0])
        samples.given.append(step.action[0])
        samples.former.append(np.nan if step.former_action is None else step.former_action[0])
        samples.draws.append([*(draw[0] for draw in draws), np.nan, np.nan][:2])
        samples.mean.append(float(policy.argmax()) if is_discrete else policy[0])
        if not is_discrete and ratio is not None and abs(ratio - 1) > 1e-3 and len(draws) == 1:
            if len(draws[0]) == len(action) and _is_clipped(draws[0], action):
                self._clipped.add(score.node.site)
            else:
                self._has_other_ratio = True

    def _see_states(self, site: Site, agree: dict[EnvStep, bool]) -> None:
        """Follow each stream from its first sample to its first new episode."""
        self._state_site = self._state_site or site
        before, at_start = [], []
        followers = {step.next for step in agree}
        for first in agree.keys() - followers:
            step: Any = first
            while step in agree and not step.is_idle and (step is first or step.age):
                before.append(not agree[step])
                step = step.next
            step = step.next if step in agree and step.is_idle else step
            if step in agree and step is not first:
                at_start.append(not agree[step])
        self._differs_before += Share(sum(before), len(before))
        self._differs_at_start += Share(sum(at_start), len(at_start))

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


def _is_clipped(draw: Numbers, action: Numbers) -> bool:
    changed = draw != action
    return bool(
        changed.any() and (np.abs(action) <= np.abs(draw))[changed].all() and (action[changed] * 100 % 1 < 1e-4).all()
    )


def _ratio(term: PolicyTerm, row: int, rows: int) -> float | None:
    is_one_a_row = len(term.ratios) == len(term.scores) == 1 and term.ratios[0].value.numel() == rows
    return float(term.ratios[0].value.flatten()[row]) if is_one_a_row else None
