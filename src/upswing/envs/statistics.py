"""Joined into `upswing.envs.normalisers`."""

from upswing.envs.normalisers import running_statistics as running_statistics
