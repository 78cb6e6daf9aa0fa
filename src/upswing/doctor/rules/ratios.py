"""`broken-clip` and `constant-ratio`: the ratio of new to old probabilities, and what bounds it."""

import math
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

from torch import Tensor

from upswing.base.sites import Site
from upswing.doctor.calls import Call
from upswing.doctor.operations import CLAMPS, DRAWS
from upswing.doctor.provenance import Node, Weight, ancestors, graph
from upswing.doctor.rules.rule import Backward, Rule, Step
from upswing.doctor.tape import Entry, PolicyTerm

FAR_ABOVE, FAR_BELOW = 1.9, 0.4  # outside any usual clip, and inside the second bound of a dual clip
ROUNDING = 1e-6
STALE_PASSES = 3
SMALLEST_RATE = 1e-6  # a learning rate below this may really leave the ratio at 1
REMEDY = "The loss is -min(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)."


@dataclass
class Staleness:
    """Passes over samples that were drawn before the policy's latest step."""

    passes: int = 0
    moved: bool = False
    cancels: bool = False  # the old log-probabilities carry gradient too


class Ratios(Rule):
    after_ops = CLAMPS | DRAWS

    def start(self) -> None:
        self._clamps: dict[Entry, tuple[Site, float, float]] = {}  # by ratio, since the last pass
        self._judged: set[Site] = set()
        self._stale: dict[Site, Staleness] = {}
        self._drawn_at = -1
        self._rate = 0.0
        self._ascends = False
        self._one_side = 0.0  # the clip, from a batch whose advantages all have one sign
        self._faults: list[tuple[Site, str, tuple[str, ...]]] = []

    def after(self, call: Call, node: Node, result: Any) -> None:
        if call.op in DRAWS:
            self._drawn_at = self.ledger.time
        elif node.live and node.entry is not None and len(self._clamps) < 64:
            low, high = call.argument(1, "min"), call.argument(2, "max")
            if (ratio := _ratio_behind(node.entry)) is not None:
                bounds = call.site, _number(low, -math.inf), _number(high, math.inf)
                if ratio not in self._clamps or math.isfinite(bounds[2] - bounds[1]):
                    self._clamps[ratio] = bounds

    def step(self, step: Step) -> None:
        self._ascends |= step.ascends
        self._rate = max(self._rate, *(float(group.get("lr", 1)) for group in step.optimizer.param_groups))

    def backward(self, backward: Backward) -> None:
        term = backward.term if backward.examined else None
        if term is not None and term.ratios and term.scores:
            ratio = term.ratios[0]
            self._see_staleness(backward, ratio)
            if ratio.node.site not in self._judged and not self._faults:
                self._judge_clip(term, next(filter(None, map(self._clamps.get, term.ratios)), None))
        if backward.loss.entry is not None:
            self._clamps.clear()

    def finish(self, *, complete: bool) -> None:
        if self._one_side and not self._faults:
            self.casebook.recognise("clip", f"clip {self._one_side:g}")
        for site, message, unless in self._faults:
            # Ascent turns every advantage round, and with it the side that must hold.
            if not (unless and (self._ascends or self.ledger.gradient_turned)):
                self.report("broken-clip", site, message, unless=unless)
        for site, seen in self._stale.items():
            if seen.passes >= STALE_PASSES and not seen.moved and self._rate >= SMALLEST_RATE:
                effect = (
                    "The old ones carry gradient too, which cancels that of the new."
                    if seen.cancels
                    else "Nothing is ever clipped or reweighted, so the later passes can throw the policy far off."
                )
                self.report(
                    "constant-ratio",
                    site,
                    f"The ratio is exactly 1 for every sample, even in {seen.passes} passes that came after the "
                    f"policy had stepped, so the old log-probabilities are the current policy's. {effect} Keep "
                    "those from the time of acting, without gradient, for all epochs.",
                )

    def _see_staleness(self, backward: Backward, ratio: Entry) -> None:
        assert ratio.comparison is not None and backward.term is not None
        draws = (node.time for node in _draws(backward.term.scores[0].node))
        # A script may draw again while it learns, and throw that draw away.
        acted_at = self.ledger.acted_at if self.ledger.acted_at >= 0 else next(draws, self._drawn_at)
        seen = self._stale.setdefault(ratio.comparison.node.site, Staleness())
        seen.moved |= not (ratio.value - 1).abs().max() <= ROUNDING
        seen.cancels |= all(parent.live for parent in ratio.comparison.node.parents)
        if not seen.moved and acted_at >= 0:
            weights = _weights(backward.term.scores[0].node)
            seen.passes += any(weight.stepped_at > acted_at for weight in weights)

    def _judge_clip(self, term: PolicyTerm, clamp: tuple[Site, float, float] | None) -> None:
        at = cache(term.score_weights)
        # Where a broken clip silences some samples at 1, their advantages show at another ratio.
        advantages = at(1.0)
        for ratio in (0.05, FAR_BELOW, FAR_ABOVE):
            advantages = advantages.where(advantages != 0, at(ratio))
        good, bad = advantages > 0, advantages < 0
        if not (good.any() or bad.any()):
            return

        def flows(ratio: float, chosen: Tensor) -> bool | None:
            return _follows(at(ratio)[chosen], advantages[chosen])

        def edge(chosen: Tensor, outside: float) -> float:
            inside = 1.0
            for _ in range(12):
                middle = (inside + outside) / 2
                inside, outside = (middle, outside) if flows(middle, chosen) else (inside, middle)
            return round(abs((inside + outside) / 2 - 1), 3)

        site = term.ratios[0].node.site
        if good.any() and bad.any():
            self._judged.add(site)
        choices = [entry.node.site for entry in term.entries if _is_choice(entry)]
        # One bound alone truncates an importance weight. It is half a clip only where two terms are compared.
        if clamp and math.isinf(clamp[2] - clamp[1]) and not (choices and any(0.5 < x < 1.5 for x in clamp[1:])):
            clamp = None
        site = choices[0] if choices else clamp[0] if clamp else site
        meant = clamp is not None and (bool(choices) or 0.4 < min(clamp[1:]) <= max(clamp[1:]) < 2)
        rises, falls = flows(FAR_ABOVE, good), flows(FAR_BELOW, bad)
        if clamp and clamp[1] > clamp[2]:
            self._blame(
                clamp[0],
                f"The clip's lower bound, {clamp[1]:g}, is above its upper one, {clamp[2]:g}, so it always gives "
                "the upper one, and many samples are never learnt from.",
            )
        elif clamp and False in (flows(1.0, good), flows(1.0, bad)):
            self._blame(
                clamp[0],
                f"The clip, from {clamp[1]:g} to {clamp[2]:g}, silences samples even at a ratio of 1, where the "
                "policy has not moved at all, so they are never learnt from.",
            )
        elif (rises or not good.any()) and (falls or not bad.any()) and _both_stop(flows, good, bad, clamp):
            self._blame(
                site,
                "The clip holds the wrong side. A sample that has already moved too far its own way keeps its "
                "whole gradient, and one that has moved the wrong way gets none, so nothing bounds an update. "
                "Either min and max are swapped, or the term has the wrong sign.",
                unless=("wrong-sign",),
            )
        elif meant and (rises or falls):
            ratio, kind = (FAR_ABOVE, "positive") if rises else (FAR_BELOW, "negative")
            self._blame(
                site,
                f"The clip does not hold: at a ratio of {ratio}, a sample with a {kind} advantage would still "
                "get its whole gradient, so nothing bounds an update.",
            )
        elif meant and _both_stop(flows, good, bad, clamp):
            self._blame(
                site,
                "The clip holds on both sides: a sample that has moved the wrong way gets no gradient either, "
                "so it can never come back.",
            )
        elif rises is False and falls is False:
            above, below = edge(good, FAR_ABOVE), edge(bad, FAR_BELOW)
            if choices and not min(above, below):
                self._blame(site, "The clip silences samples even at a ratio of 1, so they are never learnt from.")
                return
            same = abs(above - below) < 0.002
            self.casebook.recognise("clip", f"clip {above:g}" if same else f"clip {below:g} below and {above:g} above")
        elif rises is False and not (bad.any() or self._one_side):
            self._one_side = edge(good, FAR_ABOVE)
        elif falls is False and not (good.any() or self._one_side):
            self._one_side = edge(bad, FAR_BELOW)

    def _blame(self, site: Site, what: str, *, unless: tuple[str, ...] = ()) -> None:
        self._faults.append((site, f"{what} {REMEDY}", unless))


