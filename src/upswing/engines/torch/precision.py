"""Another name for `engines.choice`."""

from upswing.engines.choice import has_bf16

__all__ = ["has_bf16"]
