"""Random numbers that are the very ones that Python would have drawn.

Compiled code calls NumPy's own C functions on the generator's own state. What NumPy does around those, such as the
order of the draws in `choice`, is written again here, and so are the older methods of `RandomState`, which it hides.
"""

import ctypes
import functools
import math
import random
from typing import Any

import numpy as np
from numpy.random import Generator, RandomState

from upswing.compiler.env_frontend import objects
from upswing.compiler.env_frontend.heap import SPARE_NORMAL
from upswing.compiler.env_frontend.ir import Int, Local, code
from upswing.compiler.env_frontend.rules import primitive, written_as
from upswing.compiler.env_frontend.scalars import FLOAT, converted, number_from
from upswing.compiler.env_frontend.values import DTYPES, NONE, Array, Const, Number, Value, llvm_type
from upswing.compiler.env_frontend.walk import walk

NEXT_UINT32 = 16  # In a `bitgen_t`, whose first word is its state.
BINOMIAL_WORDS = 20  # Of the set-up that NumPy's binomial keeps, which here starts empty each time.


@functools.cache
def _address_of(name: str) -> int:
    return ctypes.cast(getattr(ctypes.CDLL(np.random._generator.__file__), name), ctypes.c_void_p).value or 0


def _stream(generator: Value) -> Int:
    if not isinstance(generator, Const):
        return code.load(generator.address)
    words = walk.constants.streams.of(generator.value).words
    return code.link(("stream", id(generator.value)), lambda: objects.address_of(words))


@primitive()
def _draw(generator: Value, name: Value, result: Value, *parameters: Value) -> Value:
    """Call `random_NAME`. Each parameter is a Python float or int, as the function takes it, or an array to fill."""
    function = f"random_{name.value}"
    address = _address_of(function)
    given = [each.data if isinstance(each, Array) else converted(each, DTYPES[each.cls]) for each in parameters]
    if function == "random_binomial":
        given.append((setup := Local(count=BINOMIAL_WORDS)).address)
        code.clear(setup.address, 8 * BINOMIAL_WORDS)
    kind = "void" if result.value is None else llvm_type(DTYPES[result.value])
    drawn = code.call(kind, code.link(function, lambda: address), code.load(_stream(generator)), *given)
    return NONE if result.value is None else Number(drawn, result.value)


@primitive()
def _next_uint32(generator: Value) -> Value:
    bits = code.load(_stream(generator))
    return Number(code.convert("zext", code.call("i32", code.load(bits + NEXT_UINT32), code.load(bits)), "i64"), int)


@primitive()
def _spare_normal(generator: Value) -> Value:
    """Take it, or NaN if there is none."""
    flag = _stream(generator) + 8 * SPARE_NORMAL
    spare = code.value(
        "double",
        f"select i1 {code.load(flag, 'i1')}, double {code.load(flag + 8, 'double')}, double 0x7FF8000000000000",
    )
    code.store(flag, 0)
    return Number(spare, float)


@primitive()
def _keep_normal(generator: Value, spare: Value) -> Value:
    flag = _stream(generator) + 8 * SPARE_NORMAL
    code.store(flag, 1)
    code.store(flag + 8, converted(number_from(spare), FLOAT))
    return NONE


def _sized(draw: Any, dtype: Any, size: Any, *parameters: Any) -> Any:
    """One draw, or an array of them over the parameters' entries."""
    if size is None and all(np.ndim(parameter) == 0 for parameter in parameters):
        return draw(*parameters)
    shape = size if size is not None else np.shape(sum(np.asarray(parameter) != 0 for parameter in parameters))
    made = np.empty(shape, dtype)
    flat = made.reshape(made.size)
    columns = [each if np.ndim(each) == 0 else np.broadcast_to(each, made.shape).ravel() for each in parameters]
    for k in range(len(flat)):
        flat[k] = draw(*[each if np.ndim(each) == 0 else each[k] for each in columns])
    return made


