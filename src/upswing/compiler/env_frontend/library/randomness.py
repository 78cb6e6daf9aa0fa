"""Random numbers that are the very ones that Python would have drawn: whole ones, choices and shuffles.

Compiled code calls NumPy's own C functions on the generator's own state. What NumPy does around those, such as the
order of the draws in `choice`, is written again here.
"""

import ctypes
import functools
import itertools
import math
import operator
import random
from typing import Any

import numpy as np
from numpy.random import Generator, RandomState

from upswing.compiler.env_frontend.emit.ir import Int, code, literal, select
from upswing.compiler.env_frontend.emit.rules import primitive, written_as
from upswing.compiler.env_frontend.emit.values import DTYPES, NONE, Array, Const, Number, Value, llvm_type, register
from upswing.compiler.env_frontend.emit.walk import walk
from upswing.compiler.env_frontend.library.numpy_arithmetic import entrywise
from upswing.compiler.env_frontend.state import objects
from upswing.compiler.env_frontend.state.streams import SPARE_NORMAL

NEXT_UINT32 = 16  # In a `bitgen_t`, whose first word is its state.
MOST_FOR_FLOYD = 10_000  # Items that `Generator.choice` always samples by Floyd's algorithm.

# The generator's state


@functools.cache
def _address_of(name: str) -> int:
    return ctypes.cast(getattr(ctypes.CDLL(np.random._generator.__file__), name), ctypes.c_void_p).value or 0


def _stream(generator: Value) -> Int:
    if not isinstance(generator, Const):
        return code.load(generator.address)
    words = walk.constants.streams.of(generator.value).words
    return code.link(("stream", id(generator.value)), lambda: objects.address_of(words))


@primitive()
def draw(generator: Value, name: Value, result: Value, *parameters: Value) -> Value:
    """Call `random_NAME`. Each parameter is a Python float or int, as the function takes it, or an array."""
    function = f"random_{name.value}"
    address = _address_of(function)
    given = [each.data if isinstance(each, Array) else register(each) for each in parameters]
    kind = "void" if result.value is None else llvm_type(DTYPES[result.value])
    drawn = code.call(kind, code.link(function, lambda: address), code.load(_stream(generator)), *given)
    return NONE if result.value is None else Number(drawn, result.value)


@primitive()
def _next_uint32(generator: Value) -> Value:
    bits = code.load(_stream(generator))
    return Number(code.convert("zext", code.call("i32", code.load(bits + NEXT_UINT32), code.load(bits)), "i64"), int)


@primitive()
def take_spare_normal(generator: Value) -> Value:
    """NaN if there is none."""
    flag = _stream(generator) + 8 * SPARE_NORMAL
    spare = select(code.load(flag, "i1"), code.load(flag + 8, "double"), literal("double", math.nan))
    code.clear(flag, 16)
    return Number(spare, float)


@primitive()
def keep_spare_normal(generator: Value, spare: Value) -> Value:
    flag = _stream(generator) + 8 * SPARE_NORMAL
    code.store(flag, 1)
    code.store(flag + 8, register(spare))
    return NONE


def either(name: str) -> tuple[Any, Any]:
    return getattr(Generator, name), getattr(RandomState, name)


def sized(one: Any, dtype: Any, size: Any, *parameters: Any) -> Any:
    """`one` draw as a Python number, or an array of them over the parameters' entries."""
    drawn = entrywise(one, dtype, *parameters, shape=size)
    return drawn if isinstance(drawn, np.ndarray) else drawn.item()


# Whole numbers


def _up_to(self: Any, most: int) -> Any:
    """From 0 to `most`. `RandomState` masks and rejects, where `Generator` has Lemire's method."""
    if isinstance(self, RandomState):
        return draw(self, "interval", int, most)
    return draw(self, "bounded_uint64", int, 0, most, 0, 0)


@written_as(Generator.integers)
def _integers(
    self: Any, low: Any, high: Any = None, size: Any = None, dtype: Any = np.int64, endpoint: bool = False
) -> Any:
    low, high = (0, low) if high is None else (low, high)
    limits = np.iinfo(dtype)

    def width(least: Any, bound: Any) -> int:
        most = int(bound) - (not endpoint)
        assert limits.min <= int(least) <= most and (limits.bits == 64 or most <= limits.max)
        return most - int(least)

    if limits.bits >= 32:
        drawn = entrywise(lambda a, b: int(a) + _up_to(self, width(a, b)), dtype, low, high, shape=size)
        return int(drawn) if dtype is int and np.ndim(drawn) == 0 and size is None else drawn
    made, is_masked = np.empty(() if size is None else size, dtype), int(isinstance(self, RandomState))
    name = "bounded_uint8_fill" if limits.bits == 8 else "bounded_uint16_fill"  # Several share one draw.
    draw(self, name, None, int(low) % 2**limits.bits, width(low, high), made.size, is_masked, made)
    return made[()] if size is None else made


