"""The policy: its inputs, one or two trunks, and the two heads."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from upswing.base.errors import ConfigError
from upswing.nn.communication import Speech
from upswing.nn.entities import EntityEncoder, Pointer
from upswing.nn.heads import ActionHead, dense
from upswing.nn.inputs import Inputs
from upswing.nn.nesting import flat_observations, nested_distribution
from upswing.nn.network import Network
from upswing.nn.protocols import checked_head
from upswing.nn.recurrent import State
from upswing.nn.spaces.actions import ActionLayout, pair_shape
from upswing.nn.spaces.interface import Interface
from upswing.nn.spaces.leaves import distinct
from upswing.nn.spaces.observations import MASK, ObservationLayout
from upswing.nn.trunk import Features, Steps, Trunk


class Outputs(NamedTuple):
    """What was not asked for is None."""

    action: Tensor | None  # [T, B, A, logits + means], for `ActionHead.choose` and `.score`.
    value: Tensor | None  # [T, B, A], in units of `return_scale`.
    state: State
    speech: Speech | None


class Policy(nn.Module):
    """An ordinary module, whichever engine runs it. Its state is a flat tuple of tensors with rows `[B * A]`."""

    return_scale: Tensor

    def __init__(self, interface: Interface, network: Network) -> None:
        super().__init__()
        _require_fit(interface, network)
        self.interface, self.network, entities = interface, network, network.entities
        actions = actions_of(interface, network)
        previous = actions if network.previous_action else None
        world_size = interface.world_size if network.central_critic else 0
        observations = ObservationLayout(
            interface.observation_spaces,
            previous,
            network.previous_reward,
            agent_ids=network.agent_ids,
            world_size=world_size,
            image_form=network.image_form,
            entities=(entities, interface.action_spaces[0]) if entities else None,
        )
        self.inputs = Inputs(
            observations,
            normalize=network.normalize_observations,
            soft=network.soft_clip,
            encoded=bool(network.encoder),
            world_gain=network.world_gain,
        )
        self.actor = Trunk(self.inputs, self.inputs.output_size - world_size, network, network.comm, interface.slots)
        # Symbols are learnt from the policy gradient, which a critic of its own does not have.
        vectors = network.comm and dataclasses.replace(network.comm, symbols=0)
        self.critic: Trunk | None = None
        if network.central_critic or not network.shared:
            self.critic = Trunk(self.inputs, self.inputs.output_size, network.of_critic, vectors, interface.slots)
        self.action_head = _action_head(network, self.actor.output_size, observations, actions)
        self.value_head = dense((self.critic or self.actor).output_size, 1, gain=1.0)
        self.register_buffer("return_scale", torch.ones(()))
        self.size = sum(weight.numel() for weight in self.parameters())
        # In training mode, dropout and batch norm would make acting and learning disagree.
        self.float().eval()

    @property
    def uses(self) -> int:
        """As `size`, but a weight that reads each row of a set counts once for each."""
        entities, encoders = self.inputs.layout.entities, (m for m in self.modules() if isinstance(m, EntityEncoder))
        by_row = sum(weight.numel() for each in encoders for weight in each.parameters())
        return self.size + (by_row * (entities.count - 1) if entities else 0)

    def initial_state(self, rows: int) -> State:
        parts = self.actor.initial_state() + (self.critic.initial_state() if self.critic else ())
        parts = tuple(part.float() if part.is_floating_point() else part for part in parts)
        return tuple(part.detach().expand(rows, *part.shape).clone() for part in parts)

    def forward(
        self, steps: Steps, state: State, *, act: bool = True, value: bool = True, carry: bool = True
    ) -> Outputs:
        """Run a sequence from `state`. `act`, `value` and `carry` ask for the three results."""
        # A slot that counts nowhere may hold NaN, which would reach the gradient as 0 * NaN.
        rows = steps.obs.flatten(0, 2).nan_to_num(0.0, 0.0, 0.0)
        features = self.inputs(rows)
        if steps.pixels is not None and steps.pixels.is_floating_point():
            steps = steps._replace(pixels=steps.pixels.nan_to_num(0.0, 0.0, 0.0))
        if entities := self.inputs.layout.entities:
            steps = steps._replace(entities=self.inputs.entities(*entities.split(rows)))
        if self.critic is None:
            for_action = for_value = self.actor(rows, features, steps, state, carry)
            state, speech = for_action.state, for_action.speech
        else:
            carry, half = carry and bool(state), len(state) // 2
            first, second, speech = state[:half], state[half:], None
            if act or carry:
                for_action = self.actor(rows, features, steps, first, carry)
                first, speech = for_action.state, for_action.speech
            if value or carry:
                for_value = self.critic(rows, features, steps, second, carry)
                second = for_value.state
            state = first + second
        return Outputs(
            self.action_outputs(for_action, steps) if act else None,
            self.value_head(for_value.x)[..., 0] if value else None,
            state if carry else (),
            speech,
        )

    def action_outputs(self, features: Features, steps: Steps) -> Tensor:
        """A pointer never picks padding. Zeros may be a real row, if a mask says so or they have come between rows."""
        legal, layout, pairs = steps.legal, self.inputs.layout.entities, self.action_head.layout.pairs
        if steps.entities and layout and layout.pointer:
            present = steps.entities.present.unflatten(0, steps.start.shape)
            if not layout.knows_padding:
                counts = present.float().cumsum(-1)
                is_inside = present | (counts < counts[..., -1:]) | (counts[..., -1:] == 0)
                present = is_inside | (self.inputs.entities.has_gaps > 0)
                present = present if legal is None else present | ~legal.all(-1, keepdim=True)
            if pairs:
                present = torch.cat([present, present[..., None].expand(*present.shape, pairs[1]).flatten(-2)], -1)
            legal = present if legal is None else legal & present
        return self.action_head(features.x, legal, features.rows)

    def resized(self, rows: int) -> "Policy":
        """With the same weights, for sets of up to this many rows."""
        layout, entities, interface = self.inputs.layout.entities, self.network.entities, self.interface
        if not (layout and entities):
            raise ConfigError("This policy reads no set of rows. Train one with Network(entities=...).")
        seen, taken = layout.resized(interface.observation_spaces[0], interface.action_spaces[0], rows)
        spaces: dict[str, Any] = {"observation_spaces": (seen,) * interface.slots}
        spaces["action_spaces"] = (taken,) * interface.slots
        network = self.network.with_settings(entities=entities.with_settings(most=rows))
        with torch.random.fork_rng(devices=[]):
            made = Policy(dataclasses.replace(interface, **spaces), network).to(self.return_scale.device)
        made.load_state_dict(self.state_dict())
        return made

    def fitted_to(self, env: Interface) -> "Policy":
        """Itself, unless the env's sets have another number of rows."""
        if not (layout := self.inputs.layout.entities):
            return self
        rows = layout.count_in(env.observation_spaces[0], env.action_spaces[0])
        return self if rows == layout.count else self.resized(rows)

    def distribution(self, observations: Any, *, mask: Any = None) -> tuple[Any, Tensor]:
        """The distribution over actions and the critic's values, both differentiable and in the env's units.

        `observations` are as the env gives them, with the batch `[N]` in front of every part, and for a team
        `[N, A]`. Each is taken as an episode's first; `[T, N]` (or `[T, N, A]`) is N episodes from their starts.
        `mask [..., choices]` is true for the legal choices. The distribution is torch's `Categorical`, whose choices
        count from 0, or an `Independent` one over a Box or several choices. A nested space nests them.
        """
        if self.action_head.has_own_distribution or self.action_head.layout.pairs:
            raise ConfigError("This policy's distribution is none of torch's. Use the objective's samples instead.")
        device = self.return_scale.device
        rows, pixels = flat_observations(self.inputs.layout, observations, self.interface, device)
        batch, slots = rows.shape[:-1], self.interface.slots
        has_time = len(batch) > (2 if self.interface.is_team else 1)
        length = len(rows) if has_time else 1
        if self.network.central_critic or (self.inputs.layout.looks_back and length > 1):
            raise ConfigError("This policy has inputs besides its observations. Use the objective's samples instead.")
        rows = rows.reshape(length, math.prod(batch) // (length * slots), slots, rows.shape[-1])
        if mask is None and isinstance(observations, dict):
            mask = observations.get(MASK)
        legal = None if mask is None else torch.as_tensor(mask, device=device).reshape(*rows.shape[:3], -1) != 0
        start = torch.zeros(rows.shape[:3], dtype=torch.bool, device=device)
        steps = Steps(rows, start, legal, pixels=None if pixels is None else pixels.reshape(*start.shape, -1))
        state = tuple(part.to(device) for part in self.initial_state(start[0].numel()))
        action, value, *_ = self(steps, state, carry=False)
        head = self.action_head
        distribution = nested_distribution(head.layout, action.reshape(*batch, -1), head.log_std)
        return distribution, value.reshape(batch) * self.return_scale


def actions_of(interface: Interface, network: Network) -> ActionLayout:
    """A pointer's second choice always depends on the row that it has picked."""
    points = network.entities and network.entities.pointer and pair_shape(interface.action_spaces[0])
    return ActionLayout(interface.action_spaces, pairs=network.pairs or bool(points))


def _require_fit(interface: Interface, network: Network) -> None:
    if network.comm and not interface.is_team:
        raise ConfigError("CommNet needs a team, but this env has a single agent. Use a PettingZoo env, or drop it.")
    if network.comm and interface.takes_turns:
        raise ConfigError("CommNet needs agents that act at once, but this env is turn-based. Drop comm.")
    for name in ("agent_ids", "central_critic"):
        if getattr(network, name) and not interface.is_team:
            raise ConfigError(f"Network.{name} is for a team or a game, but this env has a single agent. Drop it.")
    has_roles = any(len(distinct(each)[0]) > 1 for each in (interface.observation_spaces, interface.action_spaces))
    if has_roles and (network.entities or network.head):
        raise ConfigError("Network.entities and Network.head need agents whose spaces are all the same.")
    if entities := network.entities:
        for name in ("encoder", "central_critic", *["previous_action"] * entities.pointer):
            if getattr(network, name):
                raise ConfigError(f"Network.{name} would depend on the order of the entities. Drop one of the two.")


def _action_head(network: Network, size: int, observations: ObservationLayout, actions: ActionLayout) -> ActionHead:
    factory, entities, shapes = network.head, network.entities, list[tuple[int, ...]]([(size,)])
    if isinstance(factory, nn.Module):
        raise ConfigError("Network.head takes a factory, such as `lambda size, space: MyHead(size)`, not a module.")
    if entities and observations.entities:
        shapes.append((observations.entities.count, entities.size))
        factory = factory or (functools.partial(Pointer, row_size=entities.size) if entities.pointer else None)
    own = checked_head(factory(size, actions.spaces[0]), actions, *shapes) if factory else None
    if own and own.has_own_distribution:
        actions.bounded = []  # Its outputs are not known to be means.
    return ActionHead(size, actions, network.initial_std or 1.0, own)
