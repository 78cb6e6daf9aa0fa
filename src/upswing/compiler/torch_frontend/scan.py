"""The one loop over time. An engine that records a policy takes its place, and records a single step."""

from collections.abc import Callable
from contextvars import ContextVar

import torch
from torch import Tensor

Tensors = tuple[Tensor, ...]
Step = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]


def _step_by_step(step: Step, inputs: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
    results = []
    for now in zip(*inputs, strict=True):
        outputs, state = step(now, state)
        results.append(outputs)
    return tuple(map(torch.stack, zip(*results, strict=True))), state


LOOP = ContextVar("LOOP", default=_step_by_step)


def is_recording() -> bool:
    return not torch.compiler.is_compiling() and LOOP.get() is not _step_by_step


def scan(step: Step, inputs: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
    """Run `outputs, state = step(inputs, state)` along the inputs' first axis, and stack the outputs."""
    return (LOOP.get() if len(inputs[0]) > 1 and is_recording() else _step_by_step)(step, inputs, state)
