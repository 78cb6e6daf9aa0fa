"""Each draw gives the generator's own numbers, and leaves it in the same state."""

import enum
import random

import numpy as np
import pytest
from gymnasium import spaces

from tests.compiler.env_frontend.expressions import Table
from tests.compiler.env_frontend.twins import Base, agree

Suit = enum.Enum("Suit", "clubs hearts spades")
OF_BOTH = """
    rng.random(), rng.random(n), rng.random((2, n)), rng.standard_normal()
    rng.standard_normal(size=3), rng.standard_exponential(2)
    rng.uniform(), rng.uniform(r, r + 1), rng.uniform(-1, 1, size=(n,))
    rng.uniform(v, v + 1), rng.uniform(high=abs(v4), size=(2, 5))
    rng.uniform(x, y)
    rng.normal(), rng.normal(r, u), rng.normal(scale=u, size=n), rng.normal(v, abs(m))
    rng.normal([r, s]), rng.normal(np.array(r)), rng.normal(size=())
    ?rng.normal(x, y)
    !rng.normal(v, 1, 3)
    rng.lognormal(u, u), rng.laplace(r), rng.gumbel(), rng.logistic(k, n)
    rng.triangular(0, u, 1), rng.exponential(n, 2), rng.rayleigh(u)
    rng.gamma(u * 3, 2, 9), rng.standard_gamma(counts), rng.chisquare(n)
    rng.beta(u * 2, u, 9), rng.standard_t(n), rng.standard_cauchy()
    ~rng.weibull(u), rng.pareto(n), rng.power(u)
    rng.beta(k, l)
    rng.poisson(), rng.poisson(counts * 9), rng.poisson(lam=u, size=2)
    rng.geometric(u, 9), rng.negative_binomial(n, u, 3)
    rng.poisson(k)
    rng.binomial(n, u), rng.binomial(counts * 99, u), rng.binomial(k + 4, t)
    rng.binomial(1, p=0.5, size=4), rng.binomial(n * 1.0, u)
    rng.binomial(k, r)
    rng.multinomial(n * 9, [u, 0, 1 - u]), rng.multinomial(n, abs(v) / abs(v).sum(), 2)
    ~rng.dirichlet(counts + u + 0.1), rng.dirichlet([n, 1], size=2)
    ~rng.multivariate_normal(v[:2], [[2, 0.5], [0.5, 1]]), rng.multivariate_normal([r, s], ((1, 0), (0, 1)), n)
    rng.shuffle(v); rng.shuffle(m); rng.shuffle(floats); rng.shuffle(rows); v
    rng.permutation(n + 2), rng.permutation(grid), rng.permutation(floats)
    rng.choice(n), rng.choice(v), rng.choice([k, r]), rng.choice(5, n)
    rng.choice(ints, (2, 2)), rng.choice(range(n)), rng.choice(np.int64(n))
    rng.choice(["up", "down"]), rng.choice(list(Suit)) is Suit.clubs, rng.choice([t, b])
    rng.choice(wholes)
    rng.choice(k)
    rng.choice(2, p=[u, 1 - u]), rng.choice(v, 3, p=abs(v4) / abs(v4).sum()), rng.choice([k, l], p=(t, not t))
    rng.choice(2, p=[u, 0.5 if t else 1 - u])
    rng.choice(9, n, replace=False), rng.choice(v, 5, False)
    rng.choice(n, replace=False), rng.choice(ints, (2, 2), replace=False)
    rng.choice(n, 2, replace=False)
    rng.choice(5, n, replace=False, p=counts / counts.sum()), rng.choice(v3, replace=False, p=[u, 0, 1 - u])
"""
GENERATOR = """
    new.integers(n), new.integers(k, 5), new.integers(0, n, 4, endpoint=True)
    new.integers(counts + 1), new.integers(ints, 9, (2, 5))
    new.integers(n, dtype=int), new.integers(k, 9, dtype=np.int32)
    new.integers(k, 9, 7, np.int8), new.integers(n, dtype=np.uint16)
    ?new.integers(i, j)
    new.integers(k * 50, 200, dtype=np.uint8)
    new.integers(n * 2**30, dtype=np.int32)
    new.random(dtype=np.float32), new.random(3, np.float32)
    new.standard_normal(n, dtype=np.float32), new.vonmises(r, u), new.wald(n, u), new.zipf(1 + n)
    new.choice(m), new.choice([(k, l), (l, n)]), new.choice(grid, 2, replace=False)
"""
RANDOM_STATE = """
    old.randint(n), old.randint(k, 5), old.randint(0, n, 4), old.randint(counts + 1)
    old.randint(k, 9, 7, np.int8), old.randint(n, dtype=np.int32)
    ?old.randint(i, j)
    old.rand(), old.rand(2, n), old.randn(), old.randn(n), old.random_sample(2)
    !old.choice(m)
"""
PYTHON = """
    own.random(), own.uniform(r, s), own.randint(k, 9), own.randrange(n)
    own.randrange(k, 20, n), own.getrandbits(n * 21), own.getrandbits(k + 4)
    ?own.randint(i, j)
    own.gauss(r, u), own.gauss(), own.gauss(), own.normalvariate(r, u)
    own.expovariate(u), own.triangular(0, n), own.lognormvariate(0, u)
    own.betavariate(u, n), own.gammavariate(u * 2, 1), own.paretovariate(n), own.weibullvariate(u, n)
    own.choice(floats), own.choice("abc"), own.choice([(k, l), (l, n)])
    own.shuffle(floats); own.sample(range(9), n), own.sample(floats + [r], 1), own.sample(range(100), n)
    own.choices([k, r, t], k=n), own.choices(v3, weights=[u, 0, n]), own.choices([k, l], cum_weights=[u, 1], k=2)
    own.choices([k, l], [k, t])
    own.choices(v, weights=abs(v4), k=3)
"""
TABLES = {
    "Generator": Table(OF_BOTH.replace("rng", "new").rstrip() + GENERATOR, Suit=Suit),
    "RandomState": Table(OF_BOTH.replace("rng", "old").rstrip() + RANDOM_STATE, Suit=Suit),
    "Random": Table(PYTHON),
}


@pytest.mark.parametrize(("name", "line"), [(name, line) for name, table in TABLES.items() for line in table.lines])
def test_a_draw_is_the_generators_own(name, line):
    TABLES[name].check(line)


class Gambler(Base):
    def act(self, action):
        old = np.random.rand(), np.random.randint(action + 1), np.random.randn(), np.random.sample(2)
        return old, np.random.choice([1, 2]), random.random(), random.randint(0, action), random.gauss(0, 1)


def test_envs_take_turns_with_the_global_generators():
    agree(Gambler, envs=3)


class Sampler(Base):
    def __init__(self):
        self.spaces = (
            spaces.Discrete(4, start=-1),
            spaces.Box(np.float32([-1, 0, -np.inf, -np.inf]), np.float32([1, np.inf, 2, np.inf])),
            spaces.Box(0, 5, (2, 3), np.int32),
            spaces.MultiDiscrete([3, 4]),
            spaces.MultiBinary(3),
        )
        for seed, space in enumerate(self.spaces):
            space.seed(seed)

    def act(self, action):
        samples = [space.sample() for space in self.spaces]
        masked = self.spaces[0].sample((np.arange(4) >= action).astype(np.int8))
        return tuple(samples), masked, [space.contains(samples[k] * action) for k, space in enumerate(self.spaces[:2])]


def test_spaces_are_sampled_and_asked_as_in_python():
    agree(Sampler)
