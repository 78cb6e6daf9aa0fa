"""A released name for `upswing.envs.tasks.task`."""

from upswing.envs.tasks.task import Task, TeamTask

__all__ = ["Task", "TeamTask"]
