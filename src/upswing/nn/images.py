"""The stock CNN."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from upswing.nn.network import ImageForm
from upswing.nn.spaces.leaves import Leaf
from upswing.nn.spaces.observations import image_axes

BOARD = 20  # Up to this side every cell counts, so none is strided over.
LOOSE = 4  # Bounds this many times as wide as the pixels say nothing about them.


class ImageEncoder(nn.Module):
    """Convolutions, then a dense layer. A board gets one, and a picture strided ones until no side is over 8.

    Pixels become `(pixel - low) / span`: by the space's bounds, until `see` finds that they are loose.
    """

    output_size = 128
    low: Tensor
    span: Tensor
    is_fitted: Tensor

    def __init__(self, leaf: Leaf, form: ImageForm) -> None:
        super().__init__()
        self.leaf, self.axes, self.adapts = leaf, image_axes(leaf.space), form == "fitted"
        low, high = float(leaf.space.low.min()), float(leaf.space.high.max())
        self.bounds = (low, high - low) if 0 < high - low < 1e30 else None
        for name, value in zip(("low", "span", "is_fitted"), (*(self.bounds or (0.0, 1.0)), 0.0), strict=True):
            self.register_buffer(name, torch.tensor(value), persistent=self.adapts)

        pixels = self._pixels(torch.zeros(1, leaf.columns.stop))
        is_board = self.adapts and max(pixels.shape[2:]) <= BOARD
        self.layers = nn.Sequential()
        while not self.layers or (max(pixels.shape[2:]) > 8 and not is_board):
            side = max(pixels.shape[2:])
            size, stride = (7, 4) if side > 48 else (3, 2) if side > 8 and not is_board else (3, 1)
            padding = 0 if is_board and min(pixels.shape[2:]) > 8 else size // 2
            convolution = nn.Conv2d(pixels.shape[1], 32 if self.layers else 16, size, stride, padding)
            self.layers.extend([convolution, nn.ReLU()])
            pixels = convolution(pixels)
        self.layers.extend([nn.Flatten(), nn.Linear(pixels.numel(), self.output_size), nn.ReLU()])
        for layer in self.layers if self.adapts else ():
            if isinstance(layer, nn.Conv2d | nn.Linear):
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
