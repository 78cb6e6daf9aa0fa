"""Another name for `engines.choice`."""

from upswing.engines.choice import thread_count, torch_threads

__all__ = ["thread_count", "torch_threads"]
