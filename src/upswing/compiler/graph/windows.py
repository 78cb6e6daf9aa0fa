"""Strided views of an array whose entries are numbered in row-major order."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

Shape = tuple[int, ...]


class Window(NamedTuple):
    """Point `i` of `shape` is entry `offset + i @ strides`, as in `torch.as_strided`."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Window":
        return cls.of(zip(shape, row_major(shape), strict=True))

    @classmethod
    def of(cls, axes: Iterable[tuple[int, int]], offset: int = 0) -> "Window":
        """From each axis's size and stride. An axis of one point gets no stride, so that equal views compare equal."""
        axes = list(axes)
        strides = tuple([stride if size > 1 else 0 for size, stride in axes])
        return cls(tuple([size for size, _ in axes]), strides, offset)

    @property
    def axes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides, strict=True))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def on(self, flags: np.ndarray) -> np.ndarray:
        """This view of a flat array of flags."""
        return np.ndarray(self.shape, np.bool_, flags, self.offset, self.strides)

    def by_stride(self) -> list[int]:
        """The axes, from the longest stride to the shortest."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    def overlapping(self) -> set[int]:
        """The axes that walk over each other's entries, as a convolution's places and offsets do."""
        moving = [(axis, size, stride) for axis, (size, stride) in enumerate(self.axes) if stride]
        pairs = itertools.permutations(moving, 2)
        return {k for (a, size, stride), (b, _, other) in pairs if stride <= other < size * stride for k in (a, b)}

    def covers(self, size: int) -> bool:
        """Whether it meets each of `size` entries exactly once."""
        axes = self.axes
        return self.size == size and _merged([axes[k] for k in self.by_stride()]) in ([], [(size, 1)])


class TangledError(Exception):
    """No strides describe a walk. They may once `split`'s axis is cut into two, the inner one of that size."""

    def __init__(self, split: tuple[int, int] | None) -> None:
        self.split = split


def row_major(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def follow(walk: Window, view: Window) -> Window:
    """Where the points of `walk`, a view of `view`, lie in what `view` looks at."""
    sizes, strides = zip(*(_merged(view.axes) or [(1, 0)]), strict=True)
    if len(sizes) == 1:
        unit = strides[0]
        return Window(walk.shape, tuple([each * unit for each in walk.strides]), view.offset + walk.offset * unit)
    first, steps = _digits(walk.offset, sizes), [_digits(stride, sizes) for stride in walk.strides]
    for k in range(1, len(sizes)):
        if first[k] + sum([step[k] * (count - 1) for step, count in zip(steps, walk.shape, strict=True)]) >= sizes[k]:
            raise TangledError(_split(walk.shape, steps, sizes))
    moves = [sum(map(operator.mul, digits, strides)) for digits in (first, *steps)]
    return Window(walk.shape, tuple(moves[1:]), view.offset + moves[0])


def split_axis(shape: Shape, axis: int, inner: int) -> Shape:
    return *shape[:axis], shape[axis] // inner, inner, *shape[axis + 1 :]


def _merged(axes: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for size, stride in axes:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = merged[-1][0] * size, stride
        elif size != 1:
            merged.append((size, stride))
    return merged


def _digits(number: int, sizes: Sequence[int]) -> list[int]:
    digits = []
    for size in sizes[:0:-1]:
        number, digit = divmod(number, size)
        digits.append(digit)
    return [number, *digits[::-1]]


def _split(counts: Shape, steps: Sequence[Sequence[int]], sizes: Sequence[int]) -> tuple[int, int] | None:
    for axis, (count, step) in enumerate(zip(counts, steps, strict=True)):
        for digit, size in zip(step[1:], sizes[1:], strict=True):
            if digit and size % digit == 0 and count > size // digit and count % (size // digit) == 0:
                return axis, size // digit
    return None
