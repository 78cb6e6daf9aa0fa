"""Another name for `compiler.kernels.samples`."""

from upswing.compiler.kernels.samples import discounted_squares

__all__ = ["discounted_squares"]
