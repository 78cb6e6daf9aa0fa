"""Joined into `upswing.runs.metrics`."""

from upswing.runs.metrics import require_tensorboard as require_tensorboard
