"""What to learn: each objective is its settings, its targets and its loss, in plain torch.

They reach the estimators and losses through `upswing`'s lazy names, as a user's would, so making one imports no torch.
"""

from upswing.objectives.awr import AWR
from upswing.objectives.base import Objective
from upswing.objectives.cloning import Cloning
from upswing.objectives.impala import IMPALA
from upswing.objectives.ppo import PPO
from upswing.objectives.reinforce import Reinforce

OBJECTIVES: dict[str, type[Objective]] = {
    "ppo": PPO,
    "impala": IMPALA,
    "awr": AWR,
    "reinforce": Reinforce,
    "cloning": Cloning,
}


def objective_name(objective: Objective) -> str:
    """Its name on the command line and in a run's config: `ppo`, or `MODULE:CLASS` for a user's."""
    kind = type(objective)
    own = f"{kind.__module__}:{kind.__qualname__}"
    return next((name for name, stock in OBJECTIVES.items() if kind is stock), own)
