"""From flat observation rows to features."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from upswing.base.errors import ConfigError
from upswing.nn.first_layers import CLIP, FirstLayers, Rescaling
from upswing.nn.images import ImageEncoder
from upswing.nn.nesting import nested_observations
from upswing.nn.network import ImageForm
from upswing.nn.protocols import check_encoder
from upswing.nn.spaces.observations import ObservationLayout


class Inputs(nn.Module):
    """Discrete columns become one-hot, and real ones are normalised. It has statistics but no weights."""

    mean: Tensor
    scale: Tensor
    choices: Tensor
    offsets: Tensor

    def __init__(self, layout: ObservationLayout, *, normalize: bool, encoded: bool = False) -> None:
        """If `encoded`, a user's encoder reads the observation's own choices, of which there may be millions."""
        super().__init__()
        self.layout = layout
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

    def forward(self, rows: Tensor) -> Tensor:
        """`[N, layout.width]` to `[N, output_size]`."""
        real = ((rows[:, self.layout.real] - self.mean) * self.scale).clamp(-self.clip, self.clip)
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
