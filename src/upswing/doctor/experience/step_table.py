"""An iteration as arrays, with one entry for each step and NaN for whatever was not seen."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from upswing.doctor.experience.env_steps import EnvStep
from upswing.doctor.experience.fingerprints import Numbers, numbers
from upswing.doctor.experience.iterations import Critic, Iteration, WatchedPolicy, Weighting
from upswing.doctor.tracing.operations import CONVERSIONS
from upswing.doctor.tracing.provenance import Node


class Values(NamedTuple):
    """A critic's value of each step's observation, of the next step's, and of the one that the step led to."""

    own: Numbers
    following: Numbers
    final: Numbers
    unmatched: Numbers  # the values of inputs that are no step's, in no order


@dataclass
class StepTable:
    reward: Numbers
    team_reward: Numbers
    terminated: Numbers
    truncated: Numbers
    abandoned: Numbers
    idle: Numbers
    sure: Numbers
    stream: Numbers
    next: Numbers  # the index of the stream's next step in this iteration, or -1
    weights: dict[str, Numbers]  # the advantages, as read in several ways
    values: dict[tuple[Node, bool], Values]  # by head, and by whether it had stepped since acting
    targets: dict[Node, Numbers]
    columns: list[tuple[Node, Numbers]]  # the script's tensors with a number for each step, in order of their making

    def __len__(self) -> int:
        return len(self.reward)

    @cached_property
    def ended(self) -> Numbers:
        return self.terminated | self.truncated | self.abandoned

    @cached_property
    def previous(self) -> Numbers:
        previous = np.full(len(self), -1)
        previous[self.next[self.next >= 0]] = np.flatnonzero(self.next >= 0)
        return previous

    @cached_property
    def scaled(self) -> list[Numbers]:
        """What may be the rewards, on a scale that drifts."""
        return [each for node, each in self.columns if node.op in CONVERSIONS and _is_rescaled(each, self.reward)][:2]

    def runs(self, *, by_episode: bool) -> list[Numbers]:
        """The indices of each unbroken run of steps."""
        runs = []
        starts = (self.previous < 0) | (by_episode & (self.ended | self.idle)[self.previous])
        for place in np.flatnonzero(starts):
            run = [place]
            while (place := self.next[place]) >= 0 and not starts[place]:
                run.append(place)
            runs.append(np.array(run))
        return runs

    @classmethod
    def of(cls, iteration: Iteration, policy: WatchedPolicy) -> Self:
        streams = {step.stream for step in policy.weighted}
        steps = [step for step in iteration.steps if step.stream in streams]
        place = {step: index for index, step in enumerate(steps)}

        def column(name: str) -> Numbers:
            return np.array([getattr(step, name) for step in steps])

        values = {}
        for head, versions in iteration.values.items():
            for is_later, by_key in enumerate(versions.values()):
                if not np.isnan((found := _values(steps, by_key)).own).all():
                    values[head, bool(is_later)] = found
        critics = {head: critic for head, critic in iteration.critics.items() if (head, False) in values}
        targets = {head: _targets(steps, critic)[0] for head, critic in critics.items()}
        return cls(
            column("reward"),
            column("team_reward"),
            column("terminated"),
            column("truncated"),
            column("abandoned"),
            column("is_idle"),
            column("is_sure") | (not all(step.is_sure for step in steps) and all(map(_was_drawn, steps))),
            np.array([step.stream.number for step in steps]),
            np.array([place.get(step.next, -1) if step.next else -1 for step in steps]),
            _weights(
                policy.weightings, place, [(*_targets(steps, c), values[h, False].own) for h, c in critics.items()]
            ),
            dict(sorted(values.items(), key=lambda item: item[0][0] not in critics)),
            targets,
            [each for each in iteration.columns if len(each[1]) == len(steps)],
        )

    @classmethod
    def joined(cls, tables: list["StepTable"]) -> Self:
        """Iterations that are too short to tell anything alone."""

        def join(parts: list[Any]) -> Any:
            if isinstance(parts[0], list):
                return []
            if isinstance(parts[0], dict):
                return {key: join([part[key] for part in parts]) for key in parts[0] if all(key in p for p in parts)}
            return (
                Values(*map(np.concatenate, zip(*parts, strict=True)))
                if isinstance(parts[0], Values)
                else np.concatenate(parts)
            )

        whole = cls(*(join([getattr(table, field.name) for table in tables]) for field in fields(cls)))
        offsets = np.cumsum([0, *map(len, tables)])
        whole.next = np.where(whole.next < 0, -1, whole.next + np.repeat(offsets[:-1], np.diff(offsets)))
        return whole


