"""NumPy's distributions. `RandomState` keeps older methods for some, whose C functions it hides, so they are here."""

import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import Generator, RandomState

from upswing.compiler.env_frontend.emit.rules import call, constant, primitive, rule, written_as
from upswing.compiler.env_frontend.emit.values import NONE, Const, Value
from upswing.compiler.env_frontend.library.randomness import draw, either, keep_spare_normal, sized, take_spare_normal

BINOMIAL_WORDS = 20  # Of the set-up that NumPy's binomial keeps, which here starts empty each time.
SAME: Any = "the same C function as Generator's"

# The older methods


def _old_normal(self: Any) -> Any:
    """Marsaglia's polar method, which gives two at a time."""
    if not math.isnan(spare := take_spare_normal(self)):
        return spare
    while True:
        x, y = 2 * _unit(self) - 1, 2 * _unit(self) - 1
        if 0 < (square := x * x + y * y) < 1:
            factor = math.sqrt(-2 * math.log(square) / square)
            keep_spare_normal(self, factor * x)
            return factor * y


def _old_exponential(self: Any) -> float:
    return -math.log(1 - _unit(self))


def _old_gamma(self: Any, shape: float) -> Any:
    """By rejection: from a power law below a shape of 1, and by Marsaglia and Tsang's method above."""
    if shape == 0 or shape == 1:
        return _old_exponential(self) if shape else 0.0
    while shape < 1:
        chance, bound = _unit(self), _old_exponential(self)
        tail = 0.0 if chance <= 1 - shape else -math.log((1 - chance) / shape)
        drawn = (chance if chance <= 1 - shape else 1 - shape + shape * tail) ** (1 / shape)
        if drawn <= bound + tail:
            return drawn
    mode = shape - 1 / 3
    while True:
        normal = _old_normal(self)
        if (root := 1 + 1 / math.sqrt(9 * mode) * normal) > 0:
            cube, square, chance = root * root * root, normal * normal, _unit(self)
            if chance < 1 - 0.0331 * square * square or math.log(chance) < square / 2 + mode * (
                1 - cube + math.log(cube)
            ):
                return mode * cube


def _old_beta(self: Any, a: float, b: float) -> Any:
    """By Johnk's method where both are small."""
    if a > 1 or b > 1:
        x, y = _old_gamma(self, a), _old_gamma(self, b)
        return x / (x + y)
    while True:
        x, y = _unit(self) ** (1 / a), _unit(self) ** (1 / b)
        if x + y <= 1:
            return x / (x + y)


def _old_geometric(self: Any, p: float) -> Any:
    if p >= 1 / 3:
        return draw(self, "geometric_search", int, p)
    return math.ceil(math.log1p(-_unit(self)) / math.log(1 - p))


def _unit(self: Any) -> Any:
    return draw(self, "standard_uniform", float)


# Distributions of one number, whose parameters are real


def _distribution(name: str, is_valid: Callable[..., bool], older: Any = None, cls: type = float) -> None:
    """`is_valid` has the parameters' names and defaults. `older` is `RandomState`'s method, if that is covered."""
    signature = inspect.signature(is_valid)

    def apply(self: Value, *arguments: Value, **keywords: Value) -> Value:
        count = len(signature.parameters)
        (size,) = arguments[count:] or [keywords.pop("size", NONE)]
        given = signature.bind(*arguments[:count], **keywords).arguments
        parameters = [given.get(key) or Const(each.default) for key, each in signature.parameters.items()]
        method = older if issubclass(self.cls, RandomState) else SAME
        return call(_sample, self, *map(Const, (name, cls, is_valid, method)), size, *parameters)

    rule(*either(name)[: 2 if older else 1])(apply)


def _sample(self: Any, name: str, cls: type, is_valid: Any, method: Any, size: Any, *parameters: Any) -> Any:
    def one(*given: Any) -> Any:
        reals = [float(each) for each in given]
        assert is_valid(*reals) and math.isfinite(sum(reals))
        return draw(self, name, cls, *reals) if method is SAME else method(self, *reals)

    return sized(one, cls, size, *parameters)


def _is_scale(number: float) -> bool:
    """NumPy refuses -0.0 too."""
    return math.copysign(1, number) > 0


def _has_scale(loc: float = 0.0, scale: float = 1.0) -> bool:
    return _is_scale(scale)


