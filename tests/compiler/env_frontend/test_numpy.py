"""NumPy's functions of arrays, against NumPy."""

import pytest

from tests.compiler.env_frontend.expressions import Table

ENTRYWISE = Table(
    """
    ~np.clip(odd, -1, 1), np.clip(v4, 0, np.inf), np.clip(m, v, w)
    ~ints.clip(min=0), np.clip(ints, a_min=None, a_max=r), np.clip(floats, 0, 1)
    np.clip(bytes1, 10, 200), np.clip(v4, [0] * 5, 1), np.clip(v, 1, -1), np.clip(ints, -1.5, 1.5), np.clip(grid, k, n)
    np.round(odd), np.round(v, 2), v4.round(1), np.round(ints), np.round(v * 100, -1), np.round([r, s])
    ?np.round(ints * 9, k)
    ~np.sign(odd), np.sign(ints), np.maximum(odd, v), np.minimum(ints, 0)
    ~np.exp(v4), np.sqrt(counts), np.tanh(floats), odd**0.5
    np.where(mask, v, w), np.where(m > 0, 1, 0), np.where(mask, v4, r)
    np.where(ints, grid, -1), np.where(mask, t, 2.0), np.where([t, b], [k, l], r)
    np.select([v > 1, v < -1], [v, w]), np.select([mask], [ints], r)
    np.nan_to_num(odd), np.nan_to_num(odd.astype(np.float32), nan=r, posinf=9, neginf=-9), np.nan_to_num(ints)
    np.isclose(odd, odd[::-1]), np.allclose(v, v + 1e-9), np.allclose(v, w)
    np.isclose(ints, v, atol=1), np.allclose(place, [k, l])
    np.array_equal(place, [k, l]), np.array_equal(odd, odd)
    np.array_equal(v, v3), np.array_equal(some, floats), np.array_equal(r, s)
    np.diff(v), np.diff(m, axis=0), np.diff(ints, 2), np.diff(mask), np.diff(bytes1), np.diff(floats)
    np.interp(r, [-1, 0, 3], v3), np.interp(m, np.sort(w), ints)
    np.interp(f4 > 0, (0, 1), (k, l)), np.interp(v, [0, 1], [2, 3], -1, 9)
    ?np.interp(x, [0, 1], [r, y])
    np.isposinf(odd), np.isneginf(x), np.reciprocal(v4)
    np.polyval(v3, r), np.polyval([k, l, 1], v4), np.polyval(ints, k)
    """
)
JOINING = Table(
    """
    np.concatenate([v, v3]), np.concatenate((v4, ints)), np.concatenate([m, grid], 1)
    np.concatenate((m, [v])), np.concatenate((m, v), None)
    np.concatenate([v4, [r]]), np.concatenate([[k], place], dtype=np.float32)
    np.concatenate([ints, []]), np.concatenate([ints, [mixed]])
    np.concatenate(rows), np.concatenate([some, floats]), np.concatenate(m), np.concatenate([cube, cube], axis=-1)
    ?np.concatenate([ints, wholes]), np.concatenate([place, numbers])
    !np.concatenate([v, m])
    !np.concatenate([m, square])
    !np.concatenate([v, r])
    !np.concatenate([v, w], dtype=int)
    np.concatenate([v3[:2], w3], out=v), np.stack([v, w, v], out=m)
    np.append(v, r), np.append(ints, [k, l]), np.append(v4, r)
    np.append(m, [v], axis=0), np.append(m, v), np.append(floats, r)
    np.stack([v, w]), np.stack((v, ints), axis=-1), np.stack(rows)
    np.stack([m, m], 1), np.stack([v, w], dtype=np.float32), np.stack([r, s])
    np.hstack([v, r, [k]]), np.hstack((m, square)), np.vstack([v, m])
    np.vstack(rows), np.column_stack([v3, m]), np.dstack([m, grid])
    np.r_[v4, r], np.r_[k, place, [l]], np.r_[m, m], np.c_[v, w], np.c_[m, v3]
    np.block([[square, m], [v3, v]]), np.block([r, v]), np.block([[r, k], [t, s]])
    a = [0, 0]; a[k % 2] = m; a[(k + 1) % 2] = m * 2; np.hstack(a), np.array(a)
    np.split(v, [1, 3]), np.split(m, 3), np.split(m, [k], axis=1), np.split(cube.ravel(), n)
    np.roll(v, k), np.roll(m, k), np.roll(m, -1, axis=1), np.roll(m, k, 0)
    np.roll(some, l), np.roll(m, (k, l), (0, 1)), np.roll(floats, 1)
    np.delete(v, k), np.delete(m, n - 1, 0), np.delete(v, [0, k])
    np.delete(v, np.where(mask)), np.delete(m, slice(1, 3), 1), np.delete(v, mask)
    np.insert(v, k, r), np.insert(ints, 0, r), np.insert(v, n, v3), np.insert(m, n, v, axis=0), np.insert(m, 0, r, 0)
    np.repeat(v, n), np.repeat(m, 2, axis=1), np.repeat(r, 3)
    v.repeat(counts), np.tile(v, n), np.tile(v3, (2, 2)), np.tile(m, 2)
    np.repeat(v, k), np.tile(v, k)
    np.tile(place, np.int8(n * 40)), np.repeat(v, np.int8(n * 40))
    !np.concatenate((grid, k), None)
    np.pad(v, n), np.pad(m, 1, constant_values=r)
    np.pad(grid, ((0, n), (2, 1)), "constant"), np.pad(some, (0, 5 - len(some)))
    np.pad(m, n, "edge"), np.pad(v3, (4, 1), mode="wrap")
    np.pad(v, k)
    """
)
REDUCTIONS = Table(
    """
    v.sum(), v4.sum(), ints.sum(), mask.sum(), bytes1.sum(), grid.sum()
    odd.sum(), some.sum(), np.sum(r), np.sum([t, b]), v.sum(dtype=np.float32)
    long.sum(), long[: k * 9].sum(), long.astype(np.float32).sum()
    long[::2].sum(), long[:36].reshape(3, 12).sum(1), long.mean()
    m.sum(0), m.sum(axis=-1), cube.sum((0, 2)), m.sum(1, keepdims=True)
    cube.sum(keepdims=True), np.sum(rows, 0), m[:0].sum(0), m.sum()
    np.sum(floats), np.sum(wholes), np.sum(numbers), np.prod(wholes), np.any(wholes), np.all(floats)
    !m.sum(2)
    !m.sum((0, 0))
    v.prod(), grid.prod(0), mask.all(), odd.any(), (m > 0).any(1), np.all(grid, axis=0), np.all(t), (some > 0).all()
    odd.max(), odd.min(), m.max(0), np.amin(grid, 1), mask.max()
    np.max([k, r]), cube.min((1, 2), keepdims=True), np.ptp(ints), np.max(k)
    np.max(some, initial=r), np.min(wholes, initial=k), m.sum(1, initial=r), np.max(m, axis=0, initial=0)
    some.max(), np.min(floats)
    np.add.reduce(m), np.maximum.reduce([v, w]), np.logical_or.reduce([mask, v > 0])
    np.maximum.accumulate(odd), np.bitwise_or.reduce(counts)
    np.cumsum(v), m.cumsum(), m.cumsum(1), np.cumsum(mask)
    grid.cumsum(0), np.cumprod(v4), np.cumsum(some), np.cumsum(floats)
    np.count_nonzero(odd), np.count_nonzero(grid, axis=1), np.count_nonzero(floats), np.trace(square), grid.trace(1)
    ~v.mean(), v4.mean(), ints.mean(), mask.mean(), m.mean(0)
    ~np.mean(cube, axis=(0, 1)), np.mean(floats), np.mean(rows, axis=0), np.mean(r)
    ~v.std(), v4.var(), np.std(ints), m.std(1), np.var(m, axis=0, ddof=1)
    ~np.std(floats), some.std(ddof=1), m.std(0, keepdims=True)
    ~np.average(v), np.average(v, weights=abs(w)), np.average(ints, weights=counts), np.average(v4, weights=counts + 1)
    np.median(v), np.median(ints[:4]), np.median(m, axis=0), np.median(v4[1:]), np.median(m), np.median(floats + [r])
    ~np.median(cube, axis=-1), np.percentile(v4, [10, n * 30]), np.inner(np.float64(r), m)
    ?np.median(odd), np.median(some)
    ~np.percentile(v, 25), np.quantile(m, u), np.percentile(ints, 90.0), np.percentile(v4, n * 30)
    ~np.nansum(odd), np.nanmean(odd), np.nanmax(odd), np.nanmin(odd), np.nanstd(v)
    np.bincount(counts), np.bincount(counts, minlength=7)
    np.bincount(counts, v), np.bincount(mask), np.bincount(bytes1 % 9)
    np.bincount(ints)
    np.apply_along_axis(lambda row: row[::2] * 2, 0, m), np.apply_along_axis(np.sum, 1, cube)
    """
)
SORTING = Table(
    """
    odd.argmax(), np.argmin(odd), ints.argmax(), mask.argmin(), grid.argmax()
    grid.argmax(0), np.argmin(cube, axis=1), np.argmax([r, s, k])
    some.argmax(), np.argmin(floats)
    np.sort(long), np.sort(m), np.sort(grid, axis=0), np.sort(m, None), np.sort(some), np.sort(mask), np.sort(floats)
    v.sort(); m.sort(axis=0); grid[1].sort(); v
    ?np.sort(odd)
    np.argsort(v), m.argsort(), np.argsort(-some), np.argsort(long, kind="stable"), np.argsort(grid, 0, stable=True)
    ?np.argsort(np.append(ints[:2], long[:2]))
    np.unique(grid), np.unique(ints, return_counts=True)
    np.unique(long, return_index=True), np.unique(some), len(np.unique(floats))
    np.searchsorted(np.sort(ints), k), np.searchsorted([0, 0.5, 1], m, side="right"), np.sort(v4).searchsorted(r)
    np.digitize(r, [-1, 0, 1]), np.digitize(ints, [0, 1, 2], right=True)
    ?np.digitize(x, v3)
    np.isin(grid, [1, k]), np.isin(k, ints), np.isin(odd, odd), np.isin(ints, place, invert=True), np.isin(v, floats)
    np.union1d(ints, place), np.setdiff1d(counts, ints), np.intersect1d(ints, counts)
    """
)
LINEAR_ALGEBRA = Table(
    """
    ~v @ w, m @ v, v3 @ m, square @ m, v4 @ v4, ints @ counts, grid @ grid.T
    ~mask @ mask, v4 @ ints, some @ some, m @ [1, 2, 3, 4, r]
    ~np.dot(v, w), m.dot(v), np.dot(r, v4), np.dot(k, l)
    ~np.dot([k, l], place), np.inner(m, m), np.vdot(m, m), np.dot(cube, v)
    ~cube @ m.T, square @ cube, cube @ ints
    !v @ v3
    !np.matmul(v, r)
    ~np.outer(v, v3), np.cross(v3, w3), np.cross([k, l, 1], v3), np.kron(grid, np.ones((2, 2), int))
    ~np.convolve(v, v3), np.convolve(v, w3[:2], "same")
    ~np.convolve(place, ints, mode="valid"), np.convolve(v3, long[:4], "same")
    ~np.linalg.norm(v), np.linalg.norm(v4), np.linalg.norm(place)
    ~np.linalg.norm(m), np.linalg.norm([r, s]), np.linalg.norm(some)
    ~np.linalg.norm(m, axis=1), np.linalg.norm(place, ord=1)
    ~np.linalg.norm(v, np.inf), np.linalg.norm(v, 3), np.linalg.norm(m, 2, -1, True)
    ~np.linalg.matrix_power(square, n + 1), np.linalg.matrix_power(grid[:, :3], 0)
    !np.linalg.norm(m, 2)
    ~np.linalg.solve(square, v3), np.linalg.solve(square, m), np.linalg.inv(square), np.linalg.det(square)
    ~np.linalg.inv(square.astype(np.float32)), np.linalg.det([[r, 1], [-20, s * s]]), np.linalg.cholesky(m @ m.T)
    ?~np.linalg.inv(grid[:2, :2]), np.linalg.det(grid[:, :3])
    np.linalg.cholesky(np.diag(v3 + 2))
    """
)


@pytest.mark.parametrize("line", ENTRYWISE.lines)
def test_entry_by_entry(line):
    ENTRYWISE.check(line)


@pytest.mark.parametrize("line", JOINING.lines)
def test_joining(line):
    JOINING.check(line)


@pytest.mark.parametrize("line", REDUCTIONS.lines)
def test_reductions(line):
    REDUCTIONS.check(line)


@pytest.mark.parametrize("line", SORTING.lines)
def test_sorting_and_searching(line):
    SORTING.check(line)


@pytest.mark.parametrize("line", LINEAR_ALGEBRA.lines)
def test_linear_algebra(line):
    LINEAR_ALGEBRA.check(line)
