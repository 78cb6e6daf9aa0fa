"""Adapters that turn any env into a batch, and the built-in compiled tasks.

To write a compiled env of your own, make a `Task`, a `TeamTask` or a `TurnTask`.
"""

from upswing.envs.tasks.task import Task, TeamTask, TurnTask

__all__ = ["Task", "TeamTask", "TurnTask"]