_distribution("normal", _has_scale, lambda self, loc, scale: loc + scale * _old_normal(self))
_distribution("laplace", _has_scale, SAME)
_distribution("gumbel", _has_scale, SAME)
_distribution("logistic", _has_scale, SAME)
_distribution("triangular", lambda left, mode, right: left <= mode <= right and left < right, SAME)
_distribution(
    "lognormal",
    lambda mean=0.0, sigma=1.0: _is_scale(sigma),
    lambda self, mean, sigma: math.exp(mean + sigma * _old_normal(self)),
)
_distribution("exponential", lambda scale=1.0: _is_scale(scale), lambda self, scale: scale * _old_exponential(self))
_distribution(
    "rayleigh", lambda scale=1.0: _is_scale(scale), lambda self, scale: scale * math.sqrt(2 * _old_exponential(self))
)
_distribution(
    "gamma",
    lambda shape, scale=1.0: _is_scale(shape) and _is_scale(scale),
    lambda self, shape, scale: scale * _old_gamma(self, shape),
)
_distribution("standard_gamma", lambda shape: _is_scale(shape), _old_gamma)
_distribution("chisquare", lambda df: df > 0, lambda self, df: 2 * _old_gamma(self, df / 2))
_distribution("beta", lambda a, b: a > 0 and b > 0, _old_beta)
_distribution("weibull", lambda a: a > 0, lambda self, a: _old_exponential(self) ** (1 / a))
_distribution("pareto", lambda a: a > 0, lambda self, a: math.exp(_old_exponential(self) / a) - 1)
_distribution("power", lambda a: a > 0, lambda self, a: (1 - math.exp(-_old_exponential(self))) ** (1 / a))
_distribution(
    "standard_t",
    lambda df: df > 0,
    lambda self, df: math.sqrt(df / 2) * _old_normal(self) / math.sqrt(_old_gamma(self, df / 2)),
)
_distribution("standard_cauchy", lambda: True, lambda self: _old_normal(self) / _old_normal(self))
_distribution("vonmises", lambda mu, kappa: _is_scale(kappa))
_distribution("wald", lambda mean, scale: mean > 0 and scale > 0)
_distribution("poisson", lambda lam=1.0: _is_scale(lam) and lam < 1e15, SAME, int)
_distribution("geometric", lambda p: 0 < p <= 1, _old_geometric, int)
_distribution("zipf", lambda a: a > 1, None, int)
_distribution(
    "negative_binomial",
    lambda n, p: 0 < n < 1e9 and 1e-6 < p <= 1,
    lambda self, n, p: draw(self, "poisson", int, (1 - p) / p * _old_gamma(self, n)),
    int,
)

# The standard ones, which `Generator` has in float32 too


def _standard(self: Any, name: str, size: Any, dtype: Any) -> Any:
    if np.dtype(dtype) == np.float64:
        return sized(lambda: draw(self, name, float), float, size)
    assert np.dtype(dtype) == np.float32
    return sized(lambda: draw(self, name + "_f", np.float32), np.float32, size)


written_as(Generator.random)(lambda self, size=None, dtype=float: _standard(self, "standard_uniform", size, dtype))
written_as(Generator.standard_normal)(
    lambda self, size=None, dtype=float: _standard(self, "standard_normal", size, dtype)
)
written_as(*either("standard_exponential"))(lambda self, size=None: self.exponential(size=size))
written_as(RandomState.random, RandomState.random_sample)(
    lambda self, size=None: sized(lambda: _unit(self), float, size)
)
written_as(RandomState.standard_normal)(lambda self, size=None: sized(lambda: _old_normal(self), float, size))
written_as(RandomState.randn)(lambda self, *shape: self.standard_normal(shape or None))
written_as(np.random.sample, np.random.ranf)(lambda size=None: np.random.random(size))
written_as(RandomState.rand)(lambda self, *shape: self.random(shape or None))

# The others


@written_as(*either("uniform"))
def _uniform(self: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    def one(least: Any, most: Any) -> Any:
        width = float(most) - float(least)
        assert math.isfinite(width) and (isinstance(self, RandomState) or _is_scale(width))
        return draw(self, "uniform", float, float(least), width)

    return sized(one, float, size, low, high)


@written_as(*either("binomial"))
def _binomial(self: Any, n: Any, p: Any, size: Any = None) -> Any:
    def one(trials: Any, chance: Any) -> Any:
        assert trials >= 0 and 0 <= chance <= 1 and not isinstance(trials, np.floating | np.uint64)
        if isinstance(self, RandomState) and (int(trials) == 0 or chance == 0):
            _unit(self)  # The older method draws even where the answer is certain.
        return draw(self, "binomial", int, float(chance), int(trials), np.zeros(BINOMIAL_WORDS))

    return sized(one, int, size, n, p)


def _rows(size: Any, length: int, dtype: Any) -> Any:
    """Room for `size` vectors."""
    return np.zeros((*(() if size is None else size if np.ndim(size) else (size,)), length), dtype)


@written_as(*either("multinomial"))
def _multinomial(self: Any, n: int, pvals: Any, size: Any = None) -> Any:
    chances = np.array(pvals, float)
    assert n >= 0 and chances.ndim == 1 and 0 <= chances.min() <= chances.max() <= 1 and chances[:-1].sum() < 1 + 1e-13
    made = _rows(size, len(chances), int)
    for counts in made.reshape(-1, len(chances)):
        draw(self, "multinomial", None, operator.index(n), counts, chances, len(chances), np.zeros(BINOMIAL_WORDS))
    return made


@written_as(*either("dirichlet"))
def _dirichlet(self: Any, alpha: Any, size: Any = None) -> Any:
    alpha = np.asarray(alpha, float)
    assert alpha.ndim == 1 and alpha.min() > 0 and alpha.max() >= 0.1  # Below that `Generator` breaks sticks.
    drawn = self.standard_gamma(alpha, _rows(size, len(alpha), float).shape)
    return drawn * (1 / drawn.sum(-1, keepdims=True))


@primitive()
def _square_root(covariance: Value) -> Value:
    """Only LAPACK knows the signs of its singular vectors, so the matrix must be a constant."""
    matrix = np.array(constant(covariance), float)
    left, sizes, _ = np.linalg.svd(matrix)
    np.testing.assert_allclose((left * sizes) @ left.T, matrix, atol=1e-9)
    return Const(tuple(map(tuple, ((left * np.sqrt(sizes)).T.tolist()))))


@written_as(*either("multivariate_normal"))
def _multivariate_normal(self: Any, mean: Any, cov: Any, size: Any = None) -> Any:
    root = _square_root(cov)
    assert np.shape(mean) == (len(root),)
    return self.standard_normal(_rows(size, len(root), float).shape) @ root + mean
