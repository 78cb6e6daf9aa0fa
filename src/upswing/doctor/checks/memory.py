"""`check_memory`: tries a user's memory cell before any training depends on it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from upswing.base.errors import ConfigError, ShapeError
from upswing.base.findings import Finding
from upswing.base.settings import checked
from upswing.base.sites import definition_of
from upswing.doctor.report import Report
from upswing.nn.protocols import ROWS, check_cell

STEPS = 32


def check_memory(factory: Callable[[int], nn.Module], *, input_size: int = 5) -> Report:
    """Check the cell that `factory(input_size)` makes, as `Network(memory=factory)` would use it."""
    if isinstance(factory, nn.Module) or not callable(factory):
        raise ConfigError("check_memory takes a callable that makes the cell from its input size, such as its class.")
    input_size = checked("input_size", input_size, int, at_least=1)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return Report(_findings(factory(input_size), input_size))


def _findings(cell: Any, input_size: int) -> list[Finding]:
    findings = []
    at_initial_state = definition_of(getattr(cell, "initial_state", None))
    if isinstance(cell, nn.Module):
        # A weight that starts at zero would hide both its own erasure and whatever it gates.
        for weight in cell.parameters():
            if weight.is_floating_point() and not nn.parameter.is_lazy(weight):
                weight.data.add_(0.1 * torch.randn_like(weight))
        if hasattr(cell, "initial_state") and (changed := _changed_weight(cell)):
            message = (
                f"initial_state() changes the weight {changed}, so what it has learnt is lost at the start "
                "of each episode. Make a new tensor instead, such as `weight.new_zeros(size)`."
            )
            findings.append(Finding("weights-overwritten", message, *at_initial_state))
    try:
        check_cell(cell, input_size)
    except (ShapeError, ConfigError) as error:
        return [*findings, Finding("state-shape", str(error), *at_initial_state)]
    if not findings and (fault := _behaviour(cell.train(), input_size)):
        findings.append(Finding(*fault, *definition_of(cell.forward)))
    return findings


def _changed_weight(cell: Any) -> str | None:
    weights = {name: w for name, w in cell.named_parameters() if not nn.parameter.is_lazy(w)}
    before = {name: weight.detach().clone() for name, weight in weights.items()}
    with torch.no_grad():
        cell.initial_state()
    after = dict(cell.named_parameters())
    return next((name for name in before if not torch.equal(before[name], after[name])), None)


def _behaviour(cell: Any, input_size: int) -> tuple[str, str] | None:
    inputs = torch.randn(STEPS, ROWS, input_size)
    changed = inputs.clone()
    changed[0, 0] += 3 * torch.randn(input_size)
    outputs, again, other = (_run(cell, sequence) for sequence in (inputs, inputs, changed))
    if not outputs.isfinite().all():
        return "non-finite", (
            f"The output is inf or NaN within {STEPS} steps of ordinary inputs. If the state is fed back "
            "into itself, bound it with tanh or layer norm."
        )
    if not torch.allclose(outputs, again, atol=1e-6):
        return "state-leak", (
            "The same inputs and state give other outputs the second time: the cell keeps something outside its "
            "state, which then leaks between episodes and envs. Return all that it remembers as state."
        )
    if not torch.allclose(outputs[:, 1:], other[:, 1:], atol=1e-6):
        return "state-leak", (
            "Changing the input of one row changes the outputs of others, so each env sees into its neighbours, and "
            "acting differs from learning. Look for batch norm, or a sum, softmax or reshape across axis 0."
        )
    if torch.equal(outputs[1:, 0], other[1:, 0]):
        return "state-unused", (
            f"An input has no effect on any of the next {STEPS - 1} outputs, so the policy cannot remember. "
            "Pass the given state to the recurrent layer, and return the new state, not the old one."
        )
    return None


@torch.no_grad()
def _run(cell: Any, inputs: Tensor) -> Tensor:
    """Outputs `[T, N, size]` from the initial state, with the same dropout masks each time."""
    torch.default_generator.manual_seed(1)
    state = tuple(part.expand(ROWS, *part.shape).clone() for part in cell.initial_state())
    outputs = []
    for x in inputs:
        y, state = cell(x.clone(), tuple(state))
        outputs.append(y.clone())
    return torch.stack(outputs)
