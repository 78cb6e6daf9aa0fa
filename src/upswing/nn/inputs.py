"""From flat observation rows to features: one-hot and normalised inputs, the stock CNN, and a user's encoder."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from upswing.base.errors import ConfigError
from upswing.nn.entities import RowScaling
from upswing.nn.first_layers import CLIP, FirstLayers, Rescaling
from upswing.nn.nesting import nested_observations
from upswing.nn.network import ImageForm
from upswing.nn.protocols import check_encoder
from upswing.nn.spaces.leaves import SpaceLeaf, leaves_of
from upswing.nn.spaces.observations import ObservationLayout, image_axes

BOARD = 20  # Up to this side every cell counts, so none is strided over.
LOOSE = 4  # Bounds this many times as wide as the pixels say nothing about them.
SOFT_CLIP = 2.5  # Deviations that a squashed input nears.
SAMPLES = 128  # Pictures in which to look for a background.


class Inputs(nn.Module):
    """Discrete columns become one-hot, and real ones are normalised. It has statistics but no weights."""

    mean: Tensor
    scale: Tensor
    choices: Tensor
    offsets: Tensor
    gains: Tensor | None

    def __init__(
        self,
        layout: ObservationLayout,
        *,
        normalize: bool,
        soft: bool = False,
        encoded: bool = False,
        world_gain: float = 1.0,
    ) -> None:
        """If `encoded`, a user's encoder reads the observation's own choices, of which there may be millions."""
        super().__init__()
        self.layout, self.soft = layout, soft and normalize
        self.clip = CLIP if normalize else torch.finfo(torch.float32).max
        real = layout.real.stop - layout.real.start
        self.discrete = slice(layout.agent_id.start if encoded else 0, layout.discrete.stop)
        choices = torch.tensor(layout.choices[self.discrete])
        self.one_hot_size = int(choices.sum())
        self.output_size = self.one_hot_size + real
        self.register_buffer("mean", torch.zeros(real))
        self.register_buffer("scale", torch.ones(real))
        self.register_buffer("choices", choices, persistent=False)
        self.register_buffer("offsets", choices.cumsum(0) - choices, persistent=False)
        gains = torch.where(torch.arange(layout.real.start, layout.real.stop) < layout.world.start, 1.0, world_gain)
        self.register_buffer("gains", gains if (gains != 1).any() else None, persistent=False)
        self.entities: Any = RowScaling(layout.entities.width, self.clip) if layout.entities else None

    def forward(self, rows: Tensor) -> Tensor:
        """`[N, layout.width]` to `[N, output_size]`."""
        real = ((rows[:, self.layout.real] - self.mean) * self.scale).clamp(-self.clip, self.clip)
        if self.soft:
            real = real * (1 + real.square() / SOFT_CLIP**2).rsqrt()
        if self.gains is not None:
            real = real * self.gains
        if not self.one_hot_size:
            return real
        choice = rows[:, self.discrete].long()
        one_hot = rows.new_zeros(rows.shape[0], self.one_hot_size)
        known = (choice >= 0) & (choice < self.choices)
        one_hot = one_hot.scatter_add(1, self.offsets + choice * known, known.to(rows.dtype))
        return torch.cat([one_hot, real], 1)


class StockEncoder(nn.Module):
    """The features as they are, then a small CNN's output for each image."""

    def __init__(self, inputs: Inputs, feature_count: int, form: ImageForm) -> None:
        super().__init__()
        self.images = nn.ModuleList(ImageEncoder(leaf, form) for leaf in inputs.layout.images)
        self.output_size = feature_count + ImageEncoder.output_size * len(self.images)

    def forward(self, rows: Tensor, pixels: Tensor | None, features: Tensor) -> Tensor:
        return torch.cat([features, *(image(pixels) for image in self.images)], 1) if self.images else features


class UserEncoder(nn.Module):
    """A user's module on observations as the env gave them, then the inputs that Upswing adds to them."""

    added: Tensor

    def __init__(
        self, factory: Callable[[Any], nn.Module], inputs: Inputs, feature_count: int, *, normalize: bool
    ) -> None:
        super().__init__()
        self.layout = layout = inputs.layout
        if len(layout.spaces) > 1:
            raise ConfigError("Network.encoder needs one observation space, but this team's agents have several.")
        if isinstance(factory, nn.Module):
            raise ConfigError("Network.encoder takes a factory, such as `lambda space: MyEncoder()`, not a module.")
        self.module = factory(layout.spaces[0])
        own_numbers = layout.previous_numbers.start - layout.real.start
        added = np.r_[: inputs.one_hot_size, inputs.one_hot_size + own_numbers : feature_count]
        self.register_buffer("added", torch.from_numpy(added).long(), persistent=False)
        example = nested_observations(layout, torch.zeros(3, layout.width), torch.zeros(3, layout.pixel_count))
        self.output_size = check_encoder(self.module, example, 3) + len(added)
        has_numbers = any(leaf.choices is None for leaf in layout.leaves())
        self.first_layers = FirstLayers(self.module, example) if normalize and has_numbers else None

    def forward(self, rows: Tensor, pixels: Tensor | None, features: Tensor) -> Tensor:
        observations = nested_observations(self.layout, rows, pixels)
        own = self.first_layers(self.module, observations) if self.first_layers else self.module(observations)
        return torch.cat([own, features[:, self.added]], 1)

    def first_inputs(self, rows: Tensor, pixels: Tensor) -> dict[Rescaling, Tensor]:
        """What each of the module's first layers is given for these observations, before it is rescaled."""
        if self.first_layers is None:
            return {}
        return self.first_layers.inputs(self.module, nested_observations(self.layout, rows, pixels))


