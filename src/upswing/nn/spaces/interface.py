"""All that a policy knows of its env, in a form that a run's config can hold, and which policy plays which agents."""

import dataclasses
import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from upswing.base.errors import ConfigError, EnvError
from upswing.nn.spaces.leaves import distinct, leaves_of
from upswing.nn.spaces.observations import without_mask

SHARED = "shared"  # The name of a policy that plays every agent.


@dataclass(frozen=True)
class Interface:
    """The spaces of each agent slot.

    `agents` names a team's slots. It is None for a team whose agents take whichever slot is free, and for a
    Gymnasium env, which has one slot and `is_team` false. In a team that `takes_turns`, one agent acts in each step.
    `world_size` is the length of what a central critic is given, and 0 where that is not known. `normalised` says which
    of "observations" and "rewards" the policy must normalise, in place of the env's own wrappers.
    """

    observation_spaces: tuple[Space[Any], ...]
    action_spaces: tuple[Space[Any], ...]
    is_team: bool = False
    agents: tuple[Any, ...] | None = None
    takes_turns: bool = False
    world_size: int = 0
    normalised: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for space in distinct(self.observation_spaces)[0]:
            list(leaves_of(without_mask(space), "obs"))
        for space in distinct(self.action_spaces)[0]:
            list(leaves_of(space, "action"))

    @property
    def slots(self) -> int:
        return len(self.action_spaces)

    def require_fit(self, env: "Interface") -> None:
        """Refuse an env whose observations or actions mean something else than this policy's do."""
        if self._roster != env._roster:
            raise EnvError(f"The policy is for {self._who()}, but the env has {env._who()}. Use the same env.")
        pairs = (
            ("observation", "obs", self.observation_spaces, env.observation_spaces),
            ("action", "action", self.action_spaces, env.action_spaces),
        )
        for kind, what, trained, given in pairs:
            for ours, theirs in zip(trained, given, strict=True):
                if _form(ours, what) != _form(theirs, what):
                    raise EnvError(
                        f"The policy was trained on the {kind} space {ours}, but the env has {theirs}. "
                        "Use the env, and the env arguments, that it was trained with."
                    )

    def to_json(self) -> dict[str, Any]:
        names = self.agents and [name.item() if isinstance(name, np.generic) else name for name in self.agents]
        content: dict[str, Any] = {
            "is_team": self.is_team,
            "agents": names,
            "takes_turns": self.takes_turns,
            "world_size": self.world_size,
            "normalised": list(self.normalised),
        }
        for name, spaces in (
            ("observation", map(without_mask, self.observation_spaces)),
            ("action", self.action_spaces),
        ):
            kinds, roles = distinct(list(spaces))
            content[name] = {"spaces": [_to_json(space) for space in kinds], "slots": roles}
        return content

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        observations, actions = (
            tuple(_from_json(part["spaces"][role]) for role in part["slots"])
            for part in (content["observation"], content["action"])
        )
        agents = content["agents"]
        names = None if agents is None else tuple(tuple(a) if isinstance(a, list) else a for a in agents)
        takes_turns, world_size = content.get("takes_turns", False), content.get("world_size", 0)
        normalised = tuple(content.get("normalised", ()))
        return cls(observations, actions, content["is_team"], names, takes_turns, world_size, normalised)

    @property
    def _roster(self) -> tuple[Any, ...]:
        return self.is_team, self.takes_turns, self.slots, self.agents

    def _who(self) -> str:
        if self.takes_turns:
            return f"{list(self.agents or ())} taking turns"
        return f"a team of {list(self.agents) if self.agents else self.slots}" if self.is_team else "a single agent"


def _form(space: Space[Any], what: str) -> list[Any]:
    """What must match between two spaces. An observation's bounds and dtype may differ."""
    if what == "action":
        return [_to_json(space)]
    return [
        (leaf.path, leaf.space.shape, np.asarray(leaf.choices).tolist(), np.asarray(leaf.start).tolist())
        for leaf in leaves_of(without_mask(space), what)
    ]


def _to_json(space: Any) -> dict[str, Any]:
    if isinstance(space, Dict):
        return {
            "type": "Dict",
            "items": [[key, _to_json(space[key])] for key in sorted(space.spaces, key=str)],
        }
    if isinstance(space, Tuple):
        return {"type": "Tuple", "items": [_to_json(part) for part in space]}
    if isinstance(space, gymnasium.spaces.Sequence):
        return {"type": "Sequence", "feature": _to_json(space.feature_space), "stack": space.stack}
    if isinstance(space, MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    dtype = np.dtype(space.dtype).name
    if isinstance(space, Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, MultiDiscrete):
        return {
            "type": "MultiDiscrete",
            "nvec": space.nvec.tolist(),
            "start": space.start.tolist(),
            "dtype": dtype,
        }
    return {
        "type": "Box",
        "shape": list(space.shape),
        "dtype": dtype,
        "low": _bound(space.low),
        "high": _bound(space.high),
    }


def _bound(bound: np.ndarray) -> list[Any]:
    """One entry if all are equal. JSON has no infinity, so that is a string."""
    entries = np.unique(bound) if len(np.unique(bound)) == 1 else bound.ravel()
    return [entry if np.isfinite(entry) else str(entry) for entry in entries.tolist()]


def _from_json(saved: Mapping[str, Any]) -> Space[Any]:
    match saved["type"]:
        case "Dict":
            return Dict({key: _from_json(part) for key, part in saved["items"]})
        case "Tuple":
            return Tuple([_from_json(part) for part in saved["items"]])
        case "Sequence":
            return gymnasium.spaces.Sequence(_from_json(saved["feature"]), stack=saved["stack"])
        case "MultiBinary":
            return MultiBinary(saved["n"])
        case "Discrete":
            return Discrete(saved["n"], start=saved["start"])
        case "MultiDiscrete":
            return MultiDiscrete(saved["nvec"], saved["dtype"], start=saved["start"])
    low, high = (
        np.resize(np.array(saved[end], object).astype(saved["dtype"]), saved["shape"]) for end in ("low", "high")
    )
    return Box(low, high, dtype=saved["dtype"])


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


def _part(whole: Interface, slots: list[int]) -> Interface:
    names = "observation_spaces", "action_spaces", "agents"
    parts: dict[str, Any] = {name: tuple(getattr(whole, name)[slot] for slot in slots) for name in names}
    return dataclasses.replace(whole, **parts)
