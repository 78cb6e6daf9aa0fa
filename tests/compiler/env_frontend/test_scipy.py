"""SciPy's functions, against SciPy."""

import pytest

from tests.compiler.env_frontend.expressions import Table

MODULES = {
    name.rpartition(".")[2]: pytest.importorskip(f"scipy.{name}")
    for name in ("stats", "special", "signal", "spatial.distance")
}
SCIPY = Table(
    """
    stats.norm.rvs(r, u, random_state=new), stats.norm.rvs(loc=v, random_state=old)
    stats.norm.rvs(size=n, random_state=old)
    stats.uniform.rvs(k, n, random_state=new), stats.expon.rvs(scale=u, size=2, random_state=old)
    stats.gamma.rvs(u, random_state=new), stats.beta.rvs(u, n, random_state=new), stats.t.rvs(n, random_state=new)
    stats.poisson.rvs(mu=n, random_state=old), stats.poisson.rvs(counts, 1, random_state=new)
    stats.binom.rvs(n, u, random_state=new), stats.bernoulli.rvs(u, size=3, random_state=old)
    stats.geom.rvs(u, random_state=new), stats.nbinom.rvs(n, u, random_state=new)
    stats.randint.rvs(k, 9, random_state=new), stats.randint.rvs(0, n, size=3, random_state=old)
    ?stats.norm.rvs(scale=k, random_state=new)
    !stats.cauchy.rvs(r, random_state=new)
    ~stats.norm.cdf(x), stats.norm.cdf(v4, r, n), stats.norm.pdf(r), stats.norm.pdf(v, scale=u)
    !stats.expon.cdf(r)
    ~special.expit(x), special.expit(v4), special.logit(r), special.logit(u), special.ndtr(x), special.erf(v)
    ~special.gammaln(u), special.gamma(n), special.xlogy(counts, u), special.softmax(m, axis=1), special.softmax([r, k])
    ~distance.euclidean(v, w), distance.euclidean((k, l), place), distance.cityblock(place, [k, l])
    signal.convolve2d(grid == 1, np.eye(2, dtype=np.uint8), "valid"), signal.convolve2d(grid, cube[0, :2, :2])
    ~signal.convolve2d(m, square[:2], mode="same")
    """,
    **MODULES,
)


@pytest.mark.parametrize("line", SCIPY.lines)
def test_a_function_gives_what_scipys_gives(line):
    SCIPY.check(line)
