"""Another name for `compiler.kernels.categorical`."""

from upswing.compiler.kernels.categorical import FEW as MOST
from upswing.compiler.kernels.categorical import weighted_sum_of_few as weighted_sum

__all__ = ["MOST", "weighted_sum"]
