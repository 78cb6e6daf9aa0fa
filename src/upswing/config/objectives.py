"""A released import path. The code is in `upswing.objectives`."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(import_module("upswing.objectives"), name)
