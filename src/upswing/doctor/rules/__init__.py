"""One module for each family of faults. A rule speaks only when the facts leave no healthy reading."""

from importlib.util import find_spec

from upswing.doctor.rules.broadcasts import Broadcasts
from upswing.doctor.rules.cuts import Cuts
from upswing.doctor.rules.distributions import Distributions
from upswing.doctor.rules.entropies import Entropies
from upswing.doctor.rules.leaks import Leaks
from upswing.doctor.rules.missing_logs import MissingLogs
from upswing.doctor.rules.modes import Modes
from upswing.doctor.rules.non_finite import NonFinite
from upswing.doctor.rules.optimizers import Optimizers
from upswing.doctor.rules.policy_loss import PolicyLoss
from upswing.doctor.rules.ratios import Ratios
from upswing.doctor.rules.rule import Rule
from upswing.doctor.rules.stale_graphs import StaleGraphs
from upswing.doctor.rules.states import States
from upswing.doctor.rules.writes import Writes
from upswing.doctor.rules.zeros import Zeros

ENV_RULES: tuple[type[Rule], ...] = ()
if find_spec("numpy"):  # Without NumPy there is no env to see.
    from upswing.doctor.experience.audit import Audit

    ENV_RULES = (Audit,)

RULES: tuple[type[Rule], ...] = (
    Writes,
    States,
    Distributions,
    Broadcasts,
    Cuts,
    PolicyLoss,
    Leaks,
    StaleGraphs,
    Optimizers,
    Modes,
    MissingLogs,
    Ratios,
    Entropies,
    Zeros,
    *ENV_RULES,
    NonFinite,
)
