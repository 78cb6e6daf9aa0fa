"""A released import path. The code is in `upswing.agents`."""

from upswing.agents.export import export_onnx

__all__ = ["export_onnx"]
