"""An agent as one ONNX file: raw observations in, the env's own actions out, and memory passed in and out."""

import copy
import logging
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import filterfalse
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from upswing import __version__
from upswing.agents.agent import Agent
from upswing.agents.loading import load, one_side
from upswing.base.errors import ConfigError
from upswing.base.imports import require
from upswing.nn.communication import Channel, in_hearing
from upswing.nn.entities import Rows
from upswing.nn.network import Network
from upswing.nn.policy import Policy
from upswing.nn.spaces.leaves import SpaceLeaf
from upswing.nn.trunk import Steps
from upswing.runs.storage import write_bytes

__all__ = ["export_onnx"]

OPSET = 18
EXAMPLE_BATCH = 3  # An exporter would take a size of 1 for a constant.


def export_onnx(
    source: Agent | str | PathLike[str],
    path: str | PathLike[str],
    *,
    network: Network | None = None,
    checkpoint: str = "last",
    mask: bool | None = None,
    policy: str | None = None,
    player: Any = None,
    greedy: bool | None = None,
) -> dict[str, dict[str, str]]:
    """Write the policy of an agent or a run, and describe the model's `inputs` and `outputs` by name.

    `mask` says whether the model takes an action mask. By default it does if the env gave any in training.
    `network` and `checkpoint` are as in `load`, and `policy` chooses among several. The model of a turn-based game
    makes one move, of `player` where the policy tells its players apart. As with `act`, the model takes the most likely
    action, or draws one if the agent does, unless `greedy` says otherwise.
    """
    for module in ("onnx", "onnxscript"):
        require(module, extra="onnx", purpose="Exporting")
    if (path := Path(path)).suffix.lower() != ".onnx":
        raise ConfigError(f"Cannot export to {path}: the name must end in .onnx.")
    agent = source if isinstance(source, Agent) else load(source, network=network, checkpoint=checkpoint)
    agent = one_side(agent, policy)
    if mask is None:
        # Agents with different spaces are masked out of each other's actions, even where all are continuous.
        mask = agent.masked and agent._policy.action_head.layout.logit_count > 0
    if greedy is None:
        greedy = not agent.draws
    model = _convert(ExportedPolicy(agent._policy, masked=mask, mover=_mover(agent, player), greedy=greedy))
    model.producer_name, model.producer_version = "upswing", __version__
    write_bytes(path, model.SerializeToString())
    return {"inputs": _describe(model.graph.input), "outputs": _describe(model.graph.output)}


def _mover(agent: Agent, player: Any) -> int | None:
    interface, names = agent.interface, [str(name) for name in agent.interface.agents or ()]
    if not interface.takes_turns:
        if player is not None:
            raise ConfigError("player is for turn-based games, and this agent's env has no turns. Leave it out.")
        return None
    layouts = agent._policy.inputs.layout, agent._policy.action_head.layout
    matters = len(names) > 1 and (agent._policy.network.agent_ids or any(len(each.spaces) > 1 for each in layouts))
    if str(player) not in names and (matters or player is not None):
        raise ConfigError(f"Say whose moves the model is to make, with player= or --player: one of {names}.")
    return 0 if player is None else names.index(str(player))


class SlotGroup(NamedTuple):
    """Slots whose observations and actions share a tensor. `axes` is that tensor's agent axis, if it has one."""

    suffix: str
    slots: slice
    axes: tuple[int, ...]

    def name(self, what: str, leaf: SpaceLeaf | None = None) -> str:
        return ".".join([what + self.suffix, *map(str, leaf.path if leaf else ())])