class ImageEncoder(nn.Module):
    """Convolutions, then a dense layer. A board gets one, and a picture strided ones until no side is over 8.

    Pixels become `(pixel - low) / span`: by the space's bounds, until `see` finds them loose, or a background.
    """

    output_size = 128
    low: Tensor
    span: Tensor
    is_fitted: Tensor

    def __init__(self, leaf: SpaceLeaf, form: ImageForm) -> None:
        super().__init__()
        self.leaf, self.axes, self.adapts = leaf, image_axes(leaf.space), form == "fitted"
        low, high = float(leaf.space.low.min()), float(leaf.space.high.max())
        self.bounds = (low, high - low) if 0 < high - low < 1e30 else None
        for name, value in zip(("low", "span", "is_fitted"), (*(self.bounds or (0.0, 1.0)), 0.0), strict=True):
            self.register_buffer(name, torch.tensor(value), persistent=self.adapts)

        pixels = self._pixels(torch.zeros(1, leaf.columns.stop))
        is_board = self.adapts and max(pixels.shape[2:]) <= BOARD
        self._has_background = leaf.space.dtype == np.uint8 and not is_board
        self.layers = nn.Sequential()
        while not self.layers or (max(pixels.shape[2:]) > 8 and not is_board):
            side = max(pixels.shape[2:])
            if side > 48:
                size, stride = 7, 4
            elif side > 8 and not is_board:
                size, stride = 3, 2
            else:
                size, stride = 3, 1
            padding = 0 if is_board and min(pixels.shape[2:]) > 8 else size // 2
            convolution = nn.Conv2d(pixels.shape[1], 32 if self.layers else 16, size, stride, padding)
            self.layers.extend([convolution, nn.ReLU()])
            pixels = convolution(pixels)
        self.layers.extend([nn.Flatten(), nn.Linear(pixels.numel(), self.output_size), nn.ReLU()])
        for layer in self.layers:
            if self.adapts and isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
                nn.init.zeros_(layer.get_parameter("bias"))

    def forward(self, rows: Tensor) -> Tensor:
        return self.layers(self._pixels(rows))

    def see(self, rows: np.ndarray, counted: np.ndarray) -> None:
        """Fit the scale to `rows [..., pixel_count]`: once, and again only if they outgrow it by far."""
        if not self.adapts or (
            self.is_fitted and self.bounds and math.isclose(self.span, self.bounds[1], rel_tol=1e-6)
        ):
            return
        pixels = rows[..., self.leaf.columns]
        least, most = float(pixels.min(-1)[counted].min()), float(pixels.max(-1)[counted].max())
        reach = max(abs(least - float(self.low)), abs(most - float(self.low)))
        if least == most or (self.is_fitted and reach <= LOOSE * self.span):
            return
        low = min(max(0.0, least), most)  # A background of 0 stays 0.
        span = max(most - low, low - least)
        if self.bounds and LOOSE * (most - least) > self.bounds[1]:
            low, span = self.bounds
            if self._has_background and not self.is_fitted:
                low = _background(pixels[tuple(np.argwhere(counted)[-SAMPLES:].T)], low)
        for buffer, value in ((self.low, low), (self.span, span), (self.is_fitted, 1)):
            buffer.fill_(value)

    def _pixels(self, rows: Tensor) -> Tensor:
        """`[N, channels, height, width]`. The frames of a stack are further channels."""
        pixels = (rows[:, self.leaf.columns].unflatten(1, self.leaf.space.shape).float() - self.low) / self.span
        if self.adapts and not self.bounds:
            pixels = pixels.clamp(-2 * LOOSE, 2 * LOOSE)  # Until it has been fitted, the scale may be anything.
        if self.axes == "HW":
            return pixels[:, None]
        if self.axes in ("HWC", "KHWC"):
            pixels = pixels.permute(0, 3, 1, 2) if self.axes == "HWC" else pixels.permute(0, 1, 4, 2, 3)
        return pixels.flatten(1, 2) if pixels.ndim == 5 else pixels


def _background(pixels: np.ndarray, otherwise: float) -> float:
    """The value that most pixels have. Unless that is made 0, it moves all a filter's weights one way until it dies."""
    middle = np.median(pixels)
    return float(middle) if 2 * np.count_nonzero(pixels == middle) > pixels.size else otherwise


class EmbeddingSum(nn.Module):
    """The sum of one learnt vector for each active feature. Use it as `Network(encoder=EmbeddingSum)`.

    A discrete entry's value is a feature. A Box's entries are counts, which weigh their vectors. The cost
    follows the number of entries, however many values each has.
    """

    offsets: Tensor

    def __init__(self, space: Space[Any], size: int = 64) -> None:
        super().__init__()
        leaf, *more = leaves_of(space, "obs")
        if more or leaf.path:
            raise ConfigError(f"EmbeddingSum needs a space that is not nested, but the env has {space}.")
        self.counts = leaf.choices is None
        choices = torch.ones(leaf.size, dtype=torch.long) if leaf.choices is None else torch.tensor(leaf.choices)
        self.register_buffer("offsets", choices.cumsum(0) - choices - torch.as_tensor(leaf.start), persistent=False)
        self.vectors = nn.Parameter(torch.randn(int(choices.sum()), size) / math.sqrt(leaf.size))

    def forward(self, obs: Tensor) -> Tensor:
        """`[N, *space.shape]` to `[N, size]`."""
        obs = obs.reshape(obs.shape[0], -1)
        if self.counts:
            return obs @ self.vectors
        return nn.functional.embedding_bag(obs + self.offsets, self.vectors, mode="sum")
