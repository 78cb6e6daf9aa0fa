"""`not-optimized`, `stale-gradient` and one kind of `no-gradient`: what happens between backward and step."""

from collections import defaultdict

from upswing.base.sites import Site
from upswing.doctor.rules.rule import Rule, Step
from upswing.doctor.tracing.history import History
from upswing.doctor.tracing.provenance import Call, Node, OptimizerRecord, Weight, describe, lineage

# In a run that was cut short, a step may merely not have been due yet.
PASSES_WITHOUT_STEP = 64


def unoptimized_weights(history: History) -> list[Weight]:
    """The weights that get gradient and belong to no optimizer."""
    return [w for w in history.weights() if w.backwards and not (w.optimizers or w.managed) and _is_meant_to_learn(w)]


def _is_meant_to_learn(weight: Weight) -> bool:
    """Inputs collect gradient too. A short vector that does so again and again is a loose parameter."""
    return weight.is_parameter or (weight.backwards > 2 and weight.shape < (17,) and len(weight.shape) < 2)


class Optimizers(Rule):
    before_ops = frozenset({"zero_grad", "set_grad", "zero", "fill"})

    def start(self) -> None:
        self._gradients_set_by_hand = False
        self._discarded: dict[Weight, tuple[Site, Site]] = {}
        self._steps: dict[OptimizerRecord, Site] = {}
        self._last_step = -1

    def before(self, call: Call) -> None:
        targets: list[Node | None] = []
        if call.op == "zero_grad":
            targets = [self.history.find(p) for group in call.args[0].param_groups for p in group["params"]]
        elif call.op == "set_grad":
            targets = [call.inputs[0]]
        elif (made := lineage(call.inputs[0])[-1]).op == "grad" and not call.argument(1, "value"):
            targets = [*made.parents]
        for weight in targets:
            if isinstance(weight, Weight):
                weight.is_applied = False
                if call.op == "set_grad" and call.args[1] is not None:
                    self._gradients_set_by_hand, weight.cleared = True, None
                elif weight.fresh:
                    weight.cleared = weight.cleared or call.site

    def step(self, step: Step) -> None:
        self._steps[self.history.optimizers[step.optimizer]] = step.site
        self._last_step = self.history.time
        if len(self._steps) > 64:
            del self._steps[next(iter(self._steps))]
        for weight, _ in step.weights:
            if weight.cleared and not weight.steps:
                self._discarded[weight] = weight.cleared, step.site

    def finish(self, *, complete: bool) -> None:
        self._report_discarded()
        self._report_stale()
        if not self._gradients_set_by_hand:
            self._report_unoptimized()
            self._report_unstepped(2 if complete else PASSES_WITHOUT_STEP)

    def _report_discarded(self) -> None:
        groups = defaultdict(list)
        for weight, sites in self._discarded.items():
            if not (weight.steps or weight.managed):
                groups[sites].append(weight)
        for (cleared, stepped), weights in groups.items():
            self.report(
                "no-gradient",
                cleared,
                f"The gradients of {describe(weights)} are cleared here, after backward() and before the "
                f"step on {stepped.seen_from(cleared)}, so they are never applied and these weights never "
                "learn. Use the order zero_grad(), backward(), step().",
            )

    def _report_stale(self) -> None:
        stale = [weight for weight in self.history.weights() if weight.stale_steps > 1]
        if stale and stale[0].backward_site:
            self.report(
                "stale-gradient",
                stale[0].backward_site,
                f"backward() adds to gradients that an earlier step has already applied ({describe(stale)}; "
                f"{stale[0].stale_steps} of {stale[0].steps} steps). Each update repeats the old ones, so steps grow "
                "and lag behind the data. Call zero_grad() once between each step and the next backward().",
            )

    def _report_unoptimized(self) -> None:
        # A gradient that first comes when training is over, as for a saliency map, is only there to be looked at.
        weights = [weight for weight in unoptimized_weights(self.history) if weight.first_backward < self._last_step]
        all_weights = self.history.weights()
        idle = [record for record in self._steps if not any(w.backwards for w in all_weights if record in w.optimizers)]
        if idle and not weights and not self.findings.has("detached-graph"):
            # Loaded weights are taken for a target network's, unless they are all that gets gradient.
            learners = [w for w in all_weights if w.backwards and w.is_parameter]
            weights = [] if any(w.optimizers or w.steps for w in learners) else learners
        if not weights or not self._steps or weights[0].backward_site is None:
            return
        # The optimizer that should hold them is the one that serves the same loss.
        same_loss = [
            record for w in all_weights if w.first_backward == weights[0].first_backward for record in w.optimizers
        ]
        if not (idle or same_loss or any(weight.backwards > 1 for weight in weights)):
            return  # One pass through a model of its own is a trial, not training.
        record = (idle or [record for record in same_loss if record in self._steps] or list(self._steps))[-1]
        site = record.site or self._steps[record]
        remedy = (
            f"This {record.name} holds other parameters, which get no gradient: the model was replaced or "
            "copied after it was built. Build the optimizer from the model that you train."
            if idle
            else f"Give them to this {record.name} or another, or freeze them with requires_grad_(False)."
        )
        self.report(
            "not-optimized",
            site,
            f"No optimizer holds {describe(weights)}, so the gradient from "
            f"{weights[0].backward_site.seen_from(site)} is never applied and they never learn. {remedy}",
        )

    def _report_unstepped(self, passes: int) -> None:
        groups = defaultdict(list)
        for weight in self.history.weights():
            unstepped = weight.optimizers and not any(record.steps for record in weight.optimizers)
            if unstepped and weight.backwards >= passes and not weight.managed:
                groups[weight.optimizers[-1]].append(weight)
        for record, weights in groups.items():
            if site := weights[0].backward_site:
                built = f" built on {record.site.seen_from(site)}" if record.site else ""
                self.report(
                    "not-optimized",
                    site,
                    f"backward() ran {weights[0].backwards} times, but step() was never called on the "
                    f"{record.name}{built}, so {describe(weights)} never learn. Call its step() after backward().",
                )