def at(array: Numbers, index: Numbers) -> Numbers:
    return np.where(index >= 0, array[index], np.nan)


def distinct(arrays: list[Numbers]) -> list[Numbers]:
    kept: list[Numbers] = []
    for array in arrays:
        if np.isfinite(array).any() and not any(np.array_equal(array, other, equal_nan=True) for other in kept):
            kept.append(array)
    return kept


def slope_between(cause: Numbers, effect: Numbers) -> float:
    """The slope, if `effect` is `cause` shifted and scaled, as standardising does. Otherwise 0."""
    if len(cause) < 4 or not np.isfinite([cause, effect]).all() or not np.ptp(cause) > 0 or not np.ptp(effect) > 0:
        return 0.0
    x, y = cause - cause.mean(), effect - effect.mean()
    slope = x @ y / (x @ x)
    rounding = 1e-5 * (np.abs(effect).max() + abs(slope) * np.abs(cause).max())
    is_telling = len(np.unique(cause)) > 3 and rounding < 0.01 * y.std()
    return float(slope) if is_telling and np.abs(y - slope * x).max() < rounding else 0.0


def _values(steps: list[EnvStep], by_key: dict[int, float]) -> Values:
    def find(*keys: int | None) -> float:
        return next((by_key[key] for key in keys if key in by_key), np.nan)

    own = [find(step.key, *step.other_keys, *step.shown) for step in steps]
    following, final = [], []
    for step in steps:
        after = step.next
        seen = (after.key, *after.other_keys, *after.shown) if after else ()
        goes_on = not (step.terminated or step.truncated or step.abandoned) or (after is not None and after.is_idle)
        following.append(find(*seen, *(step.final if goes_on else step.stream.shown)))
        final.append(following[-1] if goes_on else find(*step.final))
    return Values(*map(np.array, (own, following, final, sorted(set(by_key.values()).difference(own, final)))))


def _was_drawn(step: EnvStep) -> bool:
    """Whether the row that was taken for this step's drew the action that the env got."""
    decision = step.decision
    if not decision.draws or step.action is None or decision.draws[0].numel() != decision.rows * len(step.action):
        return False
    return np.array_equal(numbers(decision.draws[0]).reshape(decision.rows, -1)[step.row], step.action)


def _is_rescaled(column: Numbers, reward: Numbers) -> bool:
    """Whether it is the rewards times a positive factor that changes, but slowly, as a running normaliser's does."""
    if not np.array_equal(np.sign(column), np.sign(reward)):
        return False
    factor = np.log(column[reward != 0] / reward[reward != 0])
    return len(factor) > 8 and np.ptp(factor) > 1e-5 and np.median(np.abs(np.diff(factor))) < 0.02


def _targets(steps: list[EnvStep], critic: Critic) -> tuple[Numbers, Numbers]:
    targets, met = np.array([critic.targets.get(step, (np.nan, np.nan)) for step in steps]).T
    return targets, met


def _weights(
    weightings: list[Weighting], place: dict[EnvStep, int], critics: list[tuple[Numbers, ...]]
) -> dict[str, Numbers]:
    """Each pass may have a scale of its own. Undo a mean, a sum, or a standardisation whose input is known."""
    weights = {name: np.full(len(place), np.nan) for name in ("raw", "mean", "sum")}
    for weighting in reversed(weightings):
        rows = np.array([place[step] for step in weighting.steps])
        kept = (weighting.weights != 0) | np.array([not step.is_idle for step in weighting.steps])
        rows, weight = rows[kept], weighting.weights[kept]
        weights["mean"][rows], weights["sum"][rows] = weight * len(kept), weight
        options = [] if weighting.raw is None else [(weighting.raw[kept], weighting.raw[kept])]
        for target, met, own in critics:
            options += [((target - value)[rows], (target - own)[rows]) for value in (own, met)]
        for cause, advantage in options:
            if slope := slope_between(cause, weight):
                weights["raw"][rows] = np.sign(slope) * advantage
                break
    if len(weightings) == 1 and np.isnan(weights["raw"]).all():
        weights["raw"] = weights["mean"]
    return weights
