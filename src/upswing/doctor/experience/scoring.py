"""`wrong-action`, and one kind of `state-survives-reset`: whether the loss scores what really happened."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from upswing.base.sites import Site
from upswing.doctor.experience.acting import SURVIVES
from upswing.doctor.experience.fingerprints import Numbers, numbers
from upswing.doctor.experience.journal import Move
from upswing.doctor.report import Casebook
from upswing.doctor.tape import Entry, PolicyTerm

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


class Scoring:
    def __init__(self) -> None:
        self.is_a_step_late = False  # each observation is kept with the action that led to it
        self._samples: dict[Site, ScoredActions] = {}
        self._counts: Counter[str] = Counter()
        self._sites: dict[str, Site] = {}

    def see(self, score: Entry, moves: list[Move | None], term: PolicyTerm, stepped_at: int) -> None:
        """Only while the policy is the one that acted can its outputs prove that a sample is a certain step."""
        if score.policy is None or score.action is None or self._counts["samples"] > REMEMBERED_SAMPLES:
            return
        rows = [
            (row, move)
            for row, move in enumerate(moves)
            if move and move.is_sure and move.decision.policy is not None and move.decision.time >= stepped_at
        ]
        if not rows or score.policy.numel() % len(moves) or score.action.numel() % len(moves):
            return
        policies, actions = (numbers(each).reshape(len(moves), -1) for each in (score.policy, score.action))
        agree = {}
        for row, move in rows[:256]:
            acted = numbers(move.decision.policy).reshape(move.decision.rows, -1)[move.row]
            if acted.shape == policies[row].shape:
                agree[move] = bool(np.abs(acted - policies[row]).max() < 2e-6 * max(1, np.abs(acted).max()))
                if agree[move] and not move.is_idle:
                    self._keep(score, move, actions[row], acted, _ratio(term, row, len(moves)))
        self._counts["samples"] += len(agree)
        if (site := score.node.reading.state_site) is not None:
            self._see_states(site, agree)

    def report(self, casebook: Casebook) -> None:
        for site, samples in self._samples.items():
            if len(samples.scored) >= ENOUGH and (fault := self._fault(samples)):
                casebook.add("wrong-action", site, fault)
                break
        counts = self._counts
        if counts["clipped"] >= 3 and not counts["other ratio"]:
            casebook.add(
                "wrong-action",
                self._sites["clipped"],
                f"This scores {counts['clipped']} actions as they were after clipping, but their old log-probabilities "
                "are those of the draws, so the ratio is not 1 even before any step. Keep the draw for the loss, "
                "and clip only the copy that the env gets.",
            )
        differs, starts = counts["differs at start"], counts["starts"]
        only_then = differs >= max(2, 0.8 * starts) and counts["differs before"] < 0.05 * counts["before"]
        if only_then and not casebook.has("state-survives-reset"):
            casebook.add(
                "state-survives-reset",
                self._sites["state"],
                f"When the rollout is run again here for the loss, the policy is the one that acted until an "
                f"episode ends, and another from then on ({differs} of {starts} times): the state is reset in acting "
                f"and in learning at different steps. {SURVIVES}",
            )

    def _keep(self, score: Entry, move: Move, action: Numbers, policy: Numbers, ratio: float | None) -> None:
        is_discrete = move.stream.choices is not None
        if move.stream.choices == 2 and len(policy) == 1:
            policy = np.append(1 - policy, policy)
        if (
            move.action is None
            or len(move.action) != len(action)
            or (is_discrete and len(policy) != move.stream.choices)
        ):
            return
        draws = [numbers(draw).reshape(move.decision.rows, -1)[move.row] for draw in move.decision.draws[:2]]
        samples = self._samples.setdefault(score.node.site, ScoredActions(is_discrete))
        samples.scored.append(action[0])
        samples.given.append(move.action[0])
        samples.former.append(np.nan if move.former_action is None else move.former_action[0])
        samples.draws.append([*(draw[0] for draw in draws), np.nan, np.nan][:2])
        samples.mean.append(float(policy.argmax()) if is_discrete else policy[0])
        if not is_discrete and ratio is not None and abs(ratio - 1) > 1e-3 and len(draws) == 1:
            is_clipped = len(draws[0]) == len(action) and _is_clipped(draws[0], action)
            self._counts["clipped" if is_clipped else "other ratio"] += 1
            self._sites.setdefault("clipped", score.node.site)

    def _see_states(self, site: Site, agree: dict[Move, bool]) -> None:
        """Follow each stream from its first sample to its first new episode."""
        self._sites.setdefault("state", site)
        followers = {move.next for move in agree}
        for move in agree.keys() - followers:
            step: Any = move
            while step in agree and not step.is_idle and (step is move or step.age):
                self._counts["before"] += 1
                self._counts["differs before"] += not agree[step]
                step = step.next
            step = step.next if step in agree and step.is_idle else step
            if step in agree and step is not move:
                self._counts["starts"] += 1
                self._counts["differs at start"] += not agree[step]

    def _fault(self, samples: ScoredActions) -> str | None:
        scored, given, former, mean = map(np.array, (samples.scored, samples.given, samples.former, samples.mean))
        draws = np.array(samples.draws).T

        def follows(effect: Numbers, cause: Numbers) -> bool:
            known = ~np.isnan(cause + effect)
            return known.sum() >= ENOUGH and _strays(effect[known], cause[known], samples.is_discrete) <= 0.03

        # The env may be given any fixed function of the action: a clip, a rescaling, a table of moves.
        if follows(given, scored) or _strays(given, scored, samples.is_discrete) * len(given) < 4:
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


def _strays(effect: Numbers, cause: Numbers, is_discrete: bool) -> float:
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
