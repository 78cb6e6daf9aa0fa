"""A released import path. The code is in `upswing.agents`."""

from upswing.agents.agent import Agent
from upswing.agents.loading import load

__all__ = ["Agent", "load"]
