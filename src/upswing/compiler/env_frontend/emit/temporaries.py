"""A small array lies on the stack, where LLVM can keep it in registers, until it turns out to be kept."""

import math
from collections.abc import Sequence

import numpy as np

from upswing.compiler.env_frontend.emit import cells
from upswing.compiler.env_frontend.emit.ir import Int, Reg, code, is_exactly
from upswing.compiler.env_frontend.emit.values import DTYPES, Array

MOST_BYTES = 256


def new_array(dtype: np.dtype, shape: Sequence[Int]) -> Array:
    if not (is_small(dtype, shape) and dtype.type in DTYPES and dtype.isnative):
        return cells.new_array(dtype, shape)
    block = _Block(math.prod(shape) * dtype.itemsize)
    strides = tuple(math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))
    return Array(dtype, tuple(shape), strides, _Address(block.start), block)


def is_small(dtype: np.dtype, shape: Sequence[Int]) -> bool:
    return (
        all(isinstance(size, int) and size >= 0 for size in shape) and math.prod(shape) * dtype.itemsize <= MOST_BYTES
    )


class _Block(Reg):
    """Whatever keeps an array writes its block down. Then the code that made it is changed to make it in the heap."""

    def __init__(self, size: int) -> None:
        super().__init__("i64", "")
        code.goto(code.new_block())
        self._size, self._made_in = size, code.block
        self.start = code.value("ptr", f"getelementptr i8, ptr {code.on_stack('i64', size // 8 + 1)}, i64 0")
        code.goto(code.new_block())

    def __str__(self) -> str:
        if not self.name:
            here, onward, code.block = code.block, self._made_in.end, self._made_in
            code.block.lines.clear()
            self.name = str(cells.allocate(self._size))
            code.emit(f"{self.start} = inttoptr i64 {self.name} to ptr")
            code.block.end, code.block = onward, here
        return self.name


class _Address(Reg):
    """It is worked out as a pointer, since LLVM cannot follow an integer to the variable that it points into."""

    def __init__(self, pointer: Reg) -> None:
        super().__init__("i64", "", code.block)
        self.pointer = pointer

    def __add__(self, other: Int) -> Reg:
        if is_exactly(other, 0):
            return self
        return _Address(code.value("ptr", f"getelementptr i8, ptr {self.pointer}, i64 {other}"))

    def __str__(self) -> str:
        return code.value("i64", f"ptrtoint ptr {self.pointer} to i64").name
