"""`broken-clip`, `constant-ratio` and `missing-log`: the ratio of new to old probabilities, and what bounds it."""

import math
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from upswing.base.sites import Site
from upswing.doctor.rules.rule import Backward, Rule, Step
from upswing.doctor.tracing.operations import CLAMPS, COPIES, DRAWS, SUMS
from upswing.doctor.tracing.provenance import Call, Node, Role, Weight, ancestors, graph
from upswing.doctor.tracing.tape import Entry, PolicyTerm

FAR_ABOVE, FAR_BELOW = 1.9, 0.4  # outside any usual clip, and inside the second bound of a dual clip
ROUNDING = 1e-6
STALE_PASSES = 3
SMALLEST_RATE = 1e-6  # a learning rate below this may really leave the ratio at 1
REMEDY = "The loss is -min(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)."
KEEPS_KIND = COPIES | {"cat", "stack", "setitem", "neg", "prod", "clamp"}


class Clamp(NamedTuple):
    site: Site
    low: float
    high: float


@dataclass
class Staleness:
    """Passes over samples that were drawn before the policy's latest step."""

    passes: int = 0
    moved: bool = False
    cancels: bool = False  # the old log-probabilities carry gradient too


class Ratios(Rule):
    after_ops = CLAMPS | DRAWS

    def start(self) -> None:
        self._clamps: dict[Entry, Clamp] = {}  # by ratio, since the last pass
        self._judged: set[Site] = set()
        self._stale: dict[Site, Staleness] = {}
        self._drawn_at = -1
        self._rate = 0.0
        self._one_side = 0.0  # the clip, from a batch whose advantages all have one sign
        self._faults: list[tuple[Site, str, tuple[str, ...]]] = []

    def after(self, call: Call, node: Node, result: Any) -> None:
        if call.op in DRAWS:
            self._drawn_at = self.history.time
        elif node.live and node.entry is not None and len(self._clamps) < 64:
            low, high = call.argument(1, "min"), call.argument(2, "max")
            if (ratio := _ratio_behind(node.entry)) is not None:
                clamp = Clamp(call.site, _number(low, -math.inf), _number(high, math.inf))
                if ratio not in self._clamps or math.isfinite(clamp.high - clamp.low):
                    self._clamps[ratio] = clamp

    def step(self, step: Step) -> None:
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
            self.findings.recognise("clip", f"clip {self._one_side:g}")
        for site, message, unless in self._faults:
            # Ascent turns every advantage round, and with it the side that must hold.
            if not (unless and self.history.may_ascend):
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
        acted_at = self.history.acted_at if self.history.acted_at >= 0 else next(draws, self._drawn_at)
        seen = self._stale.setdefault(ratio.comparison.node.site, Staleness())
        seen.moved |= not (ratio.value - 1).abs().max() <= ROUNDING
        seen.cancels |= all(parent.live for parent in ratio.comparison.node.parents)
        if not seen.moved and acted_at >= 0:
            weights = _weights(backward.term.scores[0].node)
            seen.passes += any(weight.stepped_at > acted_at for weight in weights)

    def _judge_clip(self, term: PolicyTerm, clamp: Clamp | None) -> None:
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
        if (
            clamp
            and math.isinf(clamp.high - clamp.low)
            and not (choices and any(0.5 < x < 1.5 for x in (clamp.low, clamp.high)))
        ):
            clamp = None
        if choices:
            site = choices[0]
        elif clamp:
            site = clamp.site
        meant = clamp is not None and (
            bool(choices) or 0.4 < min(clamp.low, clamp.high) <= max(clamp.low, clamp.high) < 2
        )
        rises, falls = flows(FAR_ABOVE, good), flows(FAR_BELOW, bad)
        if clamp and clamp.low > clamp.high:
            self._blame(
                clamp.site,
                f"The clip's lower bound, {clamp.low:g}, is above its upper one, {clamp.high:g}, so it always gives "
                "the upper one, and many samples are never learnt from.",
            )
        elif clamp and False in (flows(1.0, good), flows(1.0, bad)):
            self._blame(
                clamp.site,
                f"The clip, from {clamp.low:g} to {clamp.high:g}, silences samples even at a ratio of 1, where the "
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
            self.findings.recognise("clip", f"clip {above:g}" if same else f"clip {below:g} below and {above:g} above")
        elif rises is False and not (bad.any() or self._one_side):
            self._one_side = edge(good, FAR_ABOVE)
        elif falls is False and not (good.any() or self._one_side):
            self._one_side = edge(bad, FAR_BELOW)

    def _blame(self, site: Site, what: str, *, unless: tuple[str, ...] = ()) -> None:
        self._faults.append((site, f"{what} {REMEDY}", unless))


def _both_stop(flows: Any, good: Tensor, bad: Tensor, clamp: Clamp | None) -> bool:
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
        if weights.std() <= rounding:
            return False
        if (weights - advantages).std() <= rounding:
            return True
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


class MissingLogs(Rule):
    def backward(self, backward: Backward) -> None:
        term = backward.term if backward.examined else None
        if term is None or not term.scores or self.findings.has("missing-log"):
            return
        kinds: dict[Entry, str] = {}  # "log" or "probability", for as long as an entry is just that
        for entry in term.entries:
            op, kind = entry.node.op, kinds.get(entry.inputs[0]) if entry.inputs else None
            if entry in term.scores:
                kinds[entry] = "probability" if entry.node.role is Role.CHOSEN else "log"
            elif op in KEEPS_KIND | SUMS and kind:
                kinds[entry] = kind
            elif op in ("add", "radd") and len(entry.inputs) == len(entry.node.parents) and kind == "log":
                kinds[entry] = kinds.get(entry.inputs[-1], "")  # The parts of one action.
            elif (op, kind) in (("exp", "log"), ("log", "probability")):
                kinds[entry] = "probability" if op == "exp" else "log"
            elif kind and len(entry.node.parents) == 2 and (fault := self._fault(entry, kind, term)):
                self.report("missing-log", entry.node.site, fault)
                return

    def _fault(self, entry: Entry, kind: str, term: PolicyTerm) -> str | None:
        assert entry.call is not None
        op, new = entry.node.op, entry.inputs[0].value
        others = entry.call.tensors()
        if len(others) != 1 or others[0].shape != new.shape:
            return None
        is_log_ratio = any(ratio.comparison is entry for ratio in term.ratios)
        remedy = "The ratio is exp(new_log_prob - old_log_prob), or new_prob / old_prob."
        if is_log_ratio and op == "sub" and kind == "probability":
            return f"The exponential of this difference of probabilities is not their ratio. {remedy}"
        if is_log_ratio and op == "sub" and new.numel() > 1 and torch.allclose(new.exp(), others[0], atol=1e-5):
            return f"The old values are probabilities and the new ones logarithms, so the ratio is not 1. {remedy}"
        if op == "div" and kind == "log" and new.numel() > 1 and torch.allclose(new, others[0], atol=1e-5):
            return f"A quotient of log-probabilities falls as the action grows likelier: it is no ratio. {remedy}"
        if op == "mul" and kind == "probability" and not term.ratios and self._weighs_draws(entry, term):
            return (
                "The reward or advantage multiplies the action's probability here, and not its logarithm. Likely "
                "actions are drawn more often already, so they count twice, and a rare good action is hardly "
                "learnt. Use log_prob(action), or take the log."
            )
        return None

    def _weighs_draws(self, product: Entry, term: PolicyTerm) -> bool:
        """Whether drawn actions are weighted by something other than one over their old probability."""
        factor = next(parent for parent in product.node.parents if parent is not product.inputs[0].node)
        later = [entry.node for entry in term.entries if entry.serial > product.serial]
        if any(node.op == "log" or _divides(node) for node in later):
            return False
        nearby = list(ancestors([factor], lambda node: node.op in COPIES | {"mul", "div", "neg", "clamp"}))
        if any(node.role is not None or node.op in ("reciprocal", "exp") or _divides(node) for node in nearby):
            return False
        actions = ancestors(term.scores[0].node.parents[1:], lambda node: node.derived)
        return self.history.acted_at >= 0 or any(node.op in DRAWS for node in actions)


def _divides(node: Node) -> bool:
    """Whether it divides sample by sample."""
    return node.op == "div" and len(node.parents) == 2 and node.parents[1].shape == node.shape != ()
