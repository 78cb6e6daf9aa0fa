from .data.examples import Example
from .data.files import read_examples
from .evaluation.report import Report, Score
from .fitting import fit, plan, resume
from .models.endpoint import Endpoint
from .models.function import FunctionModel
from .models.local import LocalModel
from .models.protocol import ModelError
from .options import Learning
from .planning import Plan
from .rewards.costs import CostError, Usage
from .rewards.model_reward import ModelReward
from .rewards.scorers import Labels, exact, json_match, json_overlap, numeric
from .rewards.tabmwp import TABMWP_TEMPLATE, tabmwp_match
from .rewards.templates import Template
from .saving import load
from .selector import Selector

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
