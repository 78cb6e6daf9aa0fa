"""`wrong-sign`, `leaky-target` and one kind of `no-gradient`: the product of a log-probability and its weight."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from upswing.base.sites import Site
from upswing.doctor.rules.rule import Backward, Rule, Step
from upswing.doctor.tracing.operations import DIFFERENCES, DISTRIBUTIONS, DRAWS, LAYERS, PICKS, is_binary
from upswing.doctor.tracing.provenance import Call, Node, Role, Weight, ancestors, graph, lineage
from upswing.doctor.tracing.roles import NEGATIVE_LOG_LIKELIHOODS, factors, residual
from upswing.doctor.tracing.tape import Entry, PolicyTerm

ACTING = DRAWS | {"rsample", "numpy", "tolist"}
SMALL_PUSH = 0.1  # of the largest that a reward gives
WRONG_SIGN_BY_FACTOR = (
    "The optimizer minimises log-probability times a reward that was never negative, so the more an action earns, the "
    "less likely it becomes: the policy learns to do badly. Use either a minus sign before the product or "
    "`maximize=True`, and not both. (If the factor is a cost, the sign is right; subtract a baseline.)"
)
WRONG_SIGN_BY_ENV = (
    "The optimizer lowers the log-probability of each action in proportion to its advantage, as measured by the "
    "env's own rewards, so the policy learns to do badly. The loss needs one minus sign, and the advantage is the "
    "return less the baseline."
)


@dataclass
class Factors:
    """What has multiplied log-probabilities on one line, over the whole run."""

    negative: bool = False
    first_number: float | None = None
    varies: bool = False  # as rewards do, and a coefficient does not


@dataclass
class OneSidedLoss:
    """A loss that holds rewards, and that pushes all its log-probabilities one way."""

    site: Site
    factor_sites: set[Site]
    weights: set[Weight]
    descent_lowers: bool  # all its log-probabilities


class PolicyLoss(Rule):
    """The sign is wrong if the loss's slopes push actions down for what they earn.

    What they earn is the env's reward, where samples can be tied to steps, and else the factor that multiplies them.
    """

    before_ops = frozenset({"neg", "mul"})
    after_ops = ACTING

    def start(self) -> None:
        self._factors: dict[Site, Factors] = {}
        self._lowering: dict[Site, set[Site]] = {}  # products that push all actions down, with their factors' lines
        self._raising: set[Site] = set()  # those that have pushed some action up
        self._latest: OneSidedLoss | None = None
        self._acts = False

    def before(self, call: Call) -> None:
        """Turning the gradient round by hand is one more way to ascend."""
        if call.inputs and not call.inputs[0].live and lineage(call.inputs[0])[-1].op == "grad":
            factor = call.argument(1, "other")
            self.history.gradient_negated |= call.op == "neg" or (isinstance(factor, int | float) and factor < 0)

    def after(self, call: Call, node: Node, result: Any) -> None:
        self._acts |= node.derived

    def backward(self, backward: Backward) -> None:
        if not backward.examined:
            return
        self._latest, term = None, backward.term
        if term is None:
            return
        products = [entry for entry in term.entries if entry.node.live and self._see_factor(entry)]
        rewarded = [entry for entry in products if self._factors[entry.node.site].varies]
        sites = {entry.node.site for entry in rewarded}
        for product, score, _ in backward.products:
            if product.site in sites and self._scores_own_draw(score, backward):
                return
        if rewarded and term.scores and backward.is_plain and not any(node.op == "rsample" for node in backward.graph):
            self._see_slopes(backward, term, rewarded, {entry.node.site for entry in products})

    def step(self, step: Step) -> None:
        if self._latest is not None and any(weight in self._latest.weights for weight, _ in step.weights):
            self._see_direction(self._latest, ascends=step.ascends)

    def write(self, call: Call, weight: Weight, tensor: Tensor) -> Callable[[], None] | None:
        """Without an optimizer, the way that a weight moves tells descent from ascent."""
        loss, gradient = self._latest, tensor.grad
        if loss is None or weight.optimizers or gradient is None or weight not in loss.weights:
            return None
        if not loss.descent_lowers:
            return None  # Momentum can go against one gradient, so that is no proof of ascent.
        before = tensor.detach().clone()

        def compare() -> None:
            if slope := ((tensor.detach() - before) * gradient).sum().item():
                self._see_direction(loss, ascends=slope > 0)

        return compare

    def finish(self, *, complete: bool) -> None:
        history = self.history
        if history.gradient_negated:
            return
        for site, factor_sites in self._lowering.items():
            if site not in self._raising and not self._any_negative(factor_sites):
                # A quotient of log-probabilities reverses the slopes too, and is then the fault.
                self.report("wrong-sign", site, WRONG_SIGN_BY_FACTOR, unless=("missing-log",))
                return
        if history.falling_with_reward and history.has_descended and not history.has_ascended:
            self.report(
                "wrong-sign", history.falling_with_reward[0], WRONG_SIGN_BY_ENV, unless=("missing-log", "time-reversed")
            )

    def _see_factor(self, entry: Entry) -> bool:
        """Whether the entry is a product of a log-probability. If so, note what multiplies it."""
        pair = factors(entry.node)
        if pair is None or entry.call is None:
            return False
        factor, seen = pair[1], self._factors.setdefault(entry.node.site, Factors())
        tensors = [each.value for each in entry.inputs if each.node is factor] or entry.call.tensors()
        if factor is not None and tensors:
            values = tensors[0]
            if not self._acts and is_binary(values):
                return True  # Where no action was ever drawn, zeros and ones are a mask and not a reward.
            low = values.min().item() if values.numel() else 0.0
            seen.varies |= values.numel() > 1 and bool(values.any())
            # `log_prob * -reward` has its minus sign, and `value - target` may be one too.
            seen.negative |= _is_negated(factor)
        else:
            low = entry.node.number or 0.0
        if seen.first_number is None:
            seen.first_number = low
        seen.negative |= low < 0
        seen.varies |= low != seen.first_number
        return True

    def _any_negative(self, sites: set[Site]) -> bool:
        return any(self._factors[site].negative for site in sites)

    def _see_slopes(self, backward: Backward, term: PolicyTerm, rewarded: list[Entry], factor_sites: set[Site]) -> None:
        site = rewarded[-1].node.site
        if site in self._raising or self._any_negative(factor_sites):
            return
        total = term.score_weights()
        by_rewards = total - term.score_weights(without=rewarded)
        # Other terms, such as a penalty or a supervised loss, must not push the other way by much.
        pushes = torch.cat([by_rewards, total[total.abs() > SMALL_PUSH * by_rewards.abs().max()]])
        raises, lowers = bool((pushes > 0).any()), bool((pushes < 0).any())
        if raises and lowers:
            self._raising.add(site)
        elif by_rewards.any():
            weights = {node for node in backward.graph if isinstance(node, Weight)}
            self._latest = OneSidedLoss(site, factor_sites, weights, descent_lowers=lowers)

    def _see_direction(self, loss: OneSidedLoss, *, ascends: bool) -> None:
        if loss.descent_lowers != ascends:
            self._lowering.setdefault(loss.site, set()).update(loss.factor_sites)
        else:
            self._raising.add(loss.site)

    def _scores_own_draw(self, score: Node, backward: Backward) -> bool:
        """Report a weighted log-probability of a reparameterised draw that reaches the loss in no other way."""
        for source in graph(score, lambda node: not node.is_source):
            if not source.is_source:
                continue
            draw = _scored_draw(source)
            if draw is None or _has_own_path(draw, backward.loss):
                return False
            self.report(
                "no-gradient",
                source.site,
                "This scores a draw that is still attached to its own distribution (made on "
                f"{draw.site.seen_from(source.site)}). The draw moves with the mean, so the two gradients cancel and "
                "the policy cannot learn where to act. Use sample() in place of rsample(), or detach the action.",
            )
            return True
        return False


def _is_negated(factor: Node) -> bool:
    made = lineage(factor)[-1]
    subtracts = made.op in DIFFERENCES and made.derived
    return made.op == "neg" or subtracts or (made.op == "mul" and (made.number or 0) < 0)


def _scored_draw(source: Node) -> Node | None:
    """The step at which the value being scored was made, with gradient, out of its distribution or mean."""
    if source.op == "log_prob":
        operands = source.parents
    elif difference := residual(source):
        operands = difference.parents[::-1]
    else:
        return None
    if len(operands) != 2:
        return None
    distribution, value = operands
    own = {distribution, *distribution.parents[:1]} if distribution.op in DISTRIBUTIONS else {distribution}
    for node in graph(value, lambda node: node not in own and node.op not in LAYERS):
        if node.op in ("rsample", "add") and own.intersection(node.parents):
            return node
    return None


def _has_own_path(draw: Node, loss: Node) -> bool:
    """Whether gradient reaches the draw other than through its score, a change of variables, or the reward."""
    seen, stack = set(), [loss]
    while stack and draw not in seen:
        node = stack.pop()
        if node in seen or not node.live:
            continue
        seen.add(node)
        if node.op not in ("log", "softplus") and (not node.is_source or _scored_draw(node) is not draw):
            stack += pair[:1] if (pair := factors(node)) else node.parents
    return draw in seen


class LeakyTargets(Rule):
    def start(self) -> None:
        self._critic: set[Weight] = set()  # the weights that hold leaked gradient
        self._discarded = self._harmful = False

    def backward(self, backward: Backward) -> None:
        if self._critic and all(weight.cleared for weight in self._critic):
            self._critic, self._discarded = set(), True
        if not backward.examined:
            return
        for product, score, factor in backward.products:
            if factor is not None and factor.live and (_leaks(score, factor) or _leaks(factor, score)):
                self._critic = {node for node in graph(factor) if isinstance(node, Weight)}
                self._report_leak(product)
                return

    def backward_failed(self, backward: Backward, error: Exception) -> None:
        self._harmful = True

    def step(self, step: Step) -> None:
        self._harmful |= any(weight in self._critic and not weight.cleared for weight, _ in step.weights)

    def finish(self, *, complete: bool) -> None:
        """A leak does nothing if the critic's own `zero_grad` always comes before its step."""
        if self._discarded and not self._harmful:
            self.findings.withdraw("leaky-target")

    def _report_leak(self, product: Node) -> None:
        self.report(
            "leaky-target",
            product.site,
            "The advantage that multiplies the log-probability here still carries gradient, so the policy "
            "loss also trains the critic, towards whatever makes that loss small and away from the true "
            "returns. Multiply by `advantage.detach()`.",
        )


