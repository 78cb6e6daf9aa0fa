"""Another name for `agents.sources.ray.workers`."""

from upswing.agents.sources.ray.workers import Assignment

__all__ = ["Assignment"]
