"""Products, norms and small linear systems."""

from typing import Any

import numpy as np

from upswing.compiler.env_frontend.data import arrays
from upswing.compiler.env_frontend.data.arrays import as_operand, entry
from upswing.compiler.env_frontend.data.scalars import compute, converted
from upswing.compiler.env_frontend.emit.ir import Local, code, equal, unsupported
from upswing.compiler.env_frontend.emit.rules import call, rule, written_as
from upswing.compiler.env_frontend.emit.temporaries import new_array
from upswing.compiler.env_frontend.emit.values import Array, Const, Number, Value, llvm_type
from upswing.compiler.env_frontend.library.numpy_shapes import both

LEAST_PIVOT = 1e-7  # Against the largest entry. Below it, rounding decides too much of the result.


@rule(np.matmul)
def _matmul(a: Value, b: Value) -> Value:
    return arrays.with_arrays([a, b], lambda *pair: _product(*map(as_operand, pair)))


def _product(left: Value, right: Value) -> Value:
    if not (isinstance(left, Array) and isinstance(right, Array)):
        unsupported("a number in a product of matrices")
    if max(len(left.shape), len(right.shape)) > 2:
        return call(_stacked_product, left, right)
    code.guard(equal(left.shape[-1], right.shape[0]), "arrays whose shapes do not fit together")
    dtype, rows = np.result_type(left.dtype, right.dtype), len(left.shape) - 1

    def at(index: list[Any]) -> Any:
        total = Local(llvm_type(dtype), converted(Const(0), dtype))
        with code.count_to(right.shape[0]) as k:
            factors = entry(left, [*index[:rows], k]), entry(right, [k, *index[rows:]])
            term = compute("multiply", dtype, [converted(factor, dtype) for factor in factors])
            total.set(compute("add", dtype, [total.get(), term]))
        return total.get()

    if not (shape := [*left.shape[:-1], *right.shape[1:]]):
        return Number(at([]), dtype.type)
    made = new_array(dtype, shape)
    with arrays.each_index(shape) as index:
        code.store(arrays.address_in(made, index), at(index))
    return made


def _stacked_product(a: Any, b: Any) -> Any:
    assert a.ndim > 1 and a.shape[-1] == b.shape[-min(b.ndim, 2)]
    terms = (a * b)[..., None] if b.ndim == 1 else a[..., None] * b[..., None, :, :]
    total = terms.sum(-2, terms.dtype)
    return total[..., 0] if b.ndim == 1 else total


@written_as(*both("dot"))
def _dot(a: Any, b: Any) -> Any:
    if np.ndim(a) == 0 or np.ndim(b) == 0:
        assert np.isfinite(a).all() and np.isfinite(b).all()  # BLAS skips a factor of 0.
        return np.asarray(a) * np.asarray(b)
    assert np.ndim(b) < 3
    return np.matmul(a, b)


written_as(np.inner)(lambda a, b: np.dot(a, np.transpose(b) if np.ndim(a) else b))
written_as(np.vdot)(lambda a, b: np.ravel(a) @ np.ravel(b))
written_as(np.outer)(lambda a, b: np.ravel(a)[:, None] * np.ravel(b))


@written_as(np.cross)
def _cross(a: Any, b: Any) -> Any:
    a, b = np.asarray(a), np.asarray(b)
    assert a.shape == b.shape == (3,)
    return np.array([a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]])


@written_as(np.kron)
def _kron(a: Any, b: Any) -> Any:
    a, b = np.asarray(a), np.asarray(b)
    assert a.ndim == b.ndim == 2
    return (a[:, None, :, None] * b[:, None]).reshape(len(a) * len(b), a.shape[1] * b.shape[1])


@written_as(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    a, v = np.asarray(a), np.asarray(v)
    assert a.ndim == v.ndim == 1 and len(a) and len(v) and mode in ("full", "same", "valid")
    made, shorter = np.zeros(len(a) + len(v) - 1, np.result_type(a, v)), min(len(a), len(v))
    for k in range(len(a)):
        for j in range(len(v)):
            made[k + j] += a[k] * v[j]
    cut = 0 if mode == "full" else shorter - 1 if mode == "same" else 2 * (shorter - 1)
    return made[cut // 2 : len(made) - (cut - cut // 2)].copy()


def _as_floats(a: Any) -> Any:
    a = np.asarray(a)
    return a if a.dtype.kind == "f" else a.astype(float)


@written_as(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = _as_floats(x)
    is_vectors = isinstance(axis, int) or x.ndim == 1
    if ord is None or (ord == 2 and is_vectors) or (ord == "fro" and x.ndim == 2 and axis is None):
        return np.sqrt(np.square(x).sum(axis, keepdims=keepdims))
    assert is_vectors and ord > 0
    if ord == np.inf:
        return np.abs(x).max(axis, keepdims=keepdims)
    if ord == 1:
        return np.abs(x).sum(axis, keepdims=keepdims)
    return (np.abs(x) ** float(ord)).sum(axis, keepdims=keepdims) ** (1 / float(ord))


def _eliminate(a: Any, b: Any) -> tuple[Any, Any]:
    """The `x` with `a @ x == b`, and the determinant of `a`, in float64 as NumPy has them."""
    size, determinant = len(a), np.float64(1)
    assert a.shape == (size, size) and b.ndim == 2 and len(b) == size
    rows, least = np.concatenate((a, b), 1, dtype=float), LEAST_PIVOT * np.abs(a).max()
    for k in range(size):
        if (best := k + int(np.abs(rows[k:, k]).argmax())) != k:
            rows[[k, best]], determinant = rows[[best, k]], -determinant
        pivot = rows[k, k]
        assert abs(pivot) > least
        determinant *= pivot
        for below in range(k + 1, size):
            rows[below] -= rows[below, k] / pivot * rows[k]
    for k in range(size - 1, -1, -1):
        rows[k, size:] = (rows[k, size:] - rows[k, k + 1 : size] @ rows[k + 1 :, size:]) / rows[k, k]
    return rows[:, size:], determinant


@written_as(np.linalg.solve)
def _solve(a: Any, b: Any) -> Any:
    a, b = _as_floats(a), _as_floats(b)
    assert np.isfinite(b).all()
    return _eliminate(a, b[:, None] if b.ndim == 1 else b)[0].astype(np.result_type(a, b)).reshape(b.shape)


@written_as(np.linalg.det)
def _determinant(a: Any) -> Any:
    a = _as_floats(a)
    return _eliminate(a, a[:, :0])[1].astype(a.dtype)


written_as(np.linalg.inv)(lambda a: np.linalg.solve(a, np.eye(len(a), dtype=_as_floats(a).dtype)))


@written_as(np.linalg.matrix_power)
def _matrix_power(a: Any, n: int) -> Any:
    a = np.asarray(a)
    assert n >= 0 and n != 1 and a.shape == (len(a), len(a))  # The first power is the very same array.
    power = np.eye(len(a), dtype=a.dtype)
    for _ in range(n):
        power = power @ a
    return power


@written_as(np.linalg.cholesky)
def _cholesky(a: Any) -> Any:
    a = _as_floats(a)
    assert a.shape == (len(a), len(a))
    lower = np.zeros(a.shape)
    for row in range(len(a)):
        for column in range(row + 1):
            rest = a[row, column] - lower[row, :column] @ lower[column, :column]
            assert column < row or rest > LEAST_PIVOT * abs(a[row, row])
            lower[row, column] = rest / lower[column, column] if column < row else np.sqrt(rest)
    return lower.astype(a.dtype)
