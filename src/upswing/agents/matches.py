"""Another name for `agents.evaluation`."""

from upswing.agents.evaluation import Match

__all__ = ["Match"]
