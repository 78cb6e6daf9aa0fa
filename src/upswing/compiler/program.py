"""A recorded list of kernel calls that replays with no Python in between.

Python lays out the buffers and the order of calls once. After that a call costs a few nanoseconds, so
layers, losses and envs compose freely, while each kernel stays small and is compiled and cached by itself.

A call is a row of 64-bit words: the address of an entry point, the row's length, then its arguments. An array
is its address, how far that moves with each step, its shape and its strides.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from llvmlite import ir

from upswing.base.errors import ConfigError, ShapeError
from upswing.compiler.kernels.jit import Array, Kernel, cgutils, intrinsic, kernel, types


class PerStep(NamedTuple):
    """As an argument, stands for `array[step]`, where `step` is the one being run."""

    array: Array


class Program:
    """Calls to replay. It keeps their arguments alive, and sees whatever is written into those arrays."""

    def __init__(self, *parts: "Program") -> None:
        self._words: list[int] = []
        self._arguments: list[Any] = []
        self._table = np.empty(0, np.int64)
        for part in parts:
            self.extend(part)

    def __reduce__(self) -> NoReturn:
        """A copy would go on writing to the original's addresses."""
        raise ConfigError(
            "A trainer or an engine cannot be copied or pickled. Copy its agent or its policy, or use save() and "
            "Trainer.resume()."
        )

    def add(self, call: Kernel, *arguments: Array | PerStep | int | float) -> None:
        for number, argument in enumerate(arguments, 1):
            if fault := _fault(call, argument.array[0, ...] if isinstance(argument, PerStep) else argument):
                raise ShapeError(f"Argument {number} of the kernel {call.function.__name__} {fault}.")
        codes, words = zip(*map(_encode, arguments), strict=True)
        self.add_words(call.address(codes), [word for each in words for word in each], arguments)

    def add_words(self, entry: int, words: Sequence[int], owners: object) -> None:
        """Add a call of the function at `entry`. `owners` hold the memory that `words` point to."""
        self._words += [entry, len(words) + 2, *words]
        self._arguments.append(owners)

    def add_per_step(self, call: Kernel, *arrays: Array) -> None:
        self.add(call, *map(PerStep, arrays))

    def extend(self, other: "Program") -> None:
        self._words += other._words
        self._arguments.append(other)

    def repeat(self, body: "Program", steps: range | PerStep) -> None:
        """Add a loop that runs `body`, as it is now, for each of `steps`: a range, or rows of its three numbers."""
        bounds = np.array([steps.start, steps.stop, steps.step]) if isinstance(steps, range) else steps
        self.add(_repeat, np.array(body._words, np.int64), bounds)
        self._arguments.append(body)

    def as_call(self, other: "Program", steps: int | None = None) -> Array:
        """The words of one call that runs `other`, which this program keeps alive.

        It runs step 0, or with `steps` whichever one below that it is called at.
        """
        call, first = Program(), np.arange(steps or 0)
        call.repeat(other, PerStep(np.stack([first, first + 1, np.ones_like(first)], 1)) if steps else range(1))
        self._arguments.append(call)
        return np.array(call._words, np.int64)

    def run(self, start: int = 0, stop: int = 1) -> None:
        """Run every call, in order, for each step from `start` up to `stop`."""
        if len(self._table) != len(self._words):
            self._table = np.array(self._words, np.int64)
        _replay(self._table, start, stop, 1)


def _fault(call: Kernel, argument: Any) -> str | None:
    if not isinstance(argument, np.ndarray):
        is_known = isinstance(argument, int | float | np.integer)
        return None if is_known else f"is a {type(argument).__name__}, and neither an array nor a number"
    if argument.dtype.kind not in "biuf" or not argument.dtype.isnative or not argument.flags.aligned:
        return f"must hold aligned numbers in this machine's byte order, and has the dtype {argument.dtype.str}"
    is_matrix = argument.dtype == np.float32 and argument.ndim > 1 and argument.size and argument.shape[-1] > 1
    if call.reads_vectors and is_matrix and argument.strides[-1] != argument.itemsize:
        return f"must have contiguous rows, and has the shape {argument.shape} with the strides {argument.strides}"
    return None


def _encode(argument: Any) -> tuple[str, list[int]]:
    """An argument's type code and its words."""
    if isinstance(argument, PerStep):
        code, words = _encode(argument.array[0, ...])
        words[1] = argument.array.strides[0]
        return code, words
    if isinstance(argument, np.ndarray):
        address = argument.__array_interface__["data"][0]
        return f"{argument.dtype.char}{argument.ndim}", [address, 0, *argument.shape, *argument.strides]
    if isinstance(argument, float):
        return "d", [int(np.float64(argument).view(np.int64))]
    return "q", [int(argument)]


@intrinsic
def invoke(_: Any, address: Any, words: Any, step: Any) -> Any:
    """Call the entry point at `address` with the arguments at the address `words`."""

    def build(context: Any, builder: Any, signature: Any, given: Any) -> None:
        entry = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, cgutils.intp_t])
        pointer = builder.inttoptr(given[1], cgutils.voidptr_t)
        builder.call(builder.inttoptr(given[0], entry.as_pointer()), [pointer, given[2]])

    return types.void(types.int64, types.int64, types.int64), build


@kernel
def _replay(table: Array, start: int, stop: int, stride: int) -> None:
    first = np.int64(table.ctypes.data)
    for step in range(start, stop, stride):
        row = 0
        while row < len(table):
            invoke(table[row], first + 8 * (row + 2), step)
            row += table[row + 1]


@kernel
def _repeat(table: Array, bounds: Array) -> None:
    _replay(table, bounds[0], bounds[1], bounds[2])
