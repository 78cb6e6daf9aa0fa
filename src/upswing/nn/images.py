"""Another name for `nn.inputs`."""

from upswing.nn.inputs import ImageEncoder

__all__ = ["ImageEncoder"]
