"""An objective's `targets` as one compiled call. The plain twin is `estimates`, of which it is a recording."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from upswing.compiler.graph.nodes import Leaf
from upswing.compiler.kernels.jit import Array
from upswing.compiler.program import Program
from upswing.compiler.torch_frontend.closed import is_closed
from upswing.compiler.torch_frontend.passes import Pass, Work
from upswing.compiler.torch_frontend.recording import Recording
from upswing.compiler.torch_frontend.rules import UnsupportedError
from upswing.compiler.torch_frontend.watch import Watch
from upswing.compiler.torch_frontend.weights import Weights
from upswing.engines.native.settings import RecordedSettings
from upswing.engines.torch.loss import read_field
from upswing.objectives import Objective
from upswing.objectives.samples import Transitions
from upswing.training.targets import Estimates, estimates, measured

FIRST_UPDATE = 16  # A trial of a few updates is not kept waiting for a recording.
MOST_RECORDINGS = 4
TOLERANCE = 1e-3  # Of a target's largest entry.
TENSORS = "reward", "value", "next_value", "terminated", "truncated", "valid", "old_log_prob", "reward_unit"

Read = Callable[[Transitions], Array]


class CompiledTargets:
    """Gives what `estimates` does, in tensors that the next call overwrites. If there is an `obstacle`, torch does."""

    def __init__(self) -> None:
        self._settings, self._recordings = RecordedSettings(), 0
        self.obstacle: str | None = None

    def __call__(self, objective: Objective, steps: Transitions) -> Estimates:
        if steps.updates >= FIRST_UPDATE and not self.obstacle:
            try:
                if not self._settings.follow(objective, steps.rollout, *steps.fields):
                    self._record(objective, steps)
                return self._replay.run(steps)
            except (UnsupportedError, IndexError) as error:
                self.obstacle = str(error)
        return estimates(objective, steps)

    def _record(self, objective: Objective, steps: Transitions) -> None:
        self._recordings += 1
        if self._recordings > MOST_RECORDINGS:
            raise UnsupportedError("numbers in Python that change again and again")
        methods = (vars(kind).get("targets") for kind in type(objective).__mro__)
        recordable, watch = self._settings.recordable(objective, *methods)
        if not is_closed(watch, recordable):  # A comparison with torch at each update would save nothing.
            raise UnsupportedError("code that may read what no watch can see")
        self._replay = Replay(recordable, steps, watch)
        if watch.has_users_code and not _agree(self._replay.run(steps), estimates(objective, steps)):
            raise UnsupportedError("targets that differ from their own recording")


class Replay:
    """`estimates`, for any steps of the same rollout as the `example`."""

    def __init__(self, objective: Objective, example: Transitions, watch: Watch) -> None:
        self._inputs = _inputs_of(example)
        self._arrays = {name: read(example).copy() for name, read in self._inputs.items() if name != "log_prob"}
        self._arrays["log_prob"] = self._arrays["old_log_prob"].copy()
        self._work = work = Pass(Weights(nn.Module()), lambda each: self._describe(each, objective, example), watch)
        self._arrays = {name: array for name, array in self._arrays.items() if name in work.plan.names}

        targets = {key: np.zeros(shape, np.float32) for key, shape in work.shapes.items()}
        self._targets = dict(zip(self._names, map(torch.from_numpy, targets.values()), strict=True))
        self._sums = np.zeros(len(work.sums), np.float32)
        sums = {name: self._sums[k, ...] for k, name in enumerate(work.sums)}
        self._program = Program(*work.link(self._arrays | targets | sums)[:4])

    def run(self, steps: Transitions) -> Estimates:
        for name, array in self._arrays.items():
            array[...] = self._inputs[name](steps)
        self._work.pull()
        self._program.run()
        self._work.check(self._sums)
        return Estimates(self._targets, steps.logged | dict(zip(self._logged, self._sums.tolist(), strict=False)))

    def _describe(self, recording: Recording, objective: Objective, example: Transitions) -> Work:
        def given(name: Hashable) -> Tensor:
            array = self._arrays[name]
            return recording.given(torch.from_numpy(array.copy()), Leaf(name, array.shape, array.dtype.str[1:]))

        def further(name: Hashable, read: Read) -> Tensor:
            self._inputs[name] = read
            self._arrays.setdefault(name, read(example).copy())
            return given(name)

        def from_rollout(field: str) -> Tensor:
            return further(field, lambda steps: getattr(steps.rollout, field)[: steps.rollout.steps])

        def read(name: Any) -> Any:
            if isinstance(name, tuple):
                return further(name, lambda steps: measured(steps.rollout, name[1]))
            return given(name) if name == "log_prob" else read_field(example.rollout, name, from_rollout)

        tensors: dict[str, Any] = {name: given(name) for name in TENSORS}
        fields = {name: given(("field", name)) for name in example.fields}
        steps = Transitions(
            **tensors, fields=fields, progress=0, updates=0, rollout=example.rollout, all_valid=False, read=read
        )
        del steps.progress, steps.updates, steps.rollout  # They would be recorded as constants.
        targets, metrics = estimates(objective, steps)
        if any(target.dtype != torch.float32 or not target.numel() for target in targets.values()):
            raise UnsupportedError("a target that holds no floats")
        self._names, self._logged = list(targets), list(metrics)
        return Work(
            {("target", name): recording.result(target) for name, target in targets.items()},
            {("metric", name): recording.result(torch.as_tensor(metric)) for name, metric in metrics.items()},
        )


def _inputs_of(example: Transitions) -> dict[Hashable, Read]:
    def attribute(name: str) -> Read:
        return lambda steps: getattr(steps, name).numpy(force=True)

    def field(name: str) -> Read:
        return lambda steps: steps.fields[name].numpy(force=True)

    attributes: dict[Hashable, Read] = {name: attribute(name) for name in (*TENSORS, "log_prob")}
    return attributes | {("field", name): field(name) for name in example.fields}


def _agree(found: Estimates, expected: Estimates) -> bool:
    return found.targets.keys() == expected.targets.keys() and all(
        found.targets[name].allclose(target, 0, TOLERANCE * float(target.nan_to_num(0, 0, 0).abs().max()), True)
        for name, target in expected.targets.items()
    )
