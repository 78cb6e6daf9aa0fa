"""Atari games in `ale_py`'s own vector env, which skips, merges, shrinks and stacks their frames in C++."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.wrappers import FrameStackObservation, OrderEnforcing

from upswing.envs.families.frames import STACK, AtariFrames
from upswing.envs.normalisers import wrappers_of

SEEDS = 2**31  # The emulator takes an int32, and a negative one means none.
OLDEST_VERSION = 0, 12
LACKING = "mode", "difficulty", "continuous", "render_mode", "sound_obs"  # What only a single game can be given.


def vector_env_like(env: Any, size: int, threads: int) -> VectorEnv | None:
    """`size` games like `env`, if that has the usual preparation and nothing else, and `ale_py` can do the same."""
    if not isinstance(env, gymnasium.Env):
        return None
    wrappers = [layer for layer in wrappers_of(env) if type(layer) is not OrderEnforcing]
    if [*map(type, wrappers)] != [FrameStackObservation, AtariFrames]:
        return None
    import ale_py

    game, version = env.unwrapped, tuple(map(int, ale_py.__version__.split(".")[:2]))
    if type(game) is not ale_py.AtariEnv or version < OLDEST_VERSION or not hasattr(ale_py, "ALEVectorInterface"):
        return None
    frames, settings = wrappers[-1], vars(game)["_ezpickle_kwargs"]
    if any(settings[name] for name in LACKING):
        return None
    games = ale_py.AtariVectorEnv(
        settings["game"],
        size,
        num_threads=min(size, threads),
        max_num_frames_per_episode=settings["max_num_frames_per_episode"] or SEEDS - 2,
        repeat_action_probability=settings["repeat_action_probability"],
        full_action_space=settings["full_action_space"],
        stack_num=STACK,
        frameskip=frames.frame_skip,
        noop_max=frames.noop_max,
        reward_clipping=False,
        use_fire_reset=False,
    )
    return AsSingleGames(games)


class AsSingleGames(VectorWrapper):
    """Fills a new stack with the episode's first frame, as a single game's is, where `ale_py` leaves it black."""

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self._missing = np.zeros(env.num_envs, np.int64)  # The frames that each next stack lacks.

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        seeds: Any = None if seed is None else (seed % SEEDS + np.arange(self.num_envs)) % SEEDS
        stacks, info = self.env.reset(seed=seeds)
        self._missing[:] = STACK - 1
        return self._filled(stacks), _about_games(info)

    def step(self, actions: Any) -> Any:
        stacks, reward, terminated, truncated, info = self.env.step(actions)
        stacks = self._filled(stacks)
        self._missing[terminated | truncated] = STACK - 1
        return stacks, reward, terminated, truncated, _about_games(info)

    def close(self, **arguments: Any) -> None:
        super().close(**arguments)
        vars(self.env).pop("ale", None)  # Its threads end only when it is freed.

    def _filled(self, stacks: np.ndarray) -> np.ndarray:
        for b in self._missing.nonzero()[0]:
            stacks[b, : self._missing[b]] = stacks[b, self._missing[b]]
            self._missing[b] -= 1
        return stacks


def _about_games(info: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in info.items() if key != "env_id"}
