"""Tasks that are played from pictures: Atari, CarRacing and MinAtar."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers

Env = gymnasium.Env[Any, Any]

CELL = 24  # Pixels to a side of each cell of a MinAtar board.
SKIP, STACK, NO_OPS = 4, 4, 30


def has_raw_frames(env: Env) -> bool:
    """Whether `env` shows the game's own pictures. If not, its maker has chosen what the policy is to see."""
    shape = env.observation_space.shape
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.ObservationWrapper | wrappers.MaxAndSkipObservation):
            return False
        env = env.env
    return shape == env.observation_space.shape and len(shape or ()) > 1


def prepare_atari(env: Env) -> Env:
    """As in Machado et al. (2018): a lost life ends nothing, and the returns are the game's own score.

    It goes beneath the env's own wrappers, so that a time limit counts the agent's steps and not frames.
    """
    return _beneath(env, lambda game: wrappers.FrameStackObservation(AtariFrames(game), STACK))


def prepare_atari_on_top(env: Env) -> Env:
    """Version 1 of that preparation, with which saved runs go on."""
    skip = SKIP if getattr(env.unwrapped, "_frameskip", 1) == 1 else 1
    return wrappers.FrameStackObservation(wrappers.AtariPreprocessing(env, frame_skip=skip), 4)


def prepare_car_racing(env: Env) -> Env:
    return wrappers.FrameStackObservation(wrappers.GrayscaleObservation(wrappers.MaxAndSkipObservation(env, 2)), 2)


class AtariFrames(wrappers.AtariPreprocessing):
    """Skips the frames in the game's place, to see the last two of each step: many sprites are in only one of them.

    Episodes start after a random number of idle frames, in those games that have an action for idling.
    """

    def __init__(self, env: Env) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self)
        game: Any = env.unwrapped
        self._game, own = game, game._frameskip
        can_idle = game.get_action_meanings()[0] == "NOOP" and not getattr(game, "continuous", False)
        with self._frame_by_frame():
            super().__init__(env, NO_OPS if can_idle else 0, own if isinstance(own, int) and own > 1 else SKIP)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        with self._frame_by_frame():
            return super().reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        with self._frame_by_frame():
            return super().step(action)

    @contextmanager
    def _frame_by_frame(self) -> Iterator[None]:
        """Only for a while, since the game may be a ready env that its owner plays too."""
        own, self._game._frameskip = self._game._frameskip, 1
        try:
            yield
        finally:
            self._game._frameskip = own


class EnlargedRender(gymnasium.Wrapper[Any, Any, Any, Any]):
    """MinAtar draws a pixel for each cell, in floats up to 1, where Gymnasium asks for bytes."""

    def render(self) -> Any:
        picture: Any = self.env.render()
        if self.render_mode != "rgb_array" or picture.dtype == np.uint8:
            return picture
        return (255 * picture).astype(np.uint8).repeat(CELL, 0).repeat(CELL, 1)


def _beneath(env: Env, wrap: Callable[[Env], Env]) -> Env:
    """Copies of `env`'s wrappers, around `wrap` of what is innermost."""
    if not isinstance(env, gymnasium.Wrapper):
        return wrap(env)
    layer = copy.copy(env)
    layer.env, layer._observation_space, layer._cached_spec = _beneath(env.env, wrap), None, None
    return layer
