"""One module for each family of faults. A rule reports only what no healthy program could have done."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

from upswing.doctor.report import Findings
from upswing.doctor.rules.broadcasts import Broadcasts
from upswing.doctor.rules.detached_graphs import DetachedGraphs
from upswing.doctor.rules.distributions import Distributions
from upswing.doctor.rules.entropy_sign import EntropySign
from upswing.doctor.rules.non_finite import NonFinite, inspect_adopted
from upswing.doctor.rules.optimizers import Optimizers
from upswing.doctor.rules.overwritten_weights import OverwrittenWeights
from upswing.doctor.rules.policy_loss import LeakyTargets, PolicyLoss
from upswing.doctor.rules.ratios import MissingLogs, Ratios
from upswing.doctor.rules.rule import Rule
from upswing.doctor.rules.stale_graphs import StaleGraphs
from upswing.doctor.rules.state_shapes import StateShapes
from upswing.doctor.rules.train_mode import TrainMode
from upswing.doctor.rules.zero_gradients import ZeroGradients
from upswing.doctor.tracing.env_calls import EnvCall
from upswing.doctor.tracing.history import History

ENV_RULES: tuple[type[Rule], ...] = ()
if find_spec("numpy"):  # Without NumPy there is no env to see.
    from upswing.doctor.experience.rule import ExperienceRule

    ENV_RULES = (ExperienceRule,)

RULES: tuple[type[Rule], ...] = (
    OverwrittenWeights,
    StateShapes,
    Distributions,
    Broadcasts,
    DetachedGraphs,
    LeakyTargets,
    StaleGraphs,
    Optimizers,
    TrainMode,
    MissingLogs,
    Ratios,
    EntropySign,
    ZeroGradients,
    *ENV_RULES,
    PolicyLoss,  # It takes in what they have found.
    NonFinite,
)


class RuleSet:
    """The rules of one watched run, and the history that they share."""

    def __init__(self, findings: Findings) -> None:
        self.history = History(inspect_adopted)
        self.rules = [rule(self.history, findings) for rule in RULES]
        self._env_rules = [rule for rule in self.rules if isinstance(rule, ENV_RULES)]
        self.inspection_error: str | None = None  # why something could not be inspected

    def notify(self, event: str, *details: Any, **options: Any) -> None:
        for rule in self.rules:
            self.guarded(getattr(rule, event), *details, **options)

    def notify_env_call(self, call: EnvCall) -> None:
        for rule in self._env_rules:
            self.guarded(rule.env_call, call)

    def wants_more(self) -> bool:
        return any(rule.wants_more for rule in self._env_rules)

    def may_want_more(self) -> bool:
        return any(rule.may_want_more for rule in self._env_rules)

    def guarded(self, action: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A value that cannot be inspected, as under `vmap`, must not stop the user's program."""
        try:
            with torch._C.DisableTorchFunction():
                return action(*args, **kwargs)
        except Exception as error:
            return self.note_error(error)

    def note_error(self, error: Exception) -> None:
        self.inspection_error = self.inspection_error or f"{type(error).__name__}: {error}".splitlines()[0]