class ExportedPolicy(nn.Module):
    """One step of `Agent.act`, all in tensors, with the batch first.

    It takes the tensors of `examples`, in their order, and returns those of `output_names`.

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
        if policy.network.previous_action:
            parts.append(torch.Size([self.actions.width]))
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
        legal = (
            torch.cat([self._legal(role, given, batch) for role in self.roles], 1)[None]
            if self._rules_out_choices
            else None
        )
        steps, rows = Steps(obs[None], start[None], legal, self._channel(given), pixels), obs.flatten(0, 1)
        steps = steps._replace(entities=self._entities(given))
        features = policy.actor(rows, policy.inputs(rows), steps, tuple(state), True)
        outputs = policy.action_outputs(features, steps)
        action = policy.action_head.choose(outputs, None if self.greedy else self._noise(outputs))[0]

        state = list(features.state)
        if previous is not None:
            state.append(action.flatten(0, 1))
        return (
            *(
                self._decode(role, leaf, action)
                for role in self.roles
                for leaf in self.actions.leaves(role.slots.start)
            ),
            *(part.reshape(batch, *self.team, *part.shape[1:]) for part in state),
        )

    def varying_axes(self, name: str) -> dict[int, str]:
        """Of an input. A set may have any number of rows."""
        role, entities = self.roles[0], self.observations.entities
        by_row = [role.name("obs", leaf) for leaf in entities.leaves] if entities else []
        if entities and entities.pointer:
            by_row.append(role.name("mask"))
        return {0: "batch", 1 + len(role.axes): "rows"} if name in by_row else {0: "batch"}

    def _entities(self, given: Mapping[str, Tensor]) -> Rows | None:
        if not (layout := self.observations.entities):
            return None
        role = self.roles[0]
        values, *flags = (given[role.name("obs", leaf)].flatten(0, len(role.axes)) for leaf in layout.leaves)
        values = (values.flatten(2) if values.ndim > 2 else values[..., None]).float()
        if layout.leaf.is_sequence:
            flags = [torch.ones_like(values[..., 0])]
        present = flags[0] != 0 if flags else (values != 0).any(-1)
        if not layout.pointer:  # With a row of padding, an empty set has a maximum too.
            values, present = nn.functional.pad(values, (0, 0, 0, 1)), nn.functional.pad(present, (0, 1))
        return self.policy.inputs.entities(values, present)

    def _noise(self, outputs: Tensor) -> Tensor:
        like, choices = outputs[..., : self.actions.width], self.actions.discrete.stop
        return torch.where(torch.arange(self.actions.width) < choices, torch.rand_like(like), torch.randn_like(like))

    @property
    def _rules_out_choices(self) -> bool:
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
                space, rows = leaf.space, ()
                if leaf.is_sequence:
                    space, rows = leaf.pick(self.observations.spaces[0]).feature_space, leaf.space.shape[:1]
                forms[role.name("obs", leaf)] = (*role.axes, *rows, *space.shape), space.dtype
            logits = self._logits(role)
            if masked and logits.stop > logits.start:
                forms[role.name("mask")] = (*role.axes, *(self.actions.pairs or [logits.stop - logits.start])), np.bool_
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
        in_set = [leaf.path for leaf in layout.entities.leaves] if layout.entities else []
        for leaf in filterfalse(layout.is_image, layout.leaves(role.slots.start)):
            if leaf.path in in_set:
                continue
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
        if mask is not None and len(self.roles) == 1 and len(self.actions.spaces) == 1:
            parts = [mask.any(-1), mask] if self.actions.pairs else [mask]
            return torch.cat([part.reshape(shape) for part in parts], -1)
        self.actions.write_mask(None, free, role.slots.start)
        own = [] if mask is None else [(self._logits(role), mask.reshape(shape))]
        return _filled(torch.from_numpy(free).expand(shape), own)

    def _logits(self, role: SlotGroup) -> slice:
        leaves = [leaf for leaf in self.actions.leaves(role.slots.start) if leaf.choices is not None]
        own = [logits for leaf in leaves for logits in self.actions.logit_slices[leaf.columns]]
        return slice(own[0].start, own[-1].stop) if own else slice(0, 0)

    def _channel(self, given: Mapping[str, Tensor]) -> Channel | None:
        if (comm := self.policy.network.comm) is None:
            return None
        near = in_hearing(comm, given.get("neighbours"), given.get("position"))
        return Channel(given["present"][None], None if near is None else near[None])

    def _decode(self, role: SlotGroup, leaf: SpaceLeaf, action: Tensor) -> Tensor:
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


def _convert(module: ExportedPolicy) -> Any:
    inputs = tuple(module.examples.values())
    try:
        with _quiet(), torch.no_grad():
            program = torch.onnx.export(
                module,
                inputs,
                input_names=list(module.examples),
                output_names=module.output_names,
                dynamic_shapes=(tuple(map(module.varying_axes, module.examples)),),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ConfigError(
            f"ONNX cannot express this policy: {cause:.300} In your own modules, look for a branch on a tensor's "
            "value, or a call into NumPy."
        ) from error
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, with the paths of this machine.
    return model


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports on its own affairs, such as operators of packages that are not installed."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


def _describe(ports: Any) -> dict[str, str]:
    from onnx.helper import tensor_dtype_to_np_dtype

    described = {}
    for port in ports:
        tensor = port.type.tensor_type
        shape = ", ".join(str(axis.dim_param or axis.dim_value) for axis in tensor.shape.dim)
        described[port.name] = f"{tensor_dtype_to_np_dtype(tensor.elem_type)} [{shape}]"
    return described
