"""Upswing: policy-gradient learning on PyTorch.

Importing it registers the built-in tasks with Gymnasium. All else is imported on first use, so neither
`import upswing` nor `upswing --help` waits for torch.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from upswing.base.errors import UpswingError, UpswingWarning
from upswing.base.garbage import long_lived
from upswing.nn.network import CommNet, Entities, GTrXL, Network
from upswing.objectives import AWR, IMPALA, PPO, Cloning, Objective, Reinforce

if TYPE_CHECKING:
    from upswing import losses as losses
    from upswing import returns as returns
    from upswing.agents.agent import Agent
    from upswing.agents.evaluation import Evaluation, evaluate
    from upswing.agents.loading import load
    from upswing.agents.options import League
    from upswing.agents.recording import record
    from upswing.objectives.samples import Samples, Transitions
    from upswing.training.trainer import Trainer

__version__ = "0.1.0"
__all__ = [
    "AWR",
    "IMPALA",
    "PPO",
    "Agent",
    "Cloning",
    "CommNet",
    "Entities",
    "Evaluation",
    "GTrXL",
    "League",
    "Network",
    "Objective",
    "Reinforce",
    "Samples",
    "Trainer",
    "Transitions",
    "UpswingError",
    "UpswingWarning",
    "evaluate",
    "load",
    "record",
]

_HOMES = {
    "Agent": "agents.agent",
    "load": "agents.loading",
    "Evaluation": "agents.evaluation",
    "evaluate": "agents.evaluation",
    "League": "agents.options",
    "record": "agents.recording",
    "Samples": "objectives.samples",
    "Transitions": "objectives.samples",
    "Trainer": "training.trainer",
}
_MODULES = {"compat", "doctor", "losses", "nn", "prompts", "returns", "text"}


@long_lived()
def _register_tasks() -> None:
    """The doctor also runs where a user's script does, which may be with an old Gymnasium or with none."""
    gymnasium = import_module("gymnasium") if find_spec("gymnasium") else None
    if gymnasium is not None and not gymnasium.__version__.startswith(("0.", "1.0")):
        import_module("upswing.envs.tasks").register()


_register_tasks()


def __getattr__(name: str) -> Any:
    if name not in _HOMES and name not in _MODULES:
        raise AttributeError(f"module 'upswing' has no attribute {name!r}")
    with long_lived():
        module = import_module(f"upswing.{_HOMES.get(name, name)}")
    return globals().setdefault(name, getattr(module, name) if name in _HOMES else module)


def __dir__() -> list[str]:
    return sorted({*__all__, *_MODULES, "envs"})
