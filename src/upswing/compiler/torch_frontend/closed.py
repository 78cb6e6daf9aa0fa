"""Whether a `Watch` sees all that some code can read, so that a recording needs no comparing with the code itself.

It errs towards no. A clock, a file, a trainer or another library's object may change unseen.
"""

import dis
from abc import ABC
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from upswing.base.sites import is_users
from upswing.compiler.torch_frontend.watch import Watch

STATELESS_PACKAGES = "torch", "math", "upswing", "dataclasses", "reprlib"  # A dataclass's methods use the last two.
WATCHED = Tensor, np.ndarray, dict, list, tuple, set, property, staticmethod, classmethod
UNCHANGING = object, frozenset, bytes, range, torch.dtype, type(vars(ABC)["_abc_impl"])
OPENINGS = {"open", "input", "eval", "exec", "globals", "__import__"}


def is_closed(watch: Watch, owner: object) -> bool:
    """`owner` is the object whose methods are recorded."""
    objects, code = watch.reached
    own = [owner, *type(owner).__mro__]
    return all(any(each is part for part in own) or _is_seen(each) for each in objects) and not any(map(_opens, code))


def _is_seen(value: Any) -> bool:
    if isinstance(value, FunctionType):
        module = value.__globals__.get("__name__")
        return is_users(module) or _is_stateless(module)
    if isinstance(value, ModuleType):
        return _is_stateless(value.__name__)
    if isinstance(value, type | BuiltinFunctionType):
        return _is_stateless(value.__module__)
    return isinstance(value, WATCHED) or type(value) in UNCHANGING


def _is_stateless(module: object) -> bool:
    return str(module).partition(".")[0] in STATELESS_PACKAGES


def _opens(code: CodeType) -> bool:
    return bool(OPENINGS & {*code.co_names}) or any(each.opname == "IMPORT_NAME" for each in dis.get_instructions(code))
