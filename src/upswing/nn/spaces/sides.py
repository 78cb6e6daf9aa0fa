"""Another name for `nn.spaces.interface`."""

from upswing.nn.spaces.interface import sides_of

__all__ = ["sides_of"]