def _both_stop(flows: Any, good: Tensor, bad: Tensor, clamp: tuple[Site, float, float] | None) -> bool:
    """Whether samples that have moved the wrong way get no gradient. A bound on one side only is no clip."""
    sides = [flows(ratio, chosen) for ratio, chosen in ((FAR_BELOW, good), (FAR_ABOVE, bad)) if chosen.any()]
    return all(side is False for side in sides) and (len(sides) == 2 or clamp is not None)


def _follows(weights: Tensor, advantages: Tensor) -> bool | None:
    """Whether the weights are the advantages, or have nothing to do with them. A penalty may add to all alike."""
    if not len(weights):
        return None
    rounding = 1e-4 * advantages.abs().max()
    if not weights.any():
        return False
    if (weights - advantages).abs().max() <= rounding:
        return True
    if len(weights) > 2 and advantages.std() > 100 * rounding:
        return False if weights.std() <= rounding else True if (weights - advantages).std() <= rounding else None
    return None


def _ratio_behind(entry: Entry) -> Entry | None:
    while entry.follows_ratio and entry.comparison is None:
        entry = next(each for each in entry.inputs if each.follows_ratio)
    return entry if entry.follows_ratio else None


def _is_choice(entry: Entry) -> bool:
    is_extreme = entry.node.op in ("min", "max", "minimum", "maximum")
    return is_extreme and entry.follows_ratio and len(entry.node.parents) == 2


def _number(bound: Any, default: float) -> float:
    if bound is None:
        return default
    return float(bound.flatten()[0] if isinstance(bound, Tensor) else bound)


def _draws(score: Node) -> list[Node]:
    """The draws of the actions that are scored, latest first."""
    found = (node for node in ancestors(score.parents[1:], lambda node: node.op not in DRAWS) if node.op in DRAWS)
    return sorted(islice(found, 8), key=lambda node: -node.time)


def _weights(score: Node) -> list[Weight]:
    return [node for node in graph(score) if isinstance(node, Weight)]
