"""A released import path. The code is in `upswing.agents`."""

from upswing.agents.agent import Agent, load

__all__ = ["Agent", "load"]
