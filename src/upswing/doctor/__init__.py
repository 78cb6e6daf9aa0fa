"""Names the cause of a fault in your own training loop, env or memory cell.

`watch` needs only torch. The checks need the rest of Upswing's dependencies, and are imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from upswing.base.errors import MissingExtraError
from upswing.base.findings import Finding
from upswing.doctor.report import Report
from upswing.doctor.watching import watch

if TYPE_CHECKING:
    from upswing.doctor.checks.envs import check_env
    from upswing.doctor.checks.memory import check_memory
    from upswing.doctor.checks.probes import ProbeEnv, check_algorithm

__all__ = ["Finding", "ProbeEnv", "Report", "check_algorithm", "check_env", "check_memory", "watch"]

_MODULES = {"check_env": "envs", "check_memory": "memory", "ProbeEnv": "probes", "check_algorithm": "probes"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'upswing.doctor' has no attribute {name!r}")
    try:
        return getattr(import_module(f"upswing.doctor.checks.{_MODULES[name]}"), name)
    except ImportError as error:
        raise MissingExtraError(
            f"{name} needs Upswing's own dependencies, Gymnasium 1.1 or later among them ({error}). "
            "`watch` and `upswing doctor SCRIPT.py` work without them."
        ) from error
