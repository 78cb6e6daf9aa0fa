"""What is known of a Python callable before any arguments are: its name, and the ways in which a call may compile."""

import sys
from collections.abc import Callable, Hashable
from functools import cached_property
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np

from upswing.compiler.env_frontend.emit.rules import FAMILIES, RULES, WRITTEN
from upswing.compiler.env_frontend.emit.values import Value
from upswing.compiler.env_frontend.emit.walk import walk
from upswing.compiler.env_frontend.language.folding import is_pure
from upswing.compiler.env_frontend.state import objects

PLAIN_MODULES = {  # Those of the standard library whose Python is compiled as a user's is.
    *("abc", "builtins", "collections", "_collections_abc", "colorsys", "contextlib", "enum", "functools"),
    *("logging", "random", "statistics", "types", "typing"),
}


class Callee:
    def __init__(self, function: Any) -> None:
        self.function = function
        if hasattr(type(function), "__getattr__") and not isinstance(function, type):  # Asking it might have an effect.
            self._named, function = type(function), None
        else:
            self._named = function if hasattr(function, "__name__") else type(function)
        self.is_pure = is_pure(function)
        owner = function.__self__ if isinstance(function, BuiltinFunctionType) else None
        self.owner = None if isinstance(owner, ModuleType | type | np.ufunc) else owner  # Of a method written in C.
        self.is_numpys = str(getattr(getattr(function, "__objclass__", function), "__module__", "")).startswith("numpy")
        self.can_be_taken_over = type(function) is type(np.sum) or function is np.array or function is np.asarray
        self.key = next((key for key in _keys_of(function) if key in RULES or key in WRITTEN), None)

    @staticmethod
    def of(function: Any) -> "Callee":
        known: dict[int, Callee] = walk.inference.at("callees", dict)
        return known.get(id(function)) or known.setdefault(id(function), Callee(function))

    @cached_property
    def name(self) -> str:
        """As a user would write it."""
        named = self._named
        package = str(getattr(named, "__module__", None) or "builtins").partition("._")[0]
        name = getattr(named, "__qualname__", named.__name__).rpartition("<locals>.")[2]
        if "." in name and not name.startswith("_"):
            return str(name)
        is_bare = package in ("builtins", "__main__", "io", "_io") or package.startswith("upswing.")
        return named.__name__ if is_bare else f"{package.lstrip('_').replace('posix', 'os')}.{named.__name__}"

    @cached_property
    def family(self) -> Callable[..., Value] | None:
        if isinstance(self.function, FunctionType):
            return FAMILIES.get(self.function.__code__.co_qualname)
        return FAMILIES.get(type(self.function)) or FAMILIES.get(_path_of(type(self.function)))

    @cached_property
    def is_worth_reading(self) -> bool:
        """The source of most libraries would lead only deeper into what cannot be compiled."""
        if not isinstance(self.function, FunctionType):
            return False
        modules = self.function.__module__, self.function.__globals__.get("__name__")
        packages = {str(module).partition(".")[0] for module in modules} - PLAIN_MODULES
        return not any(each in objects.LIBRARIES or each in sys.stdlib_module_names for each in packages)


def _keys_of(function: Any) -> list[Hashable]:
    """Under which its rule may be. A wrapper has taken the path of what it wraps."""
    if isinstance(function, np.ufunc):
        return [function, np.ufunc]
    is_wrapper = type(function) is FunctionType and function.__code__.co_qualname != function.__qualname__
    return [*([function] if isinstance(function, Hashable) else []), *([] if is_wrapper else [_path_of(function)])]


def _path_of(function: Any) -> str:
    return f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', '')}"
