"""MiniGrid and BabyAI: the view as the codes that it is, and the mission as words."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Dict, MultiDiscrete

CODES = 11, 6, 3  # How many kinds of object, colours and states of a door there are.
# The words that tell one mission from another. Saved agents know them by their places, so only ever add at the end.
WORDS = (
    *("", "red", "green", "blue", "purple", "yellow", "grey", "key", "ball", "box", "door", "object"),
    *("pick", "open", "put", "left", "right", "front", "behind", "and", "then", "after"),
)
SHORT_MISSION, LONG_MISSION = 8, 32  # BabyAI's longest has four clauses of seven words, and three between them.
VIEW = 7  # Cells to a side, unless the env is told otherwise.
EMPTY, WALL = (1, 0, 0), (2, 5, 0)
AHEAD = (1, 0), (0, 1), (-1, 0), (0, -1)


def has_text(env: gymnasium.Env[Any, Any]) -> bool:
    """Whether the mission is still text. If not, the env's maker has prepared it."""
    from minigrid.core.mission import MissionSpace

    space = env.observation_space
    return isinstance(space, Dict) and isinstance(space.get("mission"), MissionSpace)


class CodedObservation(gymnasium.ObservationWrapper[Any, Any, Any]):
    """`image` keeps its values, but as choices, not brightness. `mission` becomes the places of its `WORDS`."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        world: Any = env.unwrapped
        if {type(world).gen_obs.__module__, type(world).gen_obs_grid.__module__} == {"minigrid.minigrid_env"}:
            world.gen_obs = functools.partial(observe, world)
        self._length = LONG_MISSION if hasattr(world, "gen_mission") else SHORT_MISSION
        self.observation_space = _coded(env.observation_space, world.agent_view_size, self._length)

    def observation(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        return {**observation, "mission": words_of(observation["mission"], self._length)}


def coded_for(spec: EnvSpec, space: Dict) -> Dict:
    """What `CodedObservation` would make of the `space` of a dataset that was recorded in the env of `spec`."""
    length = LONG_MISSION if spec.id.startswith("BabyAI") else SHORT_MISSION
    return _coded(space, spec.kwargs.get("agent_view_size", VIEW), length)


def _coded(space: Any, view: int, length: int) -> Dict:
    spaces = dict(space.spaces)
    if (shape := getattr(spaces.get("image"), "shape", ())) == (view, view, len(CODES)):
        spaces["image"] = MultiDiscrete(np.broadcast_to(CODES, shape), np.uint8)
    return Dict(spaces | {"mission": MultiDiscrete([len(WORDS)] * length)})


def missions_as_words(missions: Any, length: int) -> Any:
    """An episode's missions, if they were recorded as text, as `CodedObservation` gives them."""
    if isinstance(missions, list | tuple | np.ndarray) and all(isinstance(each, str) for each in missions):
        return [words_of(mission, length) for mission in missions]
    return missions


def as_learnt(obs: Any, space: gymnasium.Space[Any]) -> Any:
    """An observation of a raw env, for an agent whose observation `space` is that of `CodedObservation`."""
    if isinstance(obs, dict) and isinstance(obs.get("mission"), str) and isinstance(space, Dict):
        words = space.get("mission")
        if isinstance(words, MultiDiscrete):
            return {**obs, "mission": words_of(obs["mission"], len(words))}
    return obs


@functools.lru_cache(4096)
def words_of(mission: str, length: int) -> np.ndarray:
    """`[length]`: the places in `WORDS` of a mission's words, then zeros."""
    places = [WORDS.index(word) for word in re.findall(r"[a-z]+", mission.lower()) if word in WORDS]
    words = np.array((places + [0] * length)[:length])
    words.flags.writeable = False
    return words


def observe(world: Any) -> dict[str, Any]:
    """The same as `MiniGridEnv.gen_obs`, which copies and turns whole grids, and so takes most of a step's time.

    Light spreads from the agent, a row at a time: sideways and one row on, from every lit cell that is not opaque.
    """
    size, grid, (ahead_x, ahead_y) = world.agent_view_size, world.grid, AHEAD[world.agent_dir]
    cells, width, height, middle = grid.grid, grid.width, grid.height, size // 2
    first_x, first_y = int(world.agent_pos[0]) + middle * ahead_y, int(world.agent_pos[1]) - middle * ahead_x
    image, lit = bytearray(3 * size * size), {middle}
    for far in range(size):
        lit = set(range(size)) if world.see_through_walls else lit
        waiting, beyond = list(lit), set()
        for across in waiting:
            x, y = first_x + far * ahead_x - across * ahead_y, first_y + far * ahead_y + across * ahead_x
            at = 3 * (size * across + size - 1 - far)
            if not (0 <= x < width and 0 <= y < height):
                image[at : at + 3] = WALL
                continue
            cell = cells[y * width + x]
            image[at : at + 3] = EMPTY if cell is None else cell.encode()
            if cell is None or cell.see_behind():
                beyond.add(across)
                for side in (across - 1, across + 1):
                    if 0 <= side < size:
                        beyond.add(side)
                        if side not in lit:
                            lit.add(side)
                            waiting.append(side)
        lit = beyond
    view = np.frombuffer(image, np.uint8).reshape(size, size, 3)
    view[middle, -1] = world.carrying.encode() if world.carrying else EMPTY
    return {"image": view, "direction": world.agent_dir, "mission": world.mission}
