"""Which policy plays which agents, and where a policy's inputs and outputs lie among those of the whole env."""

import dataclasses
import difflib
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from upswing.base.errors import ConfigError
from upswing.nn.spaces.interface import Interface

SHARED = "shared"  # The name of a policy that plays every agent.

Columns = slice | np.ndarray


def sides_of(
    interface: Interface, policies: Literal["separate"] | Mapping[str, Sequence[Any]] | None
) -> dict[str, Interface]:
    """The interface of each policy, by its name."""
    if policies is None:
        return {SHARED: interface}
    if not (agents := interface.agents):
        has = "no possible_agents" if interface.is_team else "a single agent"
        raise ConfigError(f"policies shares named agents out, but this env has {has}. Leave policies out.")
    wanted = {str(agent): [agent] for agent in agents} if isinstance(policies, str) else policies
    owners: dict[Any, str] = {}
    for name, own in wanted.items():
        if not isinstance(name, str) or isinstance(own, str) or not isinstance(own, Sequence) or not own:
            raise ConfigError(
                f"policies maps each name to a list of agents, as {{'a': [{agents[0]!r}]}}, not {name!r} to {own!r}."
            )
        for agent in own:
            if agent not in agents:
                close = difflib.get_close_matches(str(agent), map(str, agents), n=1)
                hint = f" Did you mean {close[0]!r}?" if close else ""
                raise ConfigError(
                    f"The policy {name!r} has the unknown agent {agent!r}. The env has {list(agents)}.{hint}"
                )
            if agent in owners:
                raise ConfigError(f"Agent {agent!r} is assigned twice: to {owners[agent]!r} and to {name!r}. Keep one.")
            owners[agent] = name
    if left := [agent for agent in agents if agent not in owners]:
        raise ConfigError(f"Agent {left[0]!r} has no policy. Add it to one of {list(wanted)}, or give it its own.")
    return {name: _part(interface, [a for a, agent in enumerate(agents) if owners[agent] == name]) for name in wanted}


def slots_of(side: Interface, whole: Interface) -> list[int]:
    """Where a side's agents sit in the whole env."""
    if side.agents is None or whole.agents is None:
        return list(range(whole.slots))
    places = {agent: slot for slot, agent in enumerate(whole.agents)}
    return [places[agent] for agent in side.agents]


def matched(pairs: Sequence[tuple[slice, slice]]) -> tuple[Columns, Columns]:
    """Pairs of equally long ranges of columns, as two indexes. Each is a slice if it can be, which is quicker."""
    found = {
        own: whole for ranges in pairs for own, whole in zip(*(range(r.start, r.stop) for r in ranges), strict=True)
    }
    own = sorted(found)
    return _index(own), _index([found[column] for column in own])


def _index(columns: list[int]) -> Columns:
    span = range(columns[0], columns[-1] + 1) if columns else range(0)
    return slice(span.start, span.stop) if columns == list(span) else np.array(columns)


def _part(whole: Interface, slots: list[int]) -> Interface:
    names = "observation_spaces", "action_spaces", "agents"
    parts: dict[str, Any] = {name: tuple(getattr(whole, name)[slot] for slot in slots) for name in names}
    return dataclasses.replace(whole, **parts)
