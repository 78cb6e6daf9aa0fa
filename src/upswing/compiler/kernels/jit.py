"""Turns plain functions into machine code, on first use and through a cache on disk.

Importing and starting Numba takes half a second, so only `entries.py` imports it, when a kernel is not in the cache.
Other modules take `intrinsic` from here, and Numba's `types`, `cgutils` and `extending` for use inside functions.
"""

import ctypes
import functools
import importlib
import importlib.util
import itertools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from upswing.base.errors import ShapeError
from upswing.base.garbage import long_lived
from upswing.compiler import cache
from upswing.compiler.kernels import loader

Array = NDArray[Any]

# An array's flags, as NumPy's C interface numbers them.
CONTIGUOUS, ALIGNED, WRITEABLE = 0x1, 0x100, 0x400
FLAGS = CONTIGUOUS | ALIGNED | WRITEABLE
ONE_ARGUMENT = 0x8  # Python's METH_O.

PREPARATIONS: list[Callable[[], None]] = []  # Those that have not been run yet.
_SOURCE = cache.source_digest("kernels/*.py", "program.py")
_serial = itertools.count()


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # A tool that looks over a module's globals.
            raise AttributeError(name)
        return getattr(self._module, name)

    @functools.cached_property
    @long_lived()
    def _module(self) -> Any:
        return importlib.import_module(self._name)


types: Any = _LazyModule("numba.core.types")
cgutils: Any = _LazyModule("numba.core.cgutils")
extending: Any = _LazyModule("numba.extending")
_entries: Any = _LazyModule("upswing.compiler.kernels.entries")


class Kernel:
    """A compiled function. Call it from Python or from another kernel, or add it to a `Program`.

    From Python it takes arrays, numbers and None, and gives a number or None. `function` is the plain Python that it
    was made from, and `options` go to Numba.
    """

    def __init__(self, function: Callable[..., Any], *, stays_apart: bool = False, **options: Any) -> None:
        self.function, self.stays_apart, self.options = function, stays_apart, options
        # Users' functions can depend on anything, so only Upswing's own are kept on disk.
        is_own = function.__module__.startswith("upswing.")
        self._source = cache.file_digest(Path(function.__code__.co_filename)) if is_own else None
        self._variants: list[Callable[[tuple[Any, ...]], Any]] = []
        self._addresses: dict[tuple[str, ...], int] = {}

    def __call__(self, *arguments: Any) -> Any:
        for variant in self._variants:
            if (result := variant(arguments)) is not NotImplemented:
                return result
        codes = tuple([self._code(number, argument) for number, argument in enumerate(arguments, 1)])
        known = (*map(type, arguments), NotImplemented, RuntimeError)
        self._variants.append(variant := _builtin(self._load("for_python", codes), known))
        return variant(arguments)

    def __repr__(self) -> str:
        return self.name

    def address(self, codes: tuple[str, ...]) -> int:
        """Of its entry point for a `Program`, with arguments of these type codes."""
        if codes not in self._addresses:
            self._addresses[codes] = self._load("for_program", codes)
        return self._addresses[codes]

    @functools.cached_property
    def cacheable(self) -> bool:
        return self._source is not None and all(each.cacheable for each in self._used if isinstance(each, Kernel))

    @functools.cached_property
    def name(self) -> str:
        """It stands for the source of its module and this package, and for each kernel and constant that it reads."""
        constants = [
            (each.dtype, each.shape, each.tobytes()) if isinstance(each, np.ndarray) else each
            for each in self._used
            if isinstance(each, Kernel | np.ndarray | np.generic | int | float | str | tuple)
        ]
        identity = _SOURCE, self._source, self.function.__code__.co_firstlineno, self.options, constants
        return f"{self.function.__name__.strip('<>')}_{cache.digest(identity if self.cacheable else next(_serial))}"

    @functools.cached_property
    def reads_vectors(self) -> bool:
        """Whether it, or a kernel that it calls, takes the rows of its float32 matrices to be contiguous."""
        return any(isinstance(each, Kernel | Intrinsic) and each.reads_vectors for each in self._used)

    @functools.cached_property
    def _used(self) -> list[Any]:
        function = self.function
        used = [function.__globals__.get(name) for name in function.__code__.co_names]
        used += [cell.cell_contents for cell in function.__closure__ or ()]
        return [each for each in used if each is not self]

    @functools.cached_property
    def _numba_type_(self) -> Any:
        """How Numba sees this kernel when another one calls it."""
        return _entries.type_of_kernel(self)

    def _load(self, form: str, codes: tuple[str, ...]) -> int:
        def make() -> Any:
            if self.cacheable:
                cache.explain_wait()
            return getattr(_entries, form)(self, name, codes)

        name = f"kernel_{self.function.__name__.strip('<_>')}_{cache.digest(self.name, form, codes)}"
        return loader.load({name: make}, _stamp() if self.cacheable else None)[name]

    def _code(self, number: int, argument: Any) -> str:
        """A dtype's letter. An array's goes on with its axes and its flags."""
        if argument is None:
            return "None"
        if isinstance(argument, np.ndarray) and argument.dtype.kind in "biuf" and argument.dtype.isnative:
            return f"{argument.dtype.char}{argument.ndim}:{argument.flags.num & FLAGS}"
        if isinstance(argument, np.bool_ | np.integer | np.floating):
            return argument.dtype.char
        if isinstance(argument, int | float):
            return "?" if isinstance(argument, bool) else "q" if isinstance(argument, int) else "d"
        raise ShapeError(
            f"Argument {number} of the kernel {self.function.__name__} must be a number, or an array of numbers in "
            f"this machine's byte order, and is {argument!r:.80}."
        )


