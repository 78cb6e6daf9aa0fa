"""Names the cause of a fault in your own training loop, env or memory cell."""

from upswing.base.findings import Finding
from upswing.doctor.report import Report
from upswing.doctor.watching import watch

__all__ = ["Finding", "Report", "watch"]