def _reals(generator: Any, name: str, cls: Any, size: Any, is_valid: Any, *parameters: Any) -> Any:
    """From a distribution whose parameters are real numbers."""

    def draw(*own: Any) -> Any:
        assert is_valid(*own) and all(math.isfinite(each) for each in own)
        return _draw(generator, name, cls, *[float(each) for each in own])

    return _sized(draw, cls, size, *parameters)


def _standard(generator: Any, name: str, size: Any, dtype: Any) -> Any:
    if np.dtype(dtype) == np.float64:
        return _sized(lambda: _draw(generator, name, float), float, size)
    return _sized(lambda: float(_draw(generator, name + "_f", np.float32)), np.float32, size)


def _has_spread(_: float, scale: float) -> bool:
    return scale >= 0


def _either(name: str) -> tuple[Any, Any]:
    return getattr(Generator, name), getattr(RandomState, name)


# Real numbers


@written_as(*_either("random"), RandomState.random_sample, random.Random.random)
def _random(self: Any, size: Any = None, dtype: Any = np.float64) -> Any:
    return _standard(self, "standard_uniform", size, dtype)


@written_as(*_either("uniform"))
def _uniform(self: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    def draw(least: Any, most: Any) -> Any:
        width = float(most) - float(least)
        assert math.isfinite(width) and (width >= 0 or isinstance(self, RandomState))
        return _draw(self, "uniform", float, float(least), width)

    return _sized(draw, float, size, low, high)


@written_as(Generator.standard_normal)
def _standard_normal(self: Any, size: Any = None, dtype: Any = np.float64) -> Any:
    return _standard(self, "standard_normal", size, dtype)


@written_as(Generator.normal)
def _normal(self: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    return _reals(self, "normal", float, size, _has_spread, loc, scale)


@written_as(Generator.lognormal)
def _lognormal(self: Any, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
    return _reals(self, "lognormal", float, size, _has_spread, mean, sigma)


@written_as(*_either("laplace"))
def _laplace(self: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    return _reals(self, "laplace", float, size, _has_spread, loc, scale)


@written_as(*_either("gumbel"))
def _gumbel(self: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    return _reals(self, "gumbel", float, size, _has_spread, loc, scale)


@written_as(*_either("logistic"))
def _logistic(self: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    return _reals(self, "logistic", float, size, _has_spread, loc, scale)


@written_as(*_either("triangular"))
def _triangular(self: Any, left: Any, mode: Any, right: Any, size: Any = None) -> Any:
    return _reals(self, "triangular", float, size, lambda a, b, c: a <= b <= c and a < c, left, mode, right)


@written_as(Generator.exponential)
def _exponential(self: Any, scale: Any = 1.0, size: Any = None) -> Any:
    return _reals(self, "exponential", float, size, lambda scale: scale >= 0, scale)


@written_as(Generator.gamma)
def _gamma(self: Any, shape: Any, scale: Any = 1.0, size: Any = None) -> Any:
    return _reals(self, "gamma", float, size, lambda a, b: a >= 0 and b >= 0, shape, scale)


@written_as(Generator.beta)
def _beta(self: Any, a: Any, b: Any, size: Any = None) -> Any:
    return _reals(self, "beta", float, size, lambda a, b: a > 0 and b > 0, a, b)


@written_as(Generator.weibull)
def _weibull(self: Any, a: Any, size: Any = None) -> Any:
    return _reals(self, "weibull", float, size, lambda a: a >= 0, a)


@written_as(Generator.pareto)
def _pareto(self: Any, a: Any, size: Any = None) -> Any:
    return _reals(self, "pareto", float, size, lambda a: a > 0, a)


@written_as(Generator.standard_t)
def _standard_t(self: Any, df: Any, size: Any = None) -> Any:
    return _reals(self, "standard_t", float, size, lambda df: df > 0, df)


@written_as(Generator.dirichlet)
def _dirichlet(self: Any, alpha: Any) -> Any:
    assert np.max(alpha) >= 0.1  # Below that NumPy breaks sticks instead.
    drawn = self.gamma(np.asarray(alpha, float))
    return drawn * (1 / drawn.sum())


def _polar_normal(self: Any) -> float:
    """Marsaglia's polar method, which gives two at a time."""
    if not math.isnan(spare := _spare_normal(self)):
        return float(spare)
    while True:
        x, y = 2 * self.random() - 1, 2 * self.random() - 1
        if 0 < (square := x * x + y * y) < 1:
            factor = math.sqrt(-2 * math.log(square) / square)
            _keep_normal(self, factor * x)
            return float(factor * y)


@written_as(RandomState.normal)
def _old_normal(self: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    assert np.all(np.greater_equal(scale, 0))
    return _sized(lambda mean, spread: float(mean) + float(spread) * _polar_normal(self), float, size, loc, scale)


@written_as(RandomState.exponential)
def _old_exponential(self: Any, scale: Any = 1.0, size: Any = None) -> Any:
    assert np.all(np.greater_equal(scale, 0))
    return _sized(lambda mean: float(mean) * -math.log(1 - self.random()), float, size, scale)


@written_as(RandomState.lognormal)
def _old_lognormal(self: Any, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
    return _sized(lambda a, b: math.exp(self.normal(a, b)), float, size, mean, sigma)


written_as(RandomState.standard_normal)(lambda self, size=None: self.normal(size=size))
written_as(RandomState.randn)(lambda self, *shape: self.normal(size=shape or None))
written_as(RandomState.rand)(lambda self, *shape: self.random(shape or None))

# Whole numbers


@written_as(*_either("poisson"))
def _poisson(self: Any, lam: Any = 1.0, size: Any = None) -> Any:
    return _reals(self, "poisson", int, size, lambda lam: 0 <= lam < 1e15, lam)


@written_as(Generator.geometric)
def _geometric(self: Any, p: Any, size: Any = None) -> Any:
    return _reals(self, "geometric", int, size, lambda p: 0 < p <= 1, p)


@written_as(Generator.negative_binomial)
def _negative_binomial(self: Any, n: Any, p: Any, size: Any = None) -> Any:
    return _reals(self, "negative_binomial", int, size, lambda n, p: 0 < n < 1e9 and 1e-6 < p <= 1, n, p)


@written_as(*_either("binomial"))
def _binomial(self: Any, n: Any, p: Any, size: Any = None) -> Any:
    def draw(trials: Any, chance: Any) -> Any:
        assert trials >= 0 and 0 <= chance <= 1 and not isinstance(trials, np.floating)
        if isinstance(self, RandomState) and (trials == 0 or chance == 0):
            self.random()  # The older method draws even where the answer is certain.
        return _draw(self, "binomial", int, float(chance), int(trials))

    return _sized(draw, int, size, n, p)


@written_as(Generator.multinomial)
def _multinomial(self: Any, n: int, pvals: Any) -> Any:
    chances = np.asarray(pvals, float)
    assert chances.ndim == 1 and chances.min() >= 0 and chances[:-1].sum() <= 1
    counts, rest = np.zeros(len(chances), int), 1.0
    for k in range(len(chances) - 1):
        counts[k] = _draw(self, "binomial", int, float(chances[k] / rest), int(n))
        n, rest = n - int(counts[k]), rest - float(chances[k])
        if n <= 0:
            break
    counts[-1] += n
    return counts


def _up_to(self: Any, most: int) -> int:
    """From 0 to `most`. `RandomState` masks and rejects, where `Generator` has Lemire's method."""
    if isinstance(self, RandomState):
        return int(_draw(self, "interval", int, most))
    return int(_draw(self, "bounded_uint64", int, 0, most, 0, 0))


@written_as(Generator.integers, RandomState.randint)
def _integers(self: Any, low: Any, high: Any = None, size: Any = None, dtype: Any = int, endpoint: bool = False) -> Any:
    def draw(least: Any, bound: Any) -> Any:
        width = int(bound) - int(least) - (not endpoint)
        assert width >= 0
        drawn = int(least) + _up_to(self, width)
        return drawn if dtype is int and isinstance(self, RandomState) else np.dtype(dtype).type(drawn)

    low, high = (0, low) if high is None else (low, high)
    if (width := np.dtype(dtype).itemsize) >= 4:
        return _sized(draw, dtype, size, low, high)
    made, span = np.empty(() if size is None else size, dtype), int(high) - int(low) - (not endpoint)
    assert span >= 0 and made.dtype.kind != "b" and np.iinfo(dtype).min <= low <= low + span <= np.iinfo(dtype).max
    name, is_masked = f"bounded_uint{8 * width}_fill", int(isinstance(self, RandomState))  # Several share one draw.
    _draw(self, name, None, int(low) % 256**width, span, made.size, is_masked, made)
    return made[()] if size is None else made


@written_as(*_either("shuffle"))
def _shuffle(self: Any, x: Any) -> None:
    for k in range(len(x) - 1, 0, -1):
        other = _draw(self, "interval", int, k)
        if isinstance(x, np.ndarray) and x.ndim > 1:
            x[[k, other]] = x[[other, k]]
        else:
            x[k], x[other] = x[other], x[k]


@written_as(*_either("permutation"))
def _permutation(self: Any, x: Any) -> Any:
    made = np.arange(x) if np.ndim(x) == 0 else np.array(x)
    self.shuffle(made)
    return made


@written_as(*_either("choice"))
def _choice(self: Any, a: Any, size: Any = None, replace: bool = True, p: Any = None) -> Any:
    is_count = not isinstance(a, list | tuple | range) and np.ndim(a) == 0
    count = int(a) if is_count else len(a)
    assert count > 0
    if p is not None:
        chances = np.asarray(p, float)
        assert (replace or size is None) and chances.shape == (count,) and chances.min() >= 0
        assert abs(chances.sum() - 1) < (1e-8 if np.asarray(p).dtype == float else 1e-4)
        cumulative = chances.cumsum()
        chosen = np.searchsorted(cumulative / cumulative[-1], self.random(size), "right")
    elif replace:
        chosen = _sized(lambda: _up_to(self, count - 1), int, size)
    else:
        chosen = np.empty(() if size is None else size, int)
        assert chosen.size <= count <= 10_000
        flat = chosen.reshape(chosen.size)
        flat[:] = (
            self.permutation(count)[: len(flat)] if isinstance(self, RandomState) else _floyd(self, count, len(flat))
        )
    if size is not None:
        return chosen if is_count else np.asarray(a)[chosen]
    if is_count:
        return int(chosen)
    return np.asarray(a)[int(chosen)] if _holds_numbers(a) else a[int(chosen)]


def _floyd(self: Any, count: int, size: int) -> Any:
    chosen = np.empty(size, int)
    for k in range(size):
        drawn = _up_to(self, count - size + k)
        chosen[k] = count - size + k if drawn in chosen[:k] else drawn
    for k in range(size - 1, 0, -1):
        other = _up_to(self, k)
        chosen[k], chosen[other] = chosen[other], chosen[k]
    return chosen


def _holds_numbers(items: Any) -> bool:
    return isinstance(items, np.ndarray) or isinstance(items[0], int | float | np.generic | list | tuple | np.ndarray)


# Python's own generator. Its other methods are plain Python on top of these.


@written_as(random.Random.getrandbits)
def _random_bits(self: Any, bits: int) -> int:
    assert 0 < bits <= 32
    return int(_next_uint32(self) >> (32 - bits))


@written_as(random.Random.gauss)
def _gauss(self: Any, mu: Any = 0.0, sigma: Any = 1.0) -> Any:
    if math.isnan(drawn := _spare_normal(self)):
        angle, radius = self.random() * math.tau, math.sqrt(-2 * math.log(1 - self.random()))
        drawn = math.cos(angle) * radius
        _keep_normal(self, math.sin(angle) * radius)
    return mu + drawn * sigma


@written_as(random.Random.choices)
def _choices(self: Any, population: Any, weights: Any = None, *, k: int = 1) -> Any:
    if weights is None:
        return [population[math.floor(self.random() * len(population))] for _ in range(k)]
    cumulative = np.cumsum(np.asarray(weights, float))
    assert len(cumulative) == len(population) and 0 < cumulative[-1] < math.inf
    places = [np.searchsorted(cumulative[:-1], self.random() * cumulative[-1], "right") for _ in range(k)]
    return [population[place] for place in places]
