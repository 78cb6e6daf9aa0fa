"""Turns plain functions into machine code, on first use and through a cache on disk."""

import functools
import hashlib
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba.core import event, sigutils
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numpy.typing import NDArray

from upswing.base.progress import notice

Array = NDArray[Any]

# Without Numba's runtime a kernel cannot allocate, and pays no reference count on an array or its slices.
OPTIONS = {"error_model": "numpy", "_nrt": False}
NO_WRAPPERS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}


class Kernel:
    """A compiled function. Call it from Python or from another kernel, or add it to a `Program`.

    `function` is the plain Python that it was made from. `options` go to Numba.
    """

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self.function = function
        self.options = {**OPTIONS, **options}
        captured = [cell.cell_contents for cell in function.__closure__ or ()]
        # Users' functions can depend on anything, so only Upswing's own are kept on disk.
        self.cacheable: bool = (function.__module__ or "").startswith("upswing.") and all(
            value.cacheable for value in captured if isinstance(value, Kernel)
        )
        # Numba notices neither an edit to a callee in another file nor which kernel a closure captured.
        # It names its cache files after the function, so the name is made to say both.
        constants = [value.tobytes() if isinstance(value, np.ndarray) else value for value in captured]
        identity = _fingerprint(function.__module__) + repr(constants) if self.cacheable else str(id(self))
        self.name = f"{function.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:12]}"

    def __call__(self, *arguments: Any) -> Any:
        return self._for_python(*arguments)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        """Numba's cache key holds a pickle of each captured value, which must not vary between processes."""
        return str, (self.name,)

    def c_function(self, signature: Any) -> Any:
        """This kernel behind a C function pointer, `.address`. Users' code in it has its indexes checked."""
        before = numba.config.BOUNDSCHECK
        # Only Numba's global switch reaches the helpers that a user's function calls.
        numba.config.BOUNDSCHECK = before if self.cacheable else 1
        try:
            compiled = self._cached(CFunc(self._renamed(), sigutils.normalize_signature(signature), {}, self.options))
            compiled.compile()
            return compiled
        finally:
            numba.config.BOUNDSCHECK = before

    @functools.cached_property
    def reads_vectors(self) -> bool:
        """Whether it, or a kernel that it calls, takes the rows of its float32 matrices to be contiguous."""
        function = self.function
        used = [function.__globals__.get(name) for name in function.__code__.co_names]
        used += [cell.cell_contents for cell in function.__closure__ or ()]
        return any(getattr(each, "reads_vectors", False) is True for each in used if each is not self)

    @functools.cached_property
    def _for_python(self) -> Any:
        return self._cached(numba.njit(nogil=True, **self.options)(self._renamed()))

    @functools.cached_property
    def _numba_type_(self) -> Any:
        """How Numba sees this kernel when another one calls it."""
        self._for_kernels = numba.njit(**self.options, **NO_WRAPPERS)(self._renamed("_callee"))
        return numba.typeof(self._for_kernels)

    def _cached(self, uncompiled: Any) -> Any:
        """What Numba's `cache=True` does, with a cache that cannot stop a run."""
        if self.cacheable:
            with suppress(RuntimeError):  # No folder is writable.
                uncompiled._cache = _ForgivingCache(uncompiled.__wrapped__)
        return uncompiled

    def _renamed(self, suffix: str = "") -> FunctionType:
        source = self.function
        copy = FunctionType(
            source.__code__, source.__globals__, source.__name__, source.__defaults__, source.__closure__
        )
        copy.__qualname__ = self.name + suffix
        copy.__dict__["kernel"] = self
        return copy


class _ForgivingCache(FunctionCache):
    """A file that cannot be read counts as missing, and one that cannot be written is left out."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # A damaged pickle may raise anything.
            self._start_over()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except Exception:  # Saving reads the index too.
            self._start_over()

    def _start_over(self) -> None:
        """With an empty index, so that it names no file that is damaged or was never written."""
        with suppress(OSError):
            self.flush()


def aligned(size: int) -> Array:
    """Float32 zeros that begin on a cache line."""
    raw = np.zeros(size + 16, np.float32)
    return raw[-raw.__array_interface__["data"][0] // 4 % 16 :][:size]


def kernel(function: Callable[..., Any]) -> Kernel:
    """Compile a function that allocates nothing: it writes into the arrays that it is given."""
    return Kernel(function)


def inline(function: Callable[..., Any]) -> Kernel:
    """Compile a helper into each kernel that calls it."""
    return Kernel(function, forceinline=True)


@functools.cache
def _fingerprint(module: str) -> str:
    """A digest of a module's source, this package's and `Program`'s. A kernel may use nothing from anywhere else."""
    here = Path(__file__).parent
    paths = [Path(str(sys.modules[module].__file__)), *sorted(here.glob("*.py")), here.parent / "program.py"]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


@functools.cache
def explain_wait() -> None:
    """Say once that a kernel was not in the cache."""
    notice("Compiling kernels for this machine. Later runs load them from a cache.")


class _FirstCompile(event.Listener):
    def on_start(self, started: Any) -> None:
        compiled = getattr(started.data["dispatcher"].py_func, "kernel", None)
        if isinstance(compiled, Kernel) and compiled.cacheable:
            explain_wait()

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _FirstCompile())
