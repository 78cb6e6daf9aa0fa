"""Tasks that are played from pictures: Atari, CarRacing and MinAtar."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers

Env = gymnasium.Env[Any, Any]

CELL = 24  # Pixels to a side of each cell of a MinAtar board.


def prepare_atari(env: Env) -> Env:
    """As in Machado et al. (2018): a lost life ends nothing, and the returns are the game's own score."""
    skip = 4 if getattr(env.unwrapped, "_frameskip", 1) == 1 else 1
    return wrappers.FrameStackObservation(wrappers.AtariPreprocessing(env, frame_skip=skip), 4)


def prepare_car_racing(env: Env) -> Env:
    return wrappers.FrameStackObservation(wrappers.GrayscaleObservation(wrappers.MaxAndSkipObservation(env, 2)), 2)


class Drawn(gymnasium.Wrapper[Any, Any, Any, Any]):
    """MinAtar draws a pixel for each cell, in floats up to 1, where Gymnasium asks for bytes."""

    def render(self) -> Any:
        picture: Any = self.env.render()
        if self.render_mode != "rgb_array" or picture.dtype == np.uint8:
            return picture
        return (255 * picture).astype(np.uint8).repeat(CELL, 0).repeat(CELL, 1)
