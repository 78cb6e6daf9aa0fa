"""What an expression stands for while it is being compiled."""

import functools
import math
import struct
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from types import FunctionType, GeneratorType
from typing import Any

import numpy as np

from upswing.compiler.env_frontend.emit.ir import Bit, Int, Reg, as_reg, code, literal
from upswing.compiler.env_frontend.state.kinds import MISSING, SHARED, Sources

Value = Any
DTYPES: dict[type, np.dtype] = {
    **{kind: np.dtype(kind) for kind in (bool, float)},
    int: np.dtype(np.int64),
    **{np.dtype(letter).type: np.dtype(letter) for letter in "?bhilqBHILQfd"},
}
FLOATS, WORD, DOUBLE = (float, np.floating), struct.Struct("q"), struct.Struct("d")


def _here() -> int:
    """Of two things on one path, the one that was made in an earlier block has the lower number."""
    return code.block.number


@dataclass(eq=False, slots=True)
class Const:
    """A Python object that is known now. Compiled code never changes one."""

    value: Any
    sources: Sources = SHARED

    @property
    def cls(self) -> type:
        return type(self.value)


@dataclass(eq=False, slots=True)
class Number:
    """`cls` is bool, int, float or one of NumPy's, whose rules differ."""

    reg: Reg
    cls: type


@dataclass(eq=False, slots=True)
class Record:
    """A tuple, a bound method (its function and its object), a slice or a range."""

    items: tuple[Value, ...]
    cls: type = tuple


@dataclass(eq=False, slots=True)
class Array:
    """`data` is the first entry's address, within `block`. It is read-only unless `sources` is None."""

    dtype: np.dtype
    shape: tuple[Int, ...]
    strides: tuple[Int, ...]
    data: Int
    block: Int
    sources: Sources | None = None
    cls = np.ndarray

    @property
    def size(self) -> Int:
        return math.prod(self.shape)

    def view(self, shape: Sequence[Int], strides: Sequence[Int], offset: Int = 0) -> "Array":
        return type(self)(self.dtype, tuple(shape), tuple(strides), self.data + offset, self.block, self.sources)


@dataclass(eq=False, slots=True)
class Ref:
    """A container, an object or a generator in the heap."""

    _kind: Any
    address: Reg

    @property
    def kind(self) -> Any:
        return self._kind.find()

    @property
    def cls(self) -> type:
        return self._kind.cls


@dataclass(eq=False, slots=True)
class Literal:
    """A list or a dict whose length or keys are known now, so that it needs no memory. `flow` has its contents.

    If that turns out not to hold, its `site` makes it in the heap on the next walk.
    """

    cls: type
    first: Any  # A tuple of values, or a dict of them by their keys' Python objects.
    site: Hashable
    kind_in_heap: Any
    born: int = field(default_factory=_here)


@dataclass(eq=False, slots=True)
class Union:
    """A cell that may hold any of several kinds. `flow.each` compiles something for each."""

    kinds: list[Any]
    tag: Reg
    payload: Reg


@dataclass(eq=False, slots=True)
class Closure:
    """A function that is defined in the code being compiled."""

    node: Any
    frame: Any
    defaults: dict[str, Value]
    cls = FunctionType


@dataclass(eq=False, slots=True)
class Generator:
    """`run(body)` compiles `body(item)` wherever the generator yields."""

    run: Callable[[Callable[[Value], None]], None]
    is_view: bool = False  # Of a dict, and so not used up.
    can_resume: bool = False  # Whether `run` goes on from where it was left.
    uses_only_variables: bool = False  # And no register of the path that it is made on.
    is_used: bool = False
    born: int = field(default_factory=_here)
    cls = GeneratorType


@dataclass(eq=False, slots=True)
class Foreign:
    """In a `Const`, stands for an env's own object of a library, of which only the class is known."""

    cls: type


NONE, UNSET = Const(None), Const(MISSING)
foreign = functools.cache(Foreign)


def is_number(value: Value) -> bool:
    if isinstance(value, Const):
        return value.cls in DTYPES and (value.cls is not int or -(2**63) <= value.value < 2**63)
    return isinstance(value, Number)


def is_tuple(value: Value) -> bool:
    return isinstance(value, Record) and issubclass(value.cls, tuple)


def is_none(value: Value) -> bool:
    return isinstance(value, Const) and value.value is None


def llvm_type(dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


def register(number: Value) -> Reg:
    return number.reg if isinstance(number, Number) else literal(llvm_type(DTYPES[number.cls]), number.value)


def integer(number: Int, cls: type = int) -> Value:
    return Number(number, cls) if isinstance(number, Reg) else Const(cls(number))


def boolean(bit: Bit) -> Value:
    return Const(bit) if isinstance(bit, bool) else Number(as_reg(bit), bool)


def bit_of(truth: Value) -> Bit:
    return truth.value if isinstance(truth, Const) else truth.reg


def to_payload(number: Any) -> int:
    """A number as the word that a cell holds."""
    if isinstance(number, FLOATS):
        return int(WORD.unpack(DOUBLE.pack(number))[0])
    return (int(number) + 2**63) % 2**64 - 2**63


def from_payload(word: int, cls: type) -> Any:
    kind = DTYPES[cls].kind
    return cls(DOUBLE.unpack(WORD.pack(word))[0] if kind == "f" else word % 2**64 if kind == "u" else word)
