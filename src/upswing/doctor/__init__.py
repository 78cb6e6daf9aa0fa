"""Names the cause of a fault in your own training loop, env or memory cell."""

from upswing.base.findings import Finding
from upswing.doctor.envs import check_env
from upswing.doctor.memory import check_memory
from upswing.doctor.probes import ProbeEnv, check_algorithm
from upswing.doctor.report import Report
from upswing.doctor.watching import watch

__all__ = ["Finding", "ProbeEnv", "Report", "check_algorithm", "check_env", "check_memory", "watch"]
