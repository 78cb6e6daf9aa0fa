"""Adapters that turn any env into a batch, and the built-in compiled tasks.

To write a compiled env of your own, make a `Task` or a `TeamTask`.
"""

from upswing.envs.tasks.task import Task, TeamTask

__all__ = ["Task", "TeamTask"]
