"""One step of `Agent.act`, all in tensors, so that it can be exported."""

import copy
from collections.abc import Iterable, Mapping
from itertools import filterfalse
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from upswing.base.errors import ConfigError
from upswing.nn.communication import Channel
from upswing.nn.policy import Policy, Steps
from upswing.nn.spaces.leaves import Leaf

EXAMPLE_BATCH = 3  # An exporter would take a size of 1 for a constant.


class SlotGroup(NamedTuple):
    """Slots whose observations and actions share a tensor. `axes` is that tensor's agent axis, if it has one."""

    suffix: str
    slots: slice
    axes: tuple[int, ...]

    def name(self, what: str, leaf: Leaf | None = None) -> str:
        return ".".join([what + self.suffix, *map(str, leaf.path if leaf else ())])


class Standalone(nn.Module):
    """Takes the tensors of `examples`, in their order, and returns those of `output_names`. The batch comes first.

    A team whose agents have the same spaces has an agent axis next. Otherwise each agent has tensors of its own.
    The state is the actor's memory, then the previous action if that is an input. With a `mover`, the model is that
    one player's, and has no agent axis. Its actions are the most likely ones, or without `greedy` are drawn.
    """

    def __init__(self, policy: Policy, *, masked: bool, mover: int | None = None, greedy: bool = True) -> None:
        super().__init__()
        self.greedy = greedy
        self.policy, interface = copy.deepcopy(policy).cpu(), policy.interface
        self.observations, self.actions = policy.inputs.layout, policy.action_head.layout
        if masked and not self.actions.logit_count:
            raise ConfigError("This agent's actions are continuous, so it cannot take a mask.")
        self.slots, self.team = interface.slots, (interface.slots,) if interface.is_team else ()
        self.roles = [SlotGroup("", slice(0, self.slots), self.team)]
        if mover is not None:
            self.slots, self.team, self.roles = 1, (), [SlotGroup("", slice(mover, mover + 1), ())]
        elif len(self.observations.spaces) > 1 or len(self.actions.spaces) > 1:
            self.roles = [SlotGroup(f".{name}", slice(a, a + 1), ()) for a, name in enumerate(interface.agents or ())]

        parts = [part.shape for part in self.policy.actor.initial_state()]
        parts += [torch.Size([self.actions.width])] if policy.network.previous_action else []
        self.state_names = [f"state_{i}" for i in range(len(parts))]
        self.examples = self._examples(dict(zip(self.state_names, parts, strict=True)), masked)
        self.output_names = [
            *(role.name("action", leaf) for role in self.roles for leaf in self.actions.leaves(role.slots.start)),
            *(f"next_{name}" for name in self.state_names),
        ]
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        given, policy = dict(zip(self.examples, inputs, strict=True)), self.policy
        batch = inputs[0].shape[0]
        start = given.get("start", inputs[0].new_zeros(batch, self.slots, dtype=torch.bool)).reshape(batch, self.slots)
        state = [given[name].flatten(0, len(self.team)) for name in self.state_names]
        previous = state.pop().reshape(batch, self.slots, -1) if policy.network.previous_action else None

        obs = torch.cat([self._rows(role, given, previous, start) for role in self.roles], 1)
        images = self.observations.images
        pixels = torch.cat([self._pixels(role, given, batch) for role in self.roles], 1)[None] if images else None
        legal = torch.cat([self._legal(role, given, batch) for role in self.roles], 1)[None] if self._narrows else None
        steps, rows = Steps(obs[None], start[None], legal, self._channel(given), pixels), obs.flatten(0, 1)
        features, memory, _ = policy.actor(rows, policy.inputs(rows), steps, tuple(state), True)
        outputs = policy.action_head(features, legal)
        action = policy.action_head.choose(outputs, None if self.greedy else self._noise(outputs))[0]

        state = [*memory, *([] if previous is None else [action.flatten(0, 1)])]
        return (
            *(
                self._decode(role, leaf, action)
                for role in self.roles
                for leaf in self.actions.leaves(role.slots.start)
            ),
            *(part.reshape(batch, *self.team, *part.shape[1:]) for part in state),
        )

    def _noise(self, outputs: Tensor) -> Tensor:
        like, choices = outputs[..., : self.actions.width], self.actions.discrete.stop
        return torch.where(torch.arange(self.actions.width) < choices, torch.rand_like(like), torch.randn_like(like))

    @property
    def _narrows(self) -> bool:
        """Whether any choice is ruled out: by a mask, or as another role's."""
        masked = any(role.name("mask") in self.examples for role in self.roles)
        return masked or (len(self.actions.spaces) > 1 and self.actions.logit_count > 0)

    def _place(self, role: SlotGroup) -> slice:
        """A role's part of the agent axis."""
        return role.slots if len(self.roles) > 1 else slice(None)

    def _examples(self, state: Mapping[str, Iterable[int]], masked: bool) -> dict[str, Tensor]:
        network, comm = self.policy.network, self.policy.network.comm
        forms: dict[str, tuple[tuple[int, ...], type | np.dtype]] = {}
        for role in self.roles:
            for leaf in self.observations.leaves(role.slots.start):
                forms[role.name("obs", leaf)] = (*role.axes, *leaf.space.shape), leaf.space.dtype
            logits = self._logits(role)
            if masked and logits.stop > logits.start:
                forms[role.name("mask")] = (*role.axes, logits.stop - logits.start), np.bool_
        for name, wanted, shape, dtype in (
            ("present", comm, (), np.bool_),
            ("position", comm and comm.range is not None, (3,), np.float32),
            ("neighbours", comm and comm.neighbours, self.team, np.bool_),
            ("reward", network.previous_reward, (), np.float32),
            ("start", state or network.previous_reward, (), np.bool_),
            *((name, True, tuple(shape), np.float32) for name, shape in state.items()),
        ):
            if wanted:
                forms[name] = (*self.team, *shape), dtype
        return {
            name: torch.from_numpy(np.zeros((EXAMPLE_BATCH, *shape), dtype)) for name, (shape, dtype) in forms.items()
        }

    def _rows(self, role: SlotGroup, given: Mapping[str, Tensor], previous: Tensor | None, start: Tensor) -> Tensor:
        """`[batch, agents, width]`, as `ObservationLayout.write` and the look back would fill it."""
        layout, first = self.observations, start[:, self._place(role), None]
        ids = torch.arange(role.slots.start, role.slots.stop)[:, None].expand(*first.shape[:2], 1)
        parts = [(layout.agent_id, ids)] if self.policy.network.agent_ids else []
        for leaf in filterfalse(layout.is_image, layout.leaves(role.slots.start)):
            value = given[role.name("obs", leaf)].reshape(*first.shape[:2], leaf.size)
            parts.append((leaf.columns, value if leaf.choices is None else value - torch.as_tensor(leaf.start)))
        if previous is not None:
            own = previous[:, self._place(role)]
            parts.append((layout.previous_choices, own[..., self.actions.discrete].masked_fill(first, -1)))
            parts.append((layout.previous_numbers, own[..., self.actions.real].masked_fill(first, 0)))
        if "reward" in given:
            reward = given["reward"].reshape(*start.shape, 1)[:, self._place(role)]
            parts.append((layout.previous_reward, reward.masked_fill(first, 0)))
        blank = np.zeros(layout.width, np.float32)
        layout.blank(blank)
        return _filled(torch.from_numpy(blank).expand(*first.shape[:2], -1), parts)

    def _pixels(self, role: SlotGroup, given: Mapping[str, Tensor], batch: int) -> Tensor:
        layout, shape = self.observations, (batch, role.slots.stop - role.slots.start, -1)
        images = filter(layout.is_image, layout.leaves(role.slots.start))
        parts = [(leaf.columns, given[role.name("obs", leaf)].reshape(shape)) for leaf in images]
        return _filled(torch.zeros(layout.pixel_count).expand(shape), parts)

    def _legal(self, role: SlotGroup, given: Mapping[str, Tensor], batch: int) -> Tensor:
        shape = batch, role.slots.stop - role.slots.start, -1
        free, mask = np.zeros(self.actions.logit_count, np.bool_), given.get(role.name("mask"))
        self.actions.write_mask(None, free, role.slots.start)
        parts = [] if mask is None else [(self._logits(role), mask.reshape(shape))]
        return _filled(torch.from_numpy(free).expand(shape), parts)

    def _logits(self, role: SlotGroup) -> slice:
        leaves = [leaf for leaf in self.actions.leaves(role.slots.start) if leaf.choices is not None]
        own = [logits for leaf in leaves for logits in self.actions.logit_slices[leaf.columns]]
        return slice(own[0].start, own[-1].stop) if own else slice(0, 0)

    def _channel(self, given: Mapping[str, Tensor]) -> Channel | None:
        if (comm := self.policy.network.comm) is None:
            return None
        near = given.get("neighbours")
        if comm.range is not None:
            within = (given["position"][:, None] - given["position"][:, :, None]).norm(dim=-1) <= comm.range
            near = within if near is None else near & within
        return Channel(given["present"][None], None if near is None else near[None])

    def _decode(self, role: SlotGroup, leaf: Leaf, action: Tensor) -> Tensor:
        layout, dtype = self.actions, torch.from_numpy(np.zeros(0, leaf.space.dtype)).dtype
        shift, scale, low, high = (
            torch.from_numpy(each[leaf.columns].astype(np.float32))
            for each in (layout.shift, layout.scale, layout.low, layout.high)
        )
        value = action[:, self._place(role), leaf.columns]
        if leaf.choices is None:
            value = (shift + scale * value).clamp(low, high)
            value = value if dtype.is_floating_point else value.round()
        else:
            value = value.long() + torch.as_tensor(leaf.start)
        return value.to(dtype).reshape(action.shape[0], *role.axes, *leaf.space.shape)


def _filled(blank: Tensor, parts: Iterable[tuple[slice, Tensor]]) -> Tensor:
    """`blank` with some of its columns replaced. Joining pieces makes a plainer graph than assigning them."""
    pieces, column = [], 0
    for columns, values in sorted(parts, key=lambda part: (part[0].start, part[0].stop)):
        pieces += [blank[..., column : columns.start], values.to(blank.dtype)]
        column = columns.stop
    return torch.cat([piece for piece in (*pieces, blank[..., column:]) if piece.shape[-1]] or [blank], -1)
