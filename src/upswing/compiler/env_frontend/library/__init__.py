"""What Python's, NumPy's and Gymnasium's own functions do. Importing this adds them to the rules."""

from upswing.compiler.env_frontend.library import builtins, numpy_core, numpy_more, randomness

__all__ = ["builtins", "numpy_core", "numpy_more", "randomness"]
