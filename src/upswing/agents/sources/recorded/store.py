"""Another name for `agents.sources.recorded.source`."""

from upswing.agents.sources.recorded.source import Store

__all__ = ["Store"]
