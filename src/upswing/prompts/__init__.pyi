from .examples import Example
from .files import read_examples
from .fitting import fit, plan, resume
from .models.endpoint import Endpoint
from .models.function import FunctionModel
from .models.local import LocalModel
from .models.protocol import ModelError
from .options import Learning
from .planning import Plan
from .report import Report, Score
from .reward import ModelReward
from .saving import load
from .scorers import Labels, exact, json_match, json_overlap, numeric
from .selector import Selector
from .spending import CostError, Usage
from .tabmwp import TABMWP_TEMPLATE, tabmwp_match
from .templates import Template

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