class Intrinsic:
    """An operation for kernels that writes its own LLVM instructions, as Numba's `intrinsic` defines one."""

    def __init__(self, definition: Callable[..., Any]) -> None:
        self.definition, self.reads_vectors = definition, False

    def __call__(self, *arguments: Any) -> Any:
        raise TypeError(f"Only a kernel can call {self.definition.__name__}.")

    @functools.cached_property
    def _numba_type_(self) -> Any:
        return _entries.type_of_intrinsic(self.definition)


def kernel(function: Callable[..., Any]) -> Kernel:
    """Compile a function that allocates nothing: it writes into the arrays that it is given."""
    return Kernel(function)


def inline(function: Callable[..., Any]) -> Kernel:
    """Compile a helper into each kernel that calls it."""
    return Kernel(function, forceinline=True)


def noinline(function: Callable[..., Any]) -> Kernel:
    """Keep a helper a function of its own, so that LLVM optimises its loops apart from its caller's."""
    return Kernel(function, stays_apart=True)


def intrinsic(definition: Callable[..., Any]) -> Intrinsic:
    return Intrinsic(definition)


def before_compiling(prepare: Callable[[], None]) -> None:
    """Have `prepare` teach Numba a type or an overload, once a kernel has to be compiled."""
    PREPARATIONS.append(prepare)


def aligned(size: int) -> Array:
    """Float32 zeros that begin on a cache line."""
    raw = np.zeros(size + 16, np.float32)
    return raw[-raw.__array_interface__["data"][0] // 4 % 16 :][:size]


class _Method(ctypes.Structure):
    """Python's PyMethodDef."""

    _fields_ = ("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p)


def _builtin(address: int, known: tuple[Any, ...]) -> Any:
    """The machine code `(known, argument)` as a function of Python's own kind, which is far quicker than ctypes'."""
    kinds = ctypes.py_object, ctypes.POINTER(_Method), ctypes.py_object, ctypes.c_void_p
    method = _Method(b"kernel", address, ONE_ARGUMENT)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(method))  # The function points to it, until the process has ended.
    return ctypes.PYFUNCTYPE(*kinds)(("PyCFunction_NewEx", ctypes.pythonapi))(method, known, None)


@functools.cache
def _stamp() -> str:
    """What else a kernel's code depends on: the layout of Python's objects, Numba's release, and its settings."""
    numba = importlib.util.find_spec("numba")
    release = numba and numba.origin and cache.file_digest(Path(numba.origin).with_name("_version.py"))
    settings = sorted(each for each in os.environ.items() if each[0].startswith("NUMBA_") and "CACHE" not in each[0])
    return cache.digest(sys.implementation.cache_tag, object.__basicsize__, np.__version__, release, settings)
