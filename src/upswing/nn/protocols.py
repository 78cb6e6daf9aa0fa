"""Checks that a user's memory cell, encoder or head keeps its small protocol, made before anything trains."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from upswing.base.errors import ConfigError, ShapeError
from upswing.nn.heads import OwnHead
from upswing.nn.recurrent import Memory, State
from upswing.nn.spaces.actions import ActionLayout

ROWS = 3  # More than one, and unlike any usual width, so that a swapped or stray axis shows.


class UserMemory(Memory):
    """Runs a user's one-step cell over sequences."""

    def __init__(self, cell: Any, input_size: int) -> None:
        super().__init__()
        check_cell(cell, input_size)
        self.cell, self.output_size = cell, int(cell.output_size)

    def initial_state(self) -> State:
        return tuple(self.cell.initial_state())

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        y, state = self.cell(x, state)
        return y, tuple(state)


def check_cell(cell: Any, input_size: int) -> None:
    """Refuse a cell whose state or output has a wrong type or shape, or that uses a weight as its state."""
    name = type(cell).__name__
    if not isinstance(cell, nn.Module):
        raise ConfigError(f"The memory factory returned a {name}. It must return an nn.Module.")
    for member in ("output_size", "initial_state"):
        if not hasattr(cell, member):
            raise ConfigError(
                f"{name} has no {member}. A memory needs output_size, initial_state() and forward(x, state)."
            )
    _check_step(cell.eval(), input_size, _checked_initial_state(cell))


def _checked_initial_state(cell: Any) -> State:
    call = f"{type(cell).__name__}.initial_state()"
    state = cell.initial_state()
    parts = state if isinstance(state, tuple | list) else (state,)
    owners = {weight.untyped_storage().data_ptr(): name for name, weight in cell.named_parameters()}
    for part in parts:
        if isinstance(part, Tensor) and (owner := owners.get(part.untyped_storage().data_ptr())):
            raise ShapeError(
                f"{call} returns the weight {owner}, of shape {list(part.shape)}, as state. Expected a new tensor "
                f"for one row, such as torch.zeros({cell.output_size}) of shape [{cell.output_size}]."
            )
    if not isinstance(state, tuple | list) or not all(isinstance(part, Tensor) for part in parts):
        raise ShapeError(
            f"{call} returns {_describe(state)}. Expected a tuple of tensors for one row, such as "
            f"(torch.zeros({cell.output_size}),) with shape [{cell.output_size}]."
        )
    return tuple(parts)


def _check_step(cell: Any, input_size: int, initial: State) -> None:
    name, shapes = type(cell).__name__, [list(part.shape) for part in initial]
    try:
        y, state = _step(cell, input_size, initial)
        wrong = _fault(cell, y, state, initial)
    except Exception as error:
        wrong = f"raises {type(error).__name__}: {error}"
    if wrong is None:
        return
    if (unbatched := _without_batch_axis(cell, input_size, initial)) is not None:
        raise ShapeError(
            f"{name}.initial_state() gives shapes {shapes}, but expected {unbatched}: the state of one row, with "
            "no batch axis. Upswing adds that axis itself."
        )
    raise ShapeError(
        f"{name}.forward, given x {[ROWS, input_size]} and states {[[ROWS, *shape] for shape in shapes]}, {wrong}. "
        f"Expected (y {[ROWS, cell.output_size]}, a tuple of states of those shapes). "
        f"initial_state() gives shapes {shapes}: are they those of one row?"
    )


@torch.no_grad()
def _step(cell: Any, input_size: int, initial: State) -> Any:
    return cell(torch.zeros(ROWS, input_size), tuple(part.expand(ROWS, *part.shape).clone() for part in initial))


