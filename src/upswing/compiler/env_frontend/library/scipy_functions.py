"""The commonest of SciPy's functions. They are named as texts, since SciPy need not be installed.

Its ufuncs, such as `expit`, are among NumPy's.
"""

import math
from typing import Any

import numpy as np
from numpy.random import Generator, RandomState

from upswing.compiler.env_frontend.emit.rules import primitive, written_as
from upswing.compiler.env_frontend.emit.values import Const, Record, Value
from upswing.compiler.env_frontend.library.numpy_arithmetic import PLAIN_UFUNCS, entrywise

STATS = "scipy.stats._distn_infrastructure"


def _placed(standard: Any, size: Any, loc: Any, scale: Any, *shapes: Any) -> Any:
    """Draws from a distribution in its standard form, moved and stretched."""
    assert np.all(np.greater(scale, 0))
    shape = np.shape(sum([np.zeros_like(each) for each in (loc, scale, *shapes)])) if size is None else size
    drawn = standard(*shapes, size=shape) * np.asarray(scale) + np.asarray(loc)
    assert size is None or np.size(drawn) == np.prod(size)
    return drawn


def _positive(number: Any) -> Any:
    assert np.all(np.greater(number, 0))
    return number


def _whole(number: Any) -> Any:
    assert np.asarray(number).dtype.kind == "i"
    return number


SAMPLERS: dict[str, Any] = {
    "norm": lambda rng, size, loc=0, scale=1: _placed(rng.standard_normal, size, loc, scale),
    "uniform": lambda rng, size, loc=0, scale=1: _placed(rng.random, size, loc, scale),
    "expon": lambda rng, size, loc=0, scale=1: _placed(rng.standard_exponential, size, loc, scale),
    "gamma": lambda rng, size, a, loc=0, scale=1: _placed(rng.standard_gamma, size, loc, scale, _positive(a)),
    "beta": lambda rng, size, a, b, loc=0, scale=1: _placed(rng.beta, size, loc, scale, a, b),
    "t": lambda rng, size, df, loc=0, scale=1: _placed(rng.standard_t, size, loc, scale, df),
    "poisson": lambda rng, size, mu, loc=0: _placed(rng.poisson, size, _whole(loc), 1, mu),
    "geom": lambda rng, size, p, loc=0: _placed(rng.geometric, size, _whole(loc), 1, p),
    "bernoulli": lambda rng, size, p, loc=0: _placed(rng.binomial, size, _whole(loc), 1, 1, p),
    "binom": lambda rng, size, n, p, loc=0: _placed(rng.binomial, size, _whole(loc), 1, _whole(n), p),
    "nbinom": lambda rng, size, n, p, loc=0: _placed(rng.negative_binomial, size, _whole(loc), 1, n, p),
    "randint": lambda rng, size, low, high: _placed(
        rng.integers if isinstance(rng, Generator) else rng.randint, size, 0, 1, _whole(low), _whole(high)
    ),
}


@primitive()
def _facts(distribution: Value) -> Value:
    """Its name, if it is one of SciPy's own, and the generator that it draws from by default."""
    cls = distribution.cls
    name = cls.__name__.removesuffix("_gen") if cls.__module__.startswith("scipy.") else None
    return Record((Const(name), Const(distribution.value.random_state)))


@written_as(f"{STATS}.rv_generic.rvs", f"{STATS}.rv_discrete.rvs")
def _sample(self: Any, *arguments: Any, size: Any = None, random_state: Any = None, **keywords: Any) -> Any:
    name, own = _facts(self)
    assert isinstance(random_state, Generator | RandomState | None)
    drawn = SAMPLERS[name](own if random_state is None else random_state, size, *arguments, **keywords)
    return int(drawn) if np.ndim(drawn) == 0 and drawn.dtype.kind == "i" else drawn


def _standard_score(distribution: Any, x: Any, loc: Any, scale: Any) -> Any:
    assert _facts(distribution)[0] == "norm"
    return np.asarray((np.asarray(x) - np.asarray(loc)) / np.asarray(_positive(scale)), float)


@written_as(f"{STATS}.rv_continuous.cdf")
def _normal_cdf(self: Any, x: Any, loc: Any = 0, scale: Any = 1) -> Any:
    return entrywise(PLAIN_UFUNCS["ndtr"], float, _standard_score(self, x, loc, scale))


@written_as(f"{STATS}.rv_continuous.pdf")
def _normal_pdf(self: Any, x: Any, loc: Any = 0, scale: Any = 1) -> Any:
    return np.exp(-(_standard_score(self, x, loc, scale) ** 2) / 2) / math.sqrt(math.tau) / scale


@written_as("scipy.special._logsumexp.softmax")
def _softmax(x: Any, axis: Any = None) -> Any:
    weights = np.exp(x - np.max(x, axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def _difference(u: Any, v: Any) -> Any:
    difference = np.subtract(u, v)
    assert np.ndim(u) == np.ndim(v) == 1 and np.isfinite(difference).all() and difference.dtype != np.float32
    return difference


@written_as("scipy.spatial.distance.euclidean")
def _euclidean(u: Any, v: Any) -> Any:
    distance = np.linalg.norm(difference := _difference(u, v))
    return float(distance) if difference.dtype.kind == "f" else distance


written_as("scipy.spatial.distance.cityblock")(lambda u, v: np.abs(_difference(u, v)).sum())


@written_as("scipy.signal._signaltools.convolve2d")
def _convolve_2d(in1: Any, in2: Any, mode: str = "full") -> Any:
    """As board games look for lines."""
    a, kernel = np.asarray(in1), np.asarray(in2)
    (rows, columns), (height, width) = a.shape, kernel.shape
    assert mode in ("full", "same") or (mode == "valid" and rows >= height and columns >= width)
    made = np.zeros((rows + height - 1, columns + width - 1), np.result_type(a, kernel))
    for (y, x), weight in np.ndenumerate(kernel):
        made[y : y + rows, x : x + columns] += weight * a
    if mode == "valid":
        return made[height - 1 : rows, width - 1 : columns].copy()
    return made if mode == "full" else made[(height - 1) // 2 :, (width - 1) // 2 :][:rows, :columns].copy()