def _leaks(score: Node, factor: Node) -> bool:
    """Whether the factor is a critic's work. A temperature, a gate or the policy's own probability is not."""

    def is_open(node: Node) -> bool:
        is_policy = node.is_source or node.role not in (None, Role.SCORE) or node.op in ("entropy", "rsample")
        return node.live and not (is_policy or node.op in LAYERS or node.op in ("sigmoid", "gumbel_softmax"))

    if score.role is not Role.SCORE or not score.live:
        return False
    reached = [node for node in ancestors([factor], is_open) if node.live]
    subtracts = any(node.op in DIFFERENCES and node.role is not Role.LOG_PROBABILITIES for node in reached)
    sources = [node for node in graph(score, lambda node: not node.is_source) if node.is_source]
    policy = {node for source in sources[:1] for node in graph(source, lambda node: node.op not in LAYERS)}
    # One layer may give both the logits and the value, each a slice of its output.
    sliced = subtracts and any(node.op in PICKS and node not in policy for node in reached)
    critic = [node for node in reached if sliced or node not in policy]
    if any(node.op in LAYERS for node in critic):
        return subtracts or not any(source.op in NEGATIVE_LOG_LIKELIHOODS for source in sources)
    return subtracts and any(isinstance(node, Weight) for node in critic)
