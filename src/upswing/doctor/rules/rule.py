"""What a rule is told, and how it answers."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer

from upswing.base.sites import Site
from upswing.doctor.report import Findings
from upswing.doctor.tracing.env_calls import EnvCall
from upswing.doctor.tracing.history import History
from upswing.doctor.tracing.provenance import Call, Node, Weight, graph
from upswing.doctor.tracing.roles import factors
from upswing.doctor.tracing.tape import PolicyTerm


@dataclass
class Backward:
    """One backward pass. Only a sample of them is `examined`, as a walk of the graph costs as much as the pass."""

    loss: Node
    site: Site
    time: int
    examined: bool
    retains_graph: bool
    is_plain: bool  # no gradient of the user's own was given, and no graph of the gradient was asked for

    @cached_property
    def graph(self) -> list[Node]:
        return graph(self.loss)

    @cached_property
    def term(self) -> PolicyTerm | None:
        return self.loss.entry and PolicyTerm(self.loss.entry)

    @cached_property
    def products(self) -> list[tuple[Node, Node, Node | None]]:
        """Products of a log-probability, with their factors. One speaks for all of its kind on its line."""
        kinds = {(node.site, pair[1] and pair[1].live): (node, *pair) for node in self.graph if (pair := factors(node))}
        return list(kinds.values())


@dataclass
class Step:
    """One step of an optimizer, just before it changes any weight."""

    optimizer: Optimizer
    site: Site
    weights: list[tuple[Weight, Tensor]]

    @property
    def ascends(self) -> bool:
        return any(group.get("maximize") or group.get("lr", 1) < 0 for group in self.optimizer.param_groups)


class Rule:
    """A family of faults. It overrides the events that it needs, and never changes what it is shown."""

    before_ops: ClassVar[Container[str]] = ()
    after_ops: ClassVar[Container[str]] = ()
    wants_more = False  # before the doctor stands back
    may_want_more = False  # after that, depending on what the envs do

    def __init__(self, history: History, findings: Findings) -> None:
        self.history, self.findings = history, findings
        self.report = findings.add
        self.start()

    def start(self) -> None:
        """Set up what the rule remembers."""

    def before(self, call: Call) -> None:
        """An operation in `before_ops` is about to run."""

    def after(self, call: Call, node: Node, result: Any) -> None:
        """An operation in `after_ops` has made `result`, or has taken it out of PyTorch."""

    def failed(self, call: Call, error: Exception) -> None:
        """An operation has raised."""

    def write(self, call: Call, weight: Weight, tensor: Tensor) -> Callable[[], None] | None:
        """An operation is about to change a weight in place. What is returned is called afterwards."""

    def backward(self, backward: Backward) -> None:
        """A backward pass is about to run."""

    def backward_failed(self, backward: Backward, error: Exception) -> None:
        """It has raised."""

    def step(self, step: Step) -> None:
        """An optimizer steps."""

    def env_call(self, call: EnvCall) -> None:
        """An env has been reset, stepped or asked for an observation."""

    def crashed(self, error: Exception) -> None:
        """An error has ended the run."""

    def finish(self, *, complete: bool) -> None:
        """The run is over. It is `complete` unless it crashed or was stopped."""