written_as(RandomState.randint)(
    lambda self, low, high=None, size=None, dtype=int: _integers(self, low, high, size, dtype)
)

# Shuffles and choices


@written_as(*either("shuffle"))
def _shuffle(self: Any, x: Any) -> None:
    for k in range(len(x) - 1, 0, -1):
        other = draw(self, "interval", int, k)
        x[k], x[other] = x[other], x[k].copy() if isinstance(x, np.ndarray) and x.ndim > 1 else x[k]


@written_as(*either("permutation"))
def _permutation(self: Any, x: Any) -> Any:
    made = np.array(x) if np.ndim(x) else np.arange(operator.index(x))
    self.shuffle(made)
    return made


@written_as(*either("choice"))
def _choice(self: Any, a: Any, size: Any = None, replace: bool = True, p: Any = None) -> Any:
    is_count = not isinstance(a, list | tuple | range) and np.ndim(a) == 0
    count = operator.index(a) if is_count else len(a)
    assert count > 0
    if p is not None:
        chances = np.array(p, float)
        tolerance = 3e-4 if isinstance(p, np.ndarray) and p.dtype == np.float32 else 1.4e-8
        assert chances.shape == (count,) and chances.min() >= 0 and abs(chances.sum() - 1) < tolerance
    if replace:
        chosen = sized(lambda: _up_to(self, count - 1), int, size) if p is None else _by_chance(self, chances, size)
    else:
        chosen = np.empty(() if size is None else size, int)
        assert chosen.size <= count
        if p is not None:
            _distinct_by_chance(self, chances, chosen.ravel())
        elif isinstance(self, RandomState):
            chosen.ravel()[:] = self.permutation(count)[: chosen.size]
        else:
            _floyd(self, count, chosen.ravel())
    chosen = int(chosen) if size is None else chosen
    if is_count:
        return chosen
    if size is None and not isinstance(a, np.ndarray) and not _is_numeric(a[0]):  # Texts, or objects of any kind.
        assert not _is_numeric(a[chosen])
        return a[chosen]
    items = np.asarray(a)
    assert items.ndim == 1 or isinstance(self, Generator)
    return items[chosen].copy() if items.ndim > 1 else items[chosen]


def _is_numeric(item: Any) -> bool:
    return isinstance(item, int | float | np.number | np.bool_ | list | tuple | np.ndarray)


def _by_chance(self: Any, chances: Any, size: Any) -> Any:
    cumulative = chances.cumsum()
    cumulative /= cumulative[-1]
    return cumulative.searchsorted(self.random(size), "right")


def _distinct_by_chance(self: Any, chances: Any, chosen: Any) -> None:
    """As many are drawn as are lacking, and those that are new are kept."""
    assert np.count_nonzero(chances) >= len(chosen)
    found = 0
    while found < len(chosen):
        for place in _by_chance(self, chances, len(chosen) - found):
            if chances[place]:
                chosen[found], chances[place], found = place, 0, found + 1


def _floyd(self: Any, count: int, chosen: Any) -> None:
    assert count <= MOST_FOR_FLOYD or len(chosen) <= count // 50
    for k in range(len(chosen)):
        drawn = _up_to(self, most := count - len(chosen) + k)
        chosen[k] = most if np.isin(drawn, chosen[:k]) else drawn
    for k in range(len(chosen) - 1, 0, -1):
        other = _up_to(self, k)
        chosen[k], chosen[other] = chosen[other], chosen[k]


# Python's own generator. Its other methods are plain Python on top of these.

written_as(random.Random.random)(lambda self: draw(self, "standard_uniform", float))


@written_as(random.Random.getrandbits)
def _random_bits(self: Any, bits: int) -> Any:
    assert 0 <= bits < 64
    if bits > 32:
        return _next_uint32(self) | _next_uint32(self) >> (64 - bits) << 32
    return _next_uint32(self) >> (32 - bits) if bits else 0


@written_as(random.Random.gauss)
def _gauss(self: Any, mu: Any = 0.0, sigma: Any = 1.0) -> Any:
    if math.isnan(drawn := take_spare_normal(self)):
        angle, radius = self.random() * math.tau, math.sqrt(-2 * math.log(1 - self.random()))
        drawn = math.cos(angle) * radius
        keep_spare_normal(self, math.sin(angle) * radius)
    return mu + drawn * sigma


@written_as(random.Random.choices)
def _choices(self: Any, population: Any, weights: Any = None, *, cum_weights: Any = None, k: int = 1) -> Any:
    if weights is None and cum_weights is None:
        return [population[math.floor(self.random() * len(population))] for _ in range(k)]
    assert weights is None or cum_weights is None
    cumulative = np.array(cum_weights if weights is None else list(itertools.accumulate(weights)), float)
    assert cumulative.shape == (len(population),) and 0 < cumulative[-1] < math.inf
    return [population[cumulative[:-1].searchsorted(self.random() * cumulative[-1], "right")] for _ in range(k)]
