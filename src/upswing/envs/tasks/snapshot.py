"""A task's function together with all that it reads, as things stand.

Numba bakes in whatever a function reads from outside, and never looks again. So what gets compiled is a copy of the
function, of its helpers and of their constants, and machine code is reused only where all of these are the same.
"""

import functools
import sys
from collections.abc import Hashable, Mapping
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core.registry import cpu_target

from upswing.base.errors import EnvError
from upswing.compiler.kernels.jit import Kernel
from upswing.envs.tasks import errors as slips
from upswing.envs.tasks.dialect import ConstantDict, alike
from upswing.envs.tasks.errors import plain
from upswing.envs.variables import names_in

LIBRARIES = {"numba", "numpy", "scipy", "torch", *sys.stdlib_module_names}
LONGEST_TUPLE, DEEPEST = 100, 6
BAKED_BYTES = 10**6  # Numba reads a larger array where it lies.

_KERNELS: dict[Hashable, Kernel] = {}


class Snapshot:
    """`kernel` is the compiled function. `reads` has a key for each thing that it reads, by the name it goes by."""

    def __init__(self, function: Any) -> None:
        if not isinstance(plain(function), FunctionType):
            raise EnvError(
                f"A task takes plain functions, not a {type(function).__name__}. Bind values with a closure."
            )
        self.reads: list[tuple[str, Hashable]] = []
        self.codes: set[CodeType] = set()
        self._copies: dict[int, Kernel] = {}
        if (plain(function).__module__ or "").startswith("upswing."):
            self.kernel = _own(function)
        else:
            self.kernel = self._function(function, plain(function).__name__)

    def compiled(self) -> Kernel:
        """`kernel`, or an earlier one that is the same and so need not be compiled again."""
        return _KERNELS.setdefault(tuple(self.reads), self.kernel) if self.reads else self.kernel

    def check(self) -> None:
        """Refuse what would compile, and then not do what it seems to."""
        for copy in self._copies.values():
            slips.check_helper(copy.function)

    def _function(self, given: Any, name: str) -> Kernel:
        if id(given) in self._copies:
            self.reads.append((name, list(self._copies).index(id(given))))
            return self._copies[id(given)]
        function, code = plain(given), plain(given).__code__
        scope = {"__name__": function.__module__, "__builtins__": function.__builtins__}
        cells = tuple(CellType(None) for _ in code.co_freevars)
        copy = FunctionType(code, scope, function.__name__, None, cells)
        options = _options(given)
        # Made before the helpers, one of which may be this function again. Unlike other kernels, a task may allocate.
        kernel = self._copies[id(given)] = Kernel(copy, _nrt=True, **options)
        self.codes.add(code)
        self.reads.append((name, (code, repr(options))))

        names = names_in(code)
        attributes = names.attributes
        for key in names.globals_read:
            if key in function.__globals__:
                scope[key] = self._value(function.__globals__[key], key, attributes)
        for key, cell, source in zip(code.co_freevars, cells, function.__closure__ or (), strict=True):
            cell.cell_contents = self._value(source.cell_contents, key, attributes)
        copy.__defaults__ = self._value(function.__defaults__, f"a default of {name}", attributes)
        return kernel

    def _value(self, value: Any, name: str, attributes: tuple[str, ...]) -> Any:
        """What compiled code gets for `value`, of which it may read `attributes`."""
        if _is_helper(value):
            return self._function(value, name)
        if isinstance(value, np.ndarray):
            baked = value.nbytes <= BAKED_BYTES
            content = value.tobytes() if baked else (value.ctypes.data, value.strides)
            self.reads.append((name, (value.dtype, value.shape, content)))
            return value.copy() if baked else value
        if isinstance(value, list) and len(value) > LONGEST_TUPLE:
            return self._value(np.array(value), name, attributes)
        if isinstance(value, Mapping):
            self.reads.append((name, tuple(value)))
            return ConstantDict({key: self._value(item, f"{name}[{key!r}]", attributes) for key, item in value.items()})
        if isinstance(value, list | tuple | set | frozenset):
            self.reads.append((name, (type(value), len(value))))
            items = tuple(self._value(item, name, attributes) for item in value)
            if isinstance(value, tuple):
                return getattr(value, "_make", tuple)(items)
            return alike(items)
        if _is_namespace(value) and name.count(".") < DEEPEST:
            stand_in = ModuleType(name)  # To Numba, a module's attributes are constants.
            for key in attributes:
                if hasattr(value, key):
                    setattr(stand_in, key, self._value(getattr(value, key), f"{name}.{key}", attributes))
            return stand_in
        is_constant = isinstance(value, int | float | complex | str | bytes | range | slice | np.generic)
        self.reads.append((name, repr(value) if is_constant else id(getattr(value, "__func__", value))))
        return value


@functools.cache
def _own(function: FunctionType) -> Kernel:
    """A built-in task reads nothing that changes, and its machine code is kept on disk."""
    return Kernel(function, _nrt=True)


def _options(function: Any) -> dict[str, Any]:
    """What a function's own @numba.njit asked for that bears on its results."""
    if not isinstance(function, numba.core.dispatcher.Dispatcher):
        return {}
    options = {key: value for key, value in function.targetoptions.items() if key in ("fastmath", "error_model")}
    return options if function._can_compile else {**options, "signature_or_function": function.nopython_signatures}


def _is_helper(value: Any) -> bool:
    """Whether `value` is a function of the user's, as opposed to one that stands for an implementation elsewhere."""
    if not isinstance(plain(value), FunctionType) or _in_library(plain(value).__module__):
        return False
    return value is not plain(value) or not _is_overloaded(value)


@functools.cache
def _is_overloaded(function: FunctionType) -> bool:
    cpu_target.typing_context.refresh()
    try:
        templates = cpu_target.typing_context.resolve_value_type(function).templates
    except ValueError:
        return False
    # `register_jitable` is an overload too, but one that compiles the function's own body.
    return not all("register_jitable" in repr(getattr(each, "_overload_func", None)) for each in templates)


def _is_namespace(value: Any) -> bool:
    """Whether `value` is a module, a class or an object that is only good for its attributes."""
    if isinstance(value, ModuleType):
        return not _in_library(value.__name__)
    if callable(value) and not (isinstance(value, type) and not _in_library(value.__module__)):
        return False
    try:
        numba.typeof(value)
    except ValueError:
        return True
    return False


def _in_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in LIBRARIES
