"""One episode as a GIF."""

from collections.abc import Iterator, Mapping
from itertools import islice
from os import PathLike
from typing import Any

import numpy as np
from gymnasium.error import DependencyNotInstalled
from PIL import Image

from upswing.agents.agent import Agent
from upswing.base.errors import ConfigError, EnvError
from upswing.envs.making import make_env
from upswing.envs.protocol import mask_getter

MAX_FRAMES = 1000


def save_gif(
    agent: Agent,
    source: Any,
    path: str | PathLike[str],
    *,
    seed: int,
    greedy: bool | None,
    env_kwargs: Mapping[str, Any],
) -> int:
    """Play and draw an episode, up to `MAX_FRAMES` steps of it, and return the number of frames."""
    try:
        env = make_env(source, {**env_kwargs, "render_mode": "rgb_array"}, agent.preparation)
    except ConfigError as error:
        raise EnvError(f"A GIF needs an env that takes render_mode='rgb_array'. {error}") from None
    try:
        frames = [_picture(env.render()) for _ in islice(_play(agent, env, seed, greedy), MAX_FRAMES)]
    except (DependencyNotInstalled, NotImplementedError) as error:
        raise EnvError(f"The env cannot draw itself: {error or 'it has no render method'}") from None
    finally:
        env.close()
    try:
        duration = max(20, round(1000 / env.metadata.get("render_fps", 10)))
        frames[0].save(path, "GIF", save_all=True, append_images=frames[1:], duration=duration, loop=0)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another place for the GIF.") from None
    return len(frames)


def _play(agent: Agent, env: Any, seed: int, greedy: bool | None) -> Iterator[None]:
    """Pauses at the start and after every step."""
    if agent.interface.takes_turns:
        yield from _take_turns(agent, env, seed, greedy)
        return
    is_team = agent.interface.is_team
    (obs, info), reward, ended = env.reset(seed=seed), None, False
    agent.reset(seed=seed)
    yield
    while not ended:
        if is_team:
            action = agent.act(obs, agents=env.agents, greedy=greedy, reward=reward, info=info)
        else:
            getter = mask_getter(env)
            action = agent.act(obs, mask=getter and getter(), greedy=greedy, reward=reward, info=info)
        obs, reward, terminated, truncated, info = env.step(action)
        ended = not env.agents if is_team else terminated or truncated
        yield


def _take_turns(agent: Agent, env: Any, seed: int, greedy: bool | None) -> Iterator[None]:
    env.reset(seed=seed)
    agent.reset(seed=seed)
    yield
    for player in env.agent_iter():
        obs, reward, terminated, truncated, info = env.last()
        ended = terminated or truncated
        env.step(None if ended else agent.act(obs, player=player, greedy=greedy, reward=reward, info=info))
        if not ended:
            yield


def _picture(pixels: Any) -> Image.Image:
    if not isinstance(pixels, np.ndarray) or pixels.ndim != 3:
        raise EnvError("The env does not render RGB pictures, so there is nothing to put in a GIF.")
    return Image.fromarray(pixels.astype(np.uint8)).quantize()
