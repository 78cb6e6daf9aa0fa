"""Joined into `upswing.envs.variables`."""

from upswing.envs.variables import Watch as Watch
from upswing.envs.variables import adopt as adopt
from upswing.envs.variables import playing_here as playing_here
