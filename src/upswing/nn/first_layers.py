"""Normalisation for a user's encoder, at the places where weights first meet the observation.

The encoder itself is given raw observations, since it may compare them, bin them or scale them by hand. Only what it
passes to a layer is normalised, and of that only the columns that are badly scaled.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# Calls that weigh their first argument, with the axis of its columns.
LAYERS: dict[Any, int] = {
    **dict.fromkeys((functional.linear, functional.layer_norm, torch.matmul, Tensor.matmul, torch.mm, Tensor.mm), -1),
    **dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu, torch.lstm_cell, torch.gru_cell), -1),
    **dict.fromkeys((torch.conv1d, torch.conv2d, torch.conv3d, functional.batch_norm), 1),
}
OUTPUT = ""  # In place of a weight's name: the encoder's output, which Upswing's own layers weigh.
CLIP = 10.0  # Normalised inputs stay within this many deviations of their mean.
LARGE, SMALL, OFFSET = 4.0, 0.05, 4.0  # Limits on a column's typical size, its largest, and its mean over its range.
FINEST = 2**-12  # A deviation that is a smaller share of the size may be rounding, as after a saturated tanh.

Visit = Callable[[str, Tensor, int], Tensor]  # From a weight's name, what it weighs and the axis, to what it is given.


class Rescaling(nn.Module):
    """One layer's input, as it is until `fit`. `raw [columns]` is true where no weight has had a part in it."""

    raw: Tensor
    mean: Tensor
    scale: Tensor
    limit: Tensor

    def __init__(self, raw: Tensor) -> None:
        super().__init__()
        self.register_buffer("raw", raw, persistent=False)
        for name, value in (("mean", 0.0), ("scale", 1.0), ("limit", torch.finfo(torch.float32).max)):
            self.register_buffer(name, torch.full(raw.shape, value))

    def forward(self, x: Tensor, axis: int) -> Tensor:
        shape = -1, *[1] * (x.ndim - 1 - axis % x.ndim)
        mean, scale, limit = (part.view(shape) for part in (self.mean, self.scale, self.limit))
        return ((x - mean) * scale).clamp(-limit, limit)

    def fit(self, mean: Tensor, std: Tensor, least: Tensor, most: Tensor) -> None:
        """Each is `[columns]`. Normalising sets in by degrees past a limit, so that a policy never jumps."""
        varies, largest = most > least, torch.maximum(most, -least)
        excess = mean.hypot(std) / LARGE
        excess = excess.maximum(torch.maximum(SMALL / largest, mean.abs() / (most - least) / OFFSET).where(varies, 0))
        share = excess.log2().clamp(0, 1).where(self.raw.cpu(), 0)
        self.mean.copy_(share * mean)
        self.scale.copy_(std.maximum(FINEST * largest).where(varies, largest) ** -share)
        self.limit.copy_((CLIP / share).clamp(max=torch.finfo(torch.float32).max))


class FirstLayers(nn.Module):
    """The rescalings of one encoder, found by running it on an `example` of its observations."""

    def __init__(self, encoder: nn.Module, example: Any) -> None:
        super().__init__()
        raw: dict[str, Tensor] = {}

        def note(name: str, x: Tensor, axis: int) -> Tensor:
            raw[name] = ~_columns(x, axis).isnan().any(0) & raw.get(name, True)
            return x

        with torch.no_grad(), _nan_weights(encoder):  # NaN marks whatever depends on a weight.
            _run(encoder, example, [OUTPUT, *dict(encoder.named_parameters())], note)
        self.names = [name for name, columns in raw.items() if columns.any()]
        self.rescalings = nn.ModuleList(Rescaling(raw[name]) for name in self.names)

    def forward(self, encoder: nn.Module, observations: Any) -> Tensor:
        return _run(encoder, observations, self.names, self._rescale)

    @torch.no_grad()
    def inputs(self, encoder: nn.Module, observations: Any) -> dict[Rescaling, Tensor]:
        """`[rows, columns]`: what each is given, apart from those of frozen layers, which know their inputs' scale."""
        seen: dict[str, list[Tensor]] = {}

        def note(name: str, x: Tensor, axis: int) -> Tensor:
            if name == OUTPUT or encoder.get_parameter(name).requires_grad:
                seen.setdefault(name, []).append(_columns(x, axis))
            return self._rescale(name, x, axis)

        _run(encoder, observations, self.names, note)
        return {self._rescaling(name): torch.cat(parts) for name, parts in seen.items()}

    def _rescaling(self, name: str) -> Any:
        return self.rescalings[self.names.index(name)]

    def _rescale(self, name: str, x: Tensor, axis: int) -> Tensor:
        return self._rescaling(name)(x, axis)


class _BeforeLayers(TorchFunctionMode):
    """Passes the input of each call that uses one of `weights`, given by id, through `visit`."""

    def __init__(self, weights: dict[int, str], visit: Visit) -> None:
        super().__init__()
        self._weights, self._visit = weights, visit

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in LAYERS and args:
            others = [*args[1:], *(kwargs or {}).values()]
            flat = (part for each in others for part in (each if isinstance(each, list) else [each]))
            if name := next((self._weights[id(part)] for part in flat if id(part) in self._weights), None):
                args = self._visit(name, args[0], LAYERS[func]), *args[1:]
        return func(*args, **kwargs or {})


def _run(encoder: nn.Module, observations: Any, names: list[str], visit: Visit) -> Tensor:
    with _BeforeLayers({id(weight): name for name, weight in encoder.named_parameters() if name in names}, visit):
        features = encoder(observations)
    return visit(OUTPUT, features, -1) if OUTPUT in names else features


def _columns(x: Tensor, axis: int) -> Tensor:
    return x.movedim(axis, -1).reshape(-1, x.shape[axis])


@contextmanager
def _nan_weights(module: nn.Module) -> Iterator[None]:
    values = {weight: weight.data for weight in module.parameters() if weight.is_floating_point()}
    try:
        for weight in values:
            weight.data = weight.new_full((), math.nan).expand(weight.shape)
        yield
    finally:
        for weight, value in values.items():
            weight.data = value