def _fault(cell: Any, y: Any, state: Any, initial: State) -> str | None:
    if not isinstance(y, Tensor) or y.shape != (ROWS, cell.output_size):
        return f"returns as y {_describe(y)}"
    shapes = [getattr(part, "shape", None) for part in state] if isinstance(state, tuple | list) else None
    if shapes != [(ROWS, *part.shape) for part in initial]:
        return f"returns as state {_describe(state)}"
    if any(new.is_floating_point() and not old.is_floating_point() for new, old in zip(state, initial, strict=True)):
        return f"turns the state {_describe(initial)} into floats, which it cannot hold"
    return None


def _without_batch_axis(cell: Any, input_size: int, initial: State) -> list[list[int]] | None:
    """The shapes that work once leading axes are dropped, if any do."""
    while any(part.ndim > 1 for part in initial):
        initial = tuple(part[0] if part.ndim > 1 else part for part in initial)
        try:
            y, state = _step(cell, input_size, initial)
        except Exception:
            continue
        if _fault(cell, y, state, initial) is None:
            return [list(part.shape) for part in initial]
    return None


def check_encoder(encoder: Any, observations: Any, rows: int) -> int:
    """The number of features that `encoder` gives for a batch of `rows` observations."""
    name = type(encoder).__name__
    if not isinstance(encoder, nn.Module):
        raise ConfigError(f"The encoder factory returned a {name}. It must return an nn.Module.")
    given = f"The encoder {name}, given {rows} observations as {_describe(observations)},"
    try:
        with torch.no_grad():
            features = encoder.eval()(observations)
    except Exception as error:
        raise ShapeError(f"{given} raises {type(error).__name__}: {error}") from error
    if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != rows:
        raise ShapeError(f"{given} returns {_describe(features)}. Expected a tensor of shape [{rows}, features].")
    return features.shape[1]


@torch.no_grad()
def checked_head(head: Any, layout: ActionLayout, *shapes: tuple[int, ...]) -> OwnHead:
    """`shapes` are those of one sample's inputs."""
    name, wanted = type(head).__name__, layout.logit_count + layout.real_count
    if not isinstance(head, nn.Module):
        raise ConfigError(f"The head factory returned a {name}. It must return an nn.Module.")
    methods = [method for method in ("choose", "score") if inspect.ismethod(getattr(head, method, None))]
    if len(methods) == 1:
        raise ConfigError(f"{name} has {methods[0]} alone. A distribution of its own needs both choose and score.")
    outputs = _tried(f"The head {name}", head.eval(), *(torch.zeros(ROWS, *shape) for shape in shapes))
    width = outputs.shape[1] if methods and isinstance(outputs, Tensor) and outputs.ndim == 2 else wanted
    parts = f"{layout.logit_count} logits and then {layout.real_count} means"
    _require_shape(f"The head {name}", outputs, (ROWS, max(width, layout.logit_count)), parts)
    if methods:
        own: Any = head
        for noise in (None, torch.zeros(ROWS, layout.width)):
            action = _tried(f"{name}.choose", own.choose, outputs, noise)
            _require_shape(f"{name}.choose", action, (ROWS, layout.width), "an action for each sample")
        scores = _tried(f"{name}.score", own.score, outputs, action.float())
        for part in scores if isinstance(scores, tuple) and len(scores) == 2 else [None]:
            _require_shape(f"{name}.score", part, (ROWS,), "for each of a log-probability and an entropy")
    return OwnHead(head, width, bool(methods))


def _tried(what: str, call: Callable[..., Any], *given: Any) -> Any:
    try:
        return call(*given)
    except Exception as error:
        raise ShapeError(f"{what}, given {_describe(given)}, raises {type(error).__name__}: {error}") from error


def _require_shape(what: str, found: Any, shape: tuple[int, ...], meaning: str) -> None:
    if not isinstance(found, Tensor) or found.shape != shape:
        raise ShapeError(f"{what} returns {_describe(found)} for {ROWS} samples. Expected {list(shape)}: {meaning}.")


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {list(value.shape)}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_describe, value))})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_describe(part)}" for key, part in value.items()) + "}"
    return f"a {type(value).__name__}"
