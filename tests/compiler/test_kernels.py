import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

from upswing.base.errors import ShapeError
from upswing.compiler.kernels import adam, vector
from upswing.compiler.kernels.jit import kernel
from upswing.compiler.kernels.samples import add_moments, permutations, splice
from upswing.compiler.kernels.vector import LANES, load, store, transpose
from upswing.compiler.program import PerStep, Program


def run(call, *arguments):
    program = Program()
    program.add(call, *arguments)
    program.run()


@given(st.integers(1, 40), st.integers(1, 40))
def test_transpose_writes_nothing_past_a_row(rows, columns):
    x, fenced = np.random.default_rng(0).random((rows, columns), np.float32), np.zeros((41, 41), np.float32)
    run(transpose, x, fenced[:columns, :rows])
    assert_array_equal(fenced, np.pad(x.T, ((0, 41 - columns), (0, 41 - rows))))


def test_moments_equal_numpys_and_pass_over_what_does_not_count():
    rng = np.random.default_rng(0)
    x, counted = (1e4 + rng.standard_normal((99, 3))).astype(np.float32), rng.random(99) < 0.7
    x[:, 2], x[~counted] = -5, np.nan
    mean, deviations, count, out = np.zeros(3), np.zeros(3), np.zeros(1), np.empty((2, 3))
    for part in (slice(40), slice(40, None)):
        add_moments(x[part], counted[part], mean, deviations, count, out)
    seen = x[counted].astype(np.float64)
    assert_allclose(out, [seen.mean(0), [*1 / seen.std(0)[:2], 1 / 5]])


def test_every_permutation_is_equally_likely():
    orders, counts = np.unique(permutations(24_000, 4, np.random.default_rng(0)), axis=0, return_counts=True)
    assert orders.tolist() == [list(order) for order in itertools.permutations(range(4))]
    assert_allclose(counts, 1000, atol=120)


def test_a_final_observation_is_spliced_in_where_any_agent_is_truncated_and_starts_anew():
    rng, slots = np.random.default_rng(0), np.arange(15 * 5 * 2).reshape(15, 5, 2)
    truncated, start = rng.random((7, 5, 2)) < 0.3, rng.random(slots.shape) < 0.6
    index, place = np.empty_like(slots), np.empty((8, 5), np.int64)
    rows, longest = splice(truncated, start, index, place), 0
    for b in range(5):
        order = [row for t in range(7) for row in ([t, 8 + t] if any(truncated[t, b] & start[t + 1, b]) else [t])]
        longest = max(longest, len(order) + 1)
        assert_array_equal(index[:rows, b], slots[order + [7] * (rows - len(order)), b])
        assert place[:7, b].tolist() == [order.index(t) for t in range(7)]
    assert rows == longest > 8


def test_the_logarithm_of_small_numbers_is_good_to_rounding():
    @kernel
    def apply(x):
        for j in range(0, x.shape[1], LANES):
            store(x, 0, j, vector.log_of_small(load(x, 0, j)))

    x = np.float32([[*np.geomspace(1, 180, 9999), np.nan]])
    expected = np.log(x, dtype=np.float64)
    apply(x)
    assert_allclose(x, expected, rtol=5e-7)


def test_the_exponential_is_good_to_rounding():
    @kernel
    def apply(x):
        for j in range(0, x.shape[1], LANES):
            store(x, 0, j, vector.exp(load(x, 0, j)))

    x = np.float32([[*np.linspace(-87, 88, 20001), *np.geomspace(1e-20, 1, 99), -np.inf, -1e30, np.nan]])
    expected = torch.from_numpy(x).double().exp()
    apply(x)
    assert_allclose(x, expected, rtol=5e-7, atol=1e-37)


def test_a_loop_in_a_program_walks_its_steps_in_order():
    rows = np.arange(12, dtype=np.float32).reshape(4, 3)
    expected, body, program = rows[::-1].cumsum(0)[::-1], Program(), Program()
    body.add(adam.add_up, PerStep(sliding_window_view(rows, 2, 0, writeable=True).swapaxes(1, 2)), np.zeros(1))
    program.repeat(body, range(2, -1, -1))
    program.run()
    assert_array_equal(rows, expected)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (np.zeros((5, 3), np.float32).T, "contiguous rows"),
        (np.zeros((3, 10), np.float32)[:, ::2], "contiguous rows"),
        (PerStep(np.zeros((2, 3, 5), np.float32)[..., ::-1]), "contiguous rows"),
        (np.zeros((3, 5), np.dtype(np.float32).newbyteorder()), "byte order"),
        (np.zeros(61, np.uint8)[1:].view(np.float32).reshape(3, 5), "aligned"),
        (torch.zeros(3, 5), "is a Tensor"),
    ],
)
def test_an_array_that_a_kernel_would_misread_is_refused(rows, cause):
    with pytest.raises(ShapeError, match=f"Argument 1 of the kernel add_up .*{cause}"):
        Program().add(adam.add_up, rows, np.zeros(1))


@kernel
def _weigh(x, flags, weight):
    total = 0.0
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            total += x[i, j] * (i + 2 * j) * weight if flags is None else x[i, j] * flags[j]
    return total


def test_a_call_from_python_reads_each_kind_of_argument_as_what_it_is():
    x = np.arange(12.0).reshape(3, 4)
    frozen = np.broadcast_to(x[0], (3, 4))
    unaligned = np.frombuffer(bytearray(b"0" + x.tobytes()), offset=1).reshape(3, 4)
    calls = [(each, None, 2) for each in (x, x.T, x[::-1], x.astype(np.float32), x.astype(np.int64), frozen, unaligned)]
    calls += [(x, None, weight) for weight in (0.5, np.float32(0.25), True)] + [(x, x[0] > 1, 1)]
    for arguments in calls * 2:
        assert _weigh(*arguments) == _weigh.function(*arguments)
    for wrong in (x.astype(x.dtype.newbyteorder()), x.tolist()):
        with pytest.raises(ShapeError, match="Argument 1 of the kernel _weigh"):
            _weigh(wrong, None, 2)
    with pytest.raises(OverflowError):
        _weigh(x, None, 2**70)


def test_an_error_in_a_kernel_reaches_python():
    helper = kernel(lambda stride: len(range(0, 6, stride)))
    count = kernel(lambda stride: helper(stride) + 0)
    assert count(2) == 3
    with pytest.raises(RuntimeError, match="raised an error"):
        count(0)
