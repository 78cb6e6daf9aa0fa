"""Making, indexing, broadcasting and changing arrays, against NumPy."""

import enum

import numpy as np
import pytest

from tests.compiler.env_frontend.expressions import Table
from tests.compiler.env_frontend.twins import Base, agree
from upswing.compiler.env_frontend.data.scalars import TAKES_ONE_ENTRY

MAKING = Table(
    """
    np.array([x, k, t]), np.array([k, t]), np.array((t, b)), np.array([f4, g4]), np.array([f4, r]), np.array([i1, u1])
    np.array([[k, l], [n, r]]), np.array([v, w]), np.array([v4, ints])
    np.array((place, [k, l])), np.array([]), np.array([[], []])
    np.array([mixed, k]), np.array([[mixed], [t]]), np.array([mixed, r]), np.array([mixed] * 9)
    np.array(floats), np.array(rows), np.array(wholes, np.float32), np.array(numbers, dtype=int), np.array(range(n))
    ?np.array(numbers), np.asarray(numbers) * 2
    ?np.array(wholes), np.array([wholes, wholes]), np.array(wholes + [0], dtype=np.int64)[-1]
    np.array([floats, [r]])
    !np.array([v, v3])
    !np.array([r, v3[:1]])
    !np.array([None, r])
    np.array([k * 50], np.int8)
    ?np.array([i8], np.int8)
    ?np.array([x], int)
    np.array(r, ndmin=2), np.array(v, ndmin=2), np.atleast_1d(k)
    np.atleast_2d(v), np.float32(v), np.int8(ints), np.float32([k, r])
    a = np.array(v); a[0] = 9; c = np.asarray(v); c[1] = 8; d = np.asarray(v, np.float32); d[2] = 7; a, d
    a = v.astype(float); a[0] = 9; c = v.astype(float, copy=False); c[1] = 8; a
    a = v.copy(); a[2] = 7; c = np.copy(v); c[3] = 6; a, c
    a = np.array(TABLE, dtype=(v + 1).dtype); a[k] = r; c = np.asarray([1, 2, 3]); c[0] += k; a, c
    !np.array(v, np.float32, copy=False)
    ints.astype(np.uint8), bytes1.astype(np.int8), v.astype(int)
    odd.astype(bool), mask.astype("float32"), (v * 1e39).astype(np.float32)
    ?odd.astype(int)
    np.zeros(n), np.zeros((n, 2), int), np.zeros(shape=[2, n], dtype=bool)
    np.ones(n, np.int8), np.ones(()), np.zeros(abs(place))
    np.zeros(k)
    !np.zeros(r)
    np.full(n, r), np.full((2, 5), v), np.full(n, k, np.float32), np.full(2, t), np.full(2, f4), np.full(2, r, int)
    np.zeros_like(grid), np.ones_like(v4), np.full_like(ints, r)
    np.zeros_like(floats), np.zeros_like(v, bool), np.zeros_like(r)
    np.arange(k), np.arange(k, l), np.arange(k, l, -n)
    np.arange(n, dtype=np.float32), np.arange(0, n, 0.1), np.arange(u, 3, u)
    np.arange(k, 5, l)
    np.arange(np.int8(n)), np.arange(np.float32(n)), np.arange(u, 5, 1.5, dtype=int), np.arange(n, dtype=np.uint8)
    np.linspace(r, s, n + 1), np.linspace(0, k, 4, endpoint=False)
    np.linspace(np.float32(u), 2, 3), np.linspace(k, l, 3, dtype=int)
    np.eye(n), np.eye(n, 3, k, int), np.identity(n), np.eye(4)[k % 4]
    np.diag(v3), np.diag(m), np.diag(ints, k), m.diagonal(k).copy()
    np.tri(n), np.tril(m), np.triu(grid, k), np.meshgrid(v3, ints)
    np.meshgrid(v3, v, indexing="ij"), np.indices((n, 2))
    np.fromiter((each * 2 for each in floats), float), np.ascontiguousarray(m.T), np.result_type(v4, r) == np.float32
    """,
    TABLE=[1, 2, 3, 4],
)
INDEXING = Table(
    """
    v[k * 2], m[k, l], m[k][l], cube[-1, k]
    v[i]
    v[i1], v[u8]
    !v[r]
    !v[t]
    !v[k, l]
    v[k:], v[:k], v[k:l], v[::-1], v[k::-2], m[:, k:l], m[k:, ::n], some[k:l], some[::-1]
    v[::k]
    ?v[i:j]
    m[..., k], m[None, k], cube[..., None, 0], cube[0, ..., k], v[...], v[k, ...], v[()], np.array(r)[()]
    v[ints], m[place], m[:, ints], m[place, place], m[place[:, None], ints], v[[k, l]], v[wholes], v[[]], v[bytes1 % 5]
    cube[0, :, ints], cube[:, n - 1, ints], cube[[0, 1], :, [k, l]]
    cube[:, place, place], cube[..., ints], cube[place, None, 0]
    !m[place, ints]
    !v[v]
    v[mask], m[:, mask], m[m > 0], cube[:, grid > 1], m[n - 1, mask]
    some[some > 0], v[[t, b, t, b, t]], m[np.nonzero(grid)]
    !v3[mask]
    m[tuple(place)], cube[tuple(place)], m[tuple(place.tolist())], m[(n - 1,)]
    ?cube[tuple(wholes)]
    BIG[k], BIG[ints], BIG[k : k + 3].copy(), SMALL[k], SMALL[:, k].copy(), np.sum(BIG[k:] * r)
    v[k] = r; m[k] = l; m[:, l] = v3; ints[k] = r; mask[k] = r; v4[k] = x; v
    bytes1[0] = k; bytes1
    ?bytes1[0] = i8; grid[0, 0] = i8; grid
    ?ints[0] = x; ints
    bytes1[:] = ints; ints[:] = v; v[:] = mask; m[0] = [k, l, r, s, t]; m[1:] = w; m[2] = w[None, None]; v
    !v[:] = v3; v
    !m[0] = [[1, 2, 3, 4, r]]; m
    v[1:] = v[:-1]; w[:-1] = w[1:]; ints[:] = ints[::-1]; m[:, 1:] = m[:, :-1]; v
    square[:] = square.T; grid[:] = grid[1]; m[:2, ::2] = m[1:, :3]; grid
    m[0], m[1] = m[1], m[0]; grid[[0, 1]] = grid[[1, 0]]; some[::-1] = some; counts[counts + 0] = counts; m
    v[ints] = w; m[place, place] = r; w[mask] = 0; grid[grid > 1] = k; cube[:, place] = ints; odd[odd != odd] = 0; v
    v[mask] = w[mask]; ints[counts] += 1; m[m < 0] *= -1; grid[tuple(place)] = 5; m[..., 0] = 1; v
    v[mask] = v3; v
    a = m[1]; a[0] = r; c = m.T; c[1, 2] = s; d = m[:, ::2]; d += 1; e = m[[0]]; e[:] = 0; m
    a = m[:, :4].reshape(3, 2, 2); a[0] = r; c = m.T.reshape(-1); c[:] = 0; m
    a = m[:, 0].ravel(); a[:] = 1; c = m.flatten(); c[:] = 2; d = m.reshape(-1); d[k] = 9; m
    a = m.ravel(); a[k] = r; m.flat[l] = s; m[:, 0].reshape(3, 1)[0] = 5; m.flat[k]
    np.flip(v)[0] = 3; v[None].squeeze()[1] = 4; np.rot90(m)[0] = r; np.expand_dims(w, 0)[0, 1] = 5; v
    v.fill(r); ints.fill(k); np.copyto(w, odd); np.copyto(v4, r); v
    np.fill_diagonal(m, s); np.fill_diagonal(square, v3); v
    !np.copyto(ints, v)
    np.add.at(v, counts, w); np.add.at(m, (place, place), 1); np.maximum.at(ints, k, 2); v
    np.take(v, k), np.take(m, ints), m.take(place, axis=1), np.take(m, k % 3, 0), np.take(floats + [r], [0])
    m[np.ix_(place, ints)], np.take_along_axis(m, grid, 1), np.take_along_axis(m, grid % 3, axis=0)
    np.nonzero(grid), np.where(mask), np.flatnonzero(odd), np.argwhere(grid == 1), np.argwhere(some > 0), ints.nonzero()
    np.unravel_index(k + 4, (3, 4)), np.unravel_index(counts, m.shape), np.unravel_index(m.argmax(), m.shape)
    np.ravel_multi_index((k, l), (3, 5)), np.ravel_multi_index(place, m.shape)
    np.ravel_multi_index((counts, counts), (5, 5))
    list(np.ndindex(n, 2)), list(np.ndindex(grid.shape)), list(np.ndenumerate(grid)), [each for each in m.flat]
    """,
    BIG=np.arange(1000.0),
    SMALL=np.arange(20).reshape(4, 5),
)
SHAPES = Table(
    """
    m.shape, m.size, m.ndim, len(m), some.shape, np.shape(r)
    np.ndim(floats), np.size(rows), np.shape([[k, l]]), m.dtype.kind
    m.reshape(5, 3), m.reshape((-1, 5)), np.reshape(cube, [6, -1])
    m.T.reshape(3, 5), some.reshape(-1, 1), np.reshape(floats, (1, -1))
    cube.reshape(n, -1), cube.reshape(k, 5, -1)
    !m.reshape(-1, -1)
    !m.reshape(-3, -5)
    m.T, cube.transpose(1, 0, 2), np.transpose(cube, (2, 0, 1))
    cube.swapaxes(0, -1), np.moveaxis(cube, 0, -1), np.transpose(rows)
    !cube.transpose(0, 0, 1)
    m[None].squeeze(), np.squeeze(m[:, :1], 1), np.expand_dims(v, -1)
    np.expand_dims(r, 0), np.expand_dims(m, axis=1), v[:1].squeeze()
    ?some.squeeze()
    np.flip(m), np.flip(cube, 1), np.fliplr(m), np.flipud(m)
    np.flip(cube, (0, 2)), np.rot90(m, k), np.rot90(cube, k, (1, 2))
    np.broadcast_to(v, (n, 5)).copy(), m.T.ravel(), cube.flatten(), np.ravel(r), some.ravel(), m[:, :0].flatten()
    np.broadcast_to(r, k).copy()
    m.tolist(), mask.tolist(), v4.tolist(), v4[:1].item(), m.item(k), m.item(1, k)
    some[:n].item()
    """
)
ARITHMETIC = Table(
    f"""
    {"" if TAKES_ONE_ENTRY else "!"}v[0] = w[:1]; float(v[:1]), int(m[:1, :1]), math.floor(w[:1])
    v + w, v * r, k - v, v / ints, m + v, m * v3[:, None], cube - grid
    -v, abs(ints), v + [1, 2, 3, 4, r], (k, l) + place
    v4 * r, v4 + k, v4 * f8, v4 + v, v4 * ints, v4 / 3, v4 + mask, v4 * bytes1, v4**2, v4 + [r] * 5, v4 * np.array(r)
    bytes1 + bytes1, bytes1 * 3, bytes1 - 1, bytes1 + grid, bytes1 / 255
    bytes1 // 7, bytes1 >> n, bytes1 > k, grid * 100, bytes1 * r
    v4 * Cell.wall, bytes1 + Cell.wall, grid == Cell.wall, np.where(mask, Cell.wall, v4), np.full(n, Cell.wall)
    bytes1 + k
    mask + mask, mask * r, mask & (v > 0), (~mask), mask + 1, mask ^ t, mask == ints
    ints // n, ints % -n, v // u, v % -u, ints**2, 2**counts, np.divmod(ints, n), divmod(v, 0.5)
    ?ints // k
    ints**k
    !mask**2
    odd < v, odd == odd, odd != r, odd >= 0, place == (k, l), place != [k, l]
    !v + v3
    !m + v3
    ?some + v3
    some * some, some[:, None] - some, some + v[:1]
    ?some + floats
    ?place + numbers
    a = v; a += w; a *= r; ints -= k; v4 /= w; m -= v; a
    mask |= w > 0; bytes1 += 200; grid *= grid; ints //= 2; bytes1 <<= 1; mask
    v[1:] += v[:-1]; w -= w[::-1]; square += square.T; m /= m[0]; ints *= ints; grid += ints; v
    !ints += r; ints
    !ints /= 2; ints
    !bytes1 += ints; bytes1
    !v += m; v
    !v += w[None]; v
    np.add(v, w, out=v), np.multiply(v, 2, w), np.maximum(ints, 0, out=ints)
    np.clip(m, -1, 1, out=m), np.negative(v, out=m[0])
    !np.add(v, w, out=ints)
    np.add(ints, k, dtype=np.float32), np.multiply(bytes1, bytes1, dtype=int)
    np.divide(v, ints, out=np.zeros(5), where=ints != 0)
    !np.add(v, w, dtype=int)
    bool(v[:1]), bool(np.array(k)), r in v, 1 in grid, float(np.array(r)), int(np.array(k)), v3[np.array(n - 1)]
    ?bool(some)
    """,
    Cell=enum.IntEnum("Cell", "floor wall"),
)


@pytest.mark.parametrize("line", MAKING.lines)
def test_making_arrays(line):
    MAKING.check(line)


@pytest.mark.parametrize("line", INDEXING.lines)
def test_indexing_and_views(line):
    INDEXING.check(line)


@pytest.mark.parametrize("line", SHAPES.lines)
def test_shapes(line):
    SHAPES.check(line)


@pytest.mark.parametrize("line", ARITHMETIC.lines)
def test_operators_and_broadcasting(line):
    ARITHMETIC.check(line)


class Hoarder(Base):
    """Its small arrays are kept late, on one path only, or from one pass of a loop to the next."""

    def begin(self):
        self.kept, self.history = np.zeros(3), []

    def act(self, action):
        early, latest = np.arange(3.0) + action, np.zeros(2)
        for k in range(action):
            self.kept[1:] = early[:-1]
            self.kept = early
            before, latest = latest, np.array([k, self.age]) + latest
            self.history.append(before[::-1])
        if action == 2:
            self.view = early[1:]
        early += 1
        return latest


def test_an_array_that_is_kept_outlives_its_step_and_keeps_its_aliases():
    agree(Hoarder, steps=40)
