"""Between a policy's flat rows and tensors nested as the env's spaces are."""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor
from torch.distributions import Categorical, Distribution, Independent, Normal
from torch.nn.functional import pad

from upswing.base.errors import ConfigError, ShapeError
from upswing.compiler.kernels.categorical import ILLEGAL
from upswing.nn.spaces.actions import ActionLayout
from upswing.nn.spaces.interface import Interface
from upswing.nn.spaces.leaves import SpaceLeaf, assemble, name_of
from upswing.nn.spaces.observations import ObservationLayout


def nested_observations(layout: ObservationLayout, rows: Tensor, pixels: Tensor | None) -> Any:
    """`rows [..., width]` as the env gave them: float32 for a Box, int64 for the rest. They are copies.

    Agents with different spaces have no form in common, so theirs stay rows.
    """
    if len(layout.spaces) > 1:
        return rows.clone()
    batches = {}
    for leaf in layout.leaves():
        batch = layout.part(leaf, rows, pixels).to(rows.dtype)
        if leaf.choices is not None:
            last = batch.new_tensor(leaf.choices - 1)
            batch = batch.clamp(min=0).minimum(last).long() + torch.as_tensor(leaf.start, device=rows.device)
        batches[leaf.path] = batch.reshape((*rows.shape[:-1], *leaf.space.shape)).clone()
    return assemble(layout.spaces[0], batches.__getitem__)


def nested_actions(layout: ActionLayout, rows: Tensor) -> Any:
    """`rows [..., width]` as the policy drew them: choices count from 0, and a bounded Box is [-1, 1], unclipped."""
    if len(layout.spaces) > 1:
        return rows.clone()
    batches = {}
    for leaf in layout.leaves():
        batch = rows[..., leaf.columns].reshape((*rows.shape[:-1], *leaf.space.shape))
        batches[leaf.path] = batch.clone() if leaf.choices is None else batch.long()
    return assemble(layout.spaces[0], batches.__getitem__)


def flat_observations(
    layout: ObservationLayout, observations: Any, interface: Interface, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """The rows and the pixels of a batch of observations. A gradient passes through to any that are tensors."""
    if len(layout.spaces) > 1:
        raise ConfigError("This team's agents have different spaces, so their observations make no one batch.")
    values = [(leaf, _batch_of(leaf, observations, device)) for leaf in layout.leaves()]
    batch = values[0][1].shape[:-1]
    agents = (interface.slots,) if interface.is_team else ()
    axes = len(batch) - len(agents)
    if axes not in (1, 2) or batch[axes:] != agents or any(value.shape[:-1] != batch for _, value in values):
        wanted = ", ".join(map(str, ("N", *agents)))
        raise ShapeError(f"The observations' batch is {list(batch)}, but all must be [{wanted}] or [T, {wanted}].")
    rows = torch.zeros(*batch, layout.width, device=device)
    pixels = torch.zeros(*batch, layout.pixel_count, device=device) if layout.images else None
    rows[..., layout.previous_choices] = -1
    rows[..., layout.agent_id] = torch.arange(interface.slots, device=device).reshape(*agents, 1)
    for leaf, value in values:
        layout.part(leaf, rows, pixels).copy_(value - torch.as_tensor(leaf.start, device=device))
    return rows, pixels


def nested_distribution(layout: ActionLayout, outputs: Tensor, log_std: Tensor | None) -> Any:
    """torch's distributions for an action head's `outputs [..., logits + means]`."""
    if len(layout.spaces) > 1:
        raise ConfigError("This team's agents have different spaces, so their actions have no one distribution.")
    found = {leaf.path: _distribution(layout, leaf, outputs, log_std) for leaf in layout.leaves()}
    return assemble(layout.spaces[0], found.__getitem__)


def _batch_of(leaf: SpaceLeaf, observations: Any, device: torch.device) -> Tensor:
    name, shape = name_of("observations", leaf.path), leaf.space.shape
    if leaf.is_sequence:
        name += ", padded and with a last column that is 1 for each row,"
    try:
        value = leaf.pick(observations)
        value = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value, np.float32))
    except (KeyError, IndexError, TypeError, ValueError):
        raise ShapeError(f"{name} is missing or is not numbers. Give one array for each part of the space.") from None
    axes = value.ndim - len(shape)
    if axes < 0 or value.shape[axes:] != shape:
        raise ShapeError(f"{name} has shape {list(value.shape)}, but must be a batch of {list(shape)}.")
    return value.to(device, torch.float32).reshape(*value.shape[:axes], leaf.size)


def _distribution(layout: ActionLayout, leaf: SpaceLeaf, outputs: Tensor, log_std: Tensor | None) -> Distribution:
    shape = (*outputs.shape[:-1], *leaf.space.shape)
    if leaf.choices is None:
        assert log_std is not None
        own = slice(leaf.columns.start - layout.real.start, leaf.columns.stop - layout.real.start)
        shift, scale = (outputs.new_tensor(part[leaf.columns]) for part in (layout.shift, layout.scale))
        mean, std = shift + scale * outputs[..., layout.logit_count :][..., own], scale * log_std[own].exp()
        return Independent(Normal(mean.reshape(shape), std.reshape(leaf.space.shape)), len(leaf.space.shape))
    parts, most = [outputs[..., logits] for logits in layout.logit_slices[leaf.columns]], int(leaf.choices.max())
    logits = torch.stack([pad(part, (0, most - part.shape[-1]), value=ILLEGAL) for part in parts], -2)
    choices = Categorical(logits=logits.reshape(*shape, most))
    return choices if isinstance(leaf.space, Discrete) else Independent(choices, len(leaf.space.shape))
