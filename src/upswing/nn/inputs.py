"""From flat observation rows to features."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from upswing.base.errors import ConfigError
from upswing.nn.nesting import nested_observations
from upswing.nn.protocols import check_encoder
from upswing.spaces.leaves import Leaf
from upswing.spaces.observations import ObservationLayout, image_axes

CLIP = 10.0  # Normalised inputs stay within this many deviations of their mean.


class Inputs(nn.Module):
    """Discrete columns become one-hot, and real ones are normalised. It has statistics but no weights."""

    mean: Tensor
    scale: Tensor
    choices: Tensor

    def __init__(self, layout: ObservationLayout, *, normalize: bool) -> None:
        super().__init__()
        self.layout = layout
        self.clip = CLIP if normalize else torch.finfo(torch.float32).max
        real = layout.real.stop - layout.real.start
        self.one_hot_size = int(layout.choices.sum())
        self.output_size = self.one_hot_size + real
        self.register_buffer("mean", torch.zeros(real))
        self.register_buffer("scale", torch.ones(real))
        self.register_buffer("choices", torch.tensor(layout.choices), persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        """`[N, layout.width]` to `[N, output_size]`."""
        real = ((rows[:, self.layout.real] - self.mean) * self.scale).clamp(-self.clip, self.clip)
        if not self.one_hot_size:
            return real
        choice = rows[:, self.layout.discrete].long()
        one_hot = rows.new_zeros(rows.shape[0], self.one_hot_size)
        known = (choice >= 0) & (choice < self.choices)
        one_hot = one_hot.scatter(1, self.choices.cumsum(0) - self.choices + choice * known, known.to(rows.dtype))
        return torch.cat([one_hot, real], 1)


class StockEncoder(nn.Module):
    """The features as they are, then a small CNN's output for each image."""

    def __init__(self, inputs: Inputs, feature_count: int) -> None:
        super().__init__()
        self.images = nn.ModuleList(ImageEncoder(leaf) for leaf in inputs.layout.images)
        self.output_size = feature_count + ImageEncoder.output_size * len(self.images)

    def forward(self, rows: Tensor, pixels: Tensor | None, features: Tensor) -> Tensor:
        return torch.cat([features, *(image(pixels) for image in self.images)], 1) if self.images else features


class ImageEncoder(nn.Module):
    """Strided convolutions until no side is longer than 8, then a dense layer. Pixels are scaled by the bounds."""

    output_size = 128

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.leaf, self.axes = leaf, image_axes(leaf.space)
        low, high = float(leaf.space.low.min()), float(leaf.space.high.max())
        self.low, self.span = (low, high - low) if 0 < high - low < 1e30 else (0.0, 1.0)

        pixels = self._pixels(torch.zeros(1, leaf.columns.stop))
        self.layers = nn.Sequential()
        while not self.layers or max(pixels.shape[2:]) > 8:
            side = max(pixels.shape[2:])
            size, stride = (7, 4) if side > 48 else (3, 2) if side > 8 else (3, 1)
            convolution = nn.Conv2d(pixels.shape[1], 32 if self.layers else 16, size, stride, size // 2)
            self.layers.extend([convolution, nn.ReLU()])
            pixels = convolution(pixels)
        self.layers.extend([nn.Flatten(), nn.Linear(pixels.numel(), self.output_size), nn.ReLU()])

    def forward(self, rows: Tensor) -> Tensor:
        return self.layers(self._pixels(rows))

    def _pixels(self, rows: Tensor) -> Tensor:
        pixels = (rows[:, self.leaf.columns].unflatten(1, self.leaf.space.shape).float() - self.low) / self.span
        if self.axes == "HW":
            return pixels[:, None]
        return pixels.permute(0, 3, 1, 2) if self.axes == "HWC" else pixels


class UserEncoder(nn.Module):
    """A user's module on observations as the env gave them, then the inputs that Upswing adds to them."""

    added: Tensor

    def __init__(self, factory: Callable[[Any], nn.Module], inputs: Inputs, feature_count: int) -> None:
        super().__init__()
        self.layout = layout = inputs.layout
        if len(layout.spaces) > 1:
            raise ConfigError("Network.encoder needs one observation space, but this team's agents have several.")
        if isinstance(factory, nn.Module):
            raise ConfigError("Network.encoder takes a factory, such as `lambda space: MyEncoder()`, not a module.")
        self.module = factory(layout.spaces[0])
        own_choices = int(layout.choices[: layout.agent_id.start].sum())
        own_numbers = layout.previous_numbers.start - layout.real.start
        added = np.r_[own_choices : inputs.one_hot_size, inputs.one_hot_size + own_numbers : feature_count]
        self.register_buffer("added", torch.from_numpy(added).long(), persistent=False)
        example = nested_observations(layout, torch.zeros(3, layout.width), torch.zeros(3, layout.pixel_count))
        self.output_size = check_encoder(self.module, example, 3) + len(added)

    def forward(self, rows: Tensor, pixels: Tensor | None, features: Tensor) -> Tensor:
        return torch.cat([self.module(nested_observations(self.layout, rows, pixels)), features[:, self.added]], 1)
