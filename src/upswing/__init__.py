"""Upswing: policy-gradient learning on PyTorch.

Names are imported on first use, so `import upswing` and `upswing --help` never wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from upswing.base.errors import UpswingError, UpswingWarning

__version__ = "0.1.0"
