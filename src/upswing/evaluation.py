"""A released import path. The code is in `upswing.agents`."""

from upswing.agents.evaluation import Evaluation, evaluate

__all__ = ["Evaluation", "evaluate"]
