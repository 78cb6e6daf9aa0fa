"""Learn which few-shot examples to put in a prompt, and find out whether that was worth it."""

from upswing.config.prompts import Learning
from upswing.prompts.examples import Example
from upswing.prompts.files import read_examples
from upswing.prompts.fitting import fit, plan, resume
from upswing.prompts.models.endpoint import Endpoint
from upswing.prompts.models.function import FunctionModel
from upswing.prompts.models.local import LocalModel
from upswing.prompts.models.protocol import ModelError
from upswing.prompts.planning import Plan
from upswing.prompts.report import Report, Score
from upswing.prompts.reward import ModelReward
from upswing.prompts.saving import load
from upswing.prompts.scorers import Labels, exact, json_match, json_overlap, numeric
from upswing.prompts.selector import Selector
from upswing.prompts.spending import CostError, Usage
from upswing.prompts.tabmwp import TABMWP_TEMPLATE, tabmwp_match
from upswing.prompts.templates import Template

__all__ = [
    "TABMWP_TEMPLATE",
    "CostError",
    "Endpoint",
    "Example",
    "FunctionModel",
    "Labels",
    "Learning",
    "LocalModel",
    "ModelError",
    "ModelReward",
    "Plan",
    "Report",
    "Score",
    "Selector",
    "Template",
    "Usage",
    "exact",
    "fit",
    "json_match",
    "json_overlap",
    "load",
    "numeric",
    "plan",
    "read_examples",
    "resume",
    "tabmwp_match",
]
