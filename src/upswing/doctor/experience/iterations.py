"""One iteration of a loop: the steps that it takes, and then what it learns from them."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from upswing.base.sites import Site
from upswing.doctor.experience.env_steps import EnvStep, Stream
from upswing.doctor.experience.fingerprints import Numbers
from upswing.doctor.experience.input_rows import InputRows, Pick
from upswing.doctor.tracing.provenance import Node


@dataclass
class Weighting:
    """The weights that one backward pass gave to steps, and what they were before they were standardised."""

    steps: list[EnvStep]
    weights: Numbers
    raw: Numbers | None


@dataclass
class WatchedPolicy:
    site: Site  # where its advantages are made
    loss_site: Site
    is_modelled: bool  # they come from a network with several outputs, such as a table of Q-values
    weightings: list[Weighting] = field(default_factory=list)
    weighted: set[EnvStep] = field(default_factory=set)


@dataclass
class Critic:
    target: Node
    loss_site: Site
    has_gradient: bool  # the target has, through this very head
    targets: dict[EnvStep, tuple[float, float]] = field(default_factory=dict)  # each with the value that met it
    is_alone: bool = True  # nothing else is asked of this head


class Iteration:
    def __init__(self) -> None:
        self.steps: list[EnvStep] = []
        self.policies: dict[Node | None, WatchedPolicy] = {}
        self.critics: dict[Node, Critic] = {}
        self.values: dict[Node, dict[int, dict[int, float]]] = {}  # by head, by its count of steps, by key
        self.columns: deque[tuple[Node, Numbers]] = deque(maxlen=48)  # tensors with one number for each step
        self._ended: set[Stream] = set()
        self._by_shown: dict[int | None, list[EnvStep]] = {}  # for a loss that reads what acting had transformed
        self._by_key: dict[int | None, list[EnvStep]] = {}

    def add(self, step: EnvStep) -> None:
        self.steps.append(step)
        for key in (step.key, *step.other_keys):
            self._by_key.setdefault(key, []).append(step)
        if step.shown and step.key not in step.shown:
            self._by_shown.setdefault(step.shown[0], []).append(step)
        step.follows_end = step.stream in self._ended
        if step.terminated or step.truncated:
            self._ended.add(step.stream)

    def add_values(self, head: Node, version: int, keys: list[int], values: list[float]) -> None:
        """Advantages come from the critic as it was in acting, or as it is when the policy first learns."""
        versions = self.values.setdefault(head, {})
        if version not in versions:
            if self.policies and versions:
                return
            if len(versions) > 1:
                versions.popitem()
        versions.setdefault(version, {}).update(zip(keys, values, strict=True))

    def tie(self, input_rows: InputRows | None, rows: int) -> list[EnvStep | None]:
        """The step of each of a tensor's rows, or None where that is in doubt."""
        if input_rows is None or (found := input_rows.rows(rows)) is None:
            return [None] * rows
        keys, clocks = found
        by_key = self._by_shown if self._by_key.keys().isdisjoint(keys) else self._by_key
        options = [by_key.get(key, []) for key in keys]
        if all(len(steps) < 2 for steps in options):
            return [steps[0] if steps else None for steps in options]
        in_order = self._in_order(keys, input_rows.picks) if len(set(clocks)) == 1 else None
        if in_order and (clocks[0] > self.steps[-1].clock or all(step.clock == clocks[0] for step in in_order)):
            return [*in_order]
        # A row that was computed while acting is known by its time. Rows of one time come in their order.
        taken: Counter[tuple[int, int]] = Counter()
        tied: list[EnvStep | None] = []
        for key, clock, steps in zip(keys, clocks, options, strict=True):
            if len(steps) > 1:
                steps = [step for step in steps if step.clock == clock][taken[key, clock] :]
                taken[key, clock] += 1
            tied.append(steps[0] if steps else None)
        return tied

    def valued(self, head: Node, values: Numbers) -> list[EnvStep | None]:
        """The step that has each of these values, or None where several have."""
        by_value: dict[float, set[EnvStep]] = {}
        for table in self.values.get(head, {}).values():
            for key, value in table.items():
                by_value.setdefault(value, set()).update(self._by_key.get(key, ()))
        found = (by_value.get(value, ()) for value in values.tolist())
        return [next(iter(steps)) if len(steps) == 1 else None for steps in found]

    def _in_order(self, keys: list[int], picks: Sequence[Pick]) -> list[EnvStep] | None:
        """Where observations recur, the rows may be the latest steps in some plain order, or picked from those."""
        for length, index in (*picks, (len(keys), slice(None))):
            rows = list(range(length))[index] if isinstance(index, slice) else index.flatten().tolist()
            for steps in (self.steps, [step for step in self.steps if not step.is_idle]):
                by_time = steps[-length:]
                if len(by_time) < length or len(rows) != len(keys):
                    continue
                for order in (by_time, sorted(by_time, key=lambda step: step.stream.number)):
                    if all(
                        order[row].key == key or key in order[row].other_keys
                        for row, key in zip(rows, keys, strict=True)
                    ):
                        return [order[row] for row in rows]
        return None
