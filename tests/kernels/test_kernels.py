import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from upswing.kernels import categorical, elementwise, functions
from upswing.kernels.compile import kernel
from upswing.kernels.matmul import matmul, matmul_pair, row_dots
from upswing.kernels.program import PerStep, Program
from upswing.kernels.samples import moments, permutations
from upswing.kernels.transpose import transpose
from upswing.kernels.vector import LANES, load, store


def run(call, *arguments):
    program = Program()
    program.add(call, *arguments)
    program.run()


@given(st.integers(1, 19), st.integers(1, 300), st.integers(1, 70), st.booleans())
def test_products_equal_addmm_and_write_nothing_past_a_row(rows, depth, columns, transposed):
    rng = np.random.default_rng(rows)
    a, b, start = (
        rng.standard_normal(shape, np.float32) for shape in ((rows, depth), (depth, columns), (rows, columns))
    )
    expected = torch.addmm(*map(torch.from_numpy, (start, a, b)))
    for call, left, right in ((matmul, a.T.copy().T if transposed else a, b), (row_dots, a, b.T.copy())):
        fenced = np.full((rows + 1, columns + 3), 7, np.float32)
        fenced[:rows, :columns] = start
        run(call, left, right, fenced[:rows, :columns], fenced[:rows, :columns])
        assert_allclose(fenced[:rows, :columns], expected, atol=1e-4)
        assert (fenced[rows] == 7).all()
        assert (fenced[:, columns:] == 7).all()


@pytest.mark.parametrize("rows", [1, 2])
def test_the_product_for_a_pair_of_rows_equals_the_general_one(rows):
    rng, shapes = np.random.default_rng(0), ((rows, 37), (37, 4 * LANES), (rows, 4 * LANES))
    a, b, out = (rng.standard_normal(shape, np.float32) for shape in shapes)
    expected = out.copy()
    run(matmul, a, b, expected, expected)
    run(matmul_pair, a, b, out, out)
    assert_array_equal(out, expected)


@given(st.integers(1, 40), st.integers(1, 40))
def test_transpose_writes_nothing_past_a_row(rows, columns):
    x, fenced = np.random.default_rng(0).random((rows, columns), np.float32), np.zeros((41, 41), np.float32)
    run(transpose, x, fenced[:columns, :rows])
    assert_array_equal(fenced, np.pad(x.T, ((0, 41 - columns), (0, 41 - rows))))


def test_moments_equal_numpys_and_pass_over_what_does_not_count():
    rng = np.random.default_rng(0)
    x, counted = (1e4 + rng.standard_normal((99, 3))).astype(np.float32), rng.random(99) < 0.7
    x[~counted] = np.nan
    assert_allclose(moments(x, counted), [x[counted].mean(0, np.float64), x[counted].var(0, np.float64)])


def test_every_permutation_is_equally_likely():
    orders, counts = np.unique(permutations(24_000, 4, np.random.default_rng(0)), axis=0, return_counts=True)
    assert orders.tolist() == [list(order) for order in itertools.permutations(range(4))]
    assert_allclose(counts, 1000, atol=120)


def test_the_logarithm_of_small_numbers_is_good_to_rounding():
    @kernel
    def apply(x):
        for j in range(0, x.shape[1], LANES):
            store(x, 0, j, functions.log_of_small(load(x, 0, j)))

    x = np.float32([[*np.geomspace(1, 180, 9999), np.nan]])
    expected = np.log(x, dtype=np.float64)
    apply(x)
    assert_allclose(x, expected, rtol=5e-7)


@pytest.mark.parametrize(
    ("function", "exact", "atol"),
    [(functions.exp, torch.exp, 1e-37), (functions.tanh, torch.tanh, 0), (functions.sigmoid, torch.sigmoid, 2e-7)],
)
def test_elementary_functions_are_good_to_rounding(function, exact, atol):
    @kernel
    def apply(x):
        for j in range(0, x.shape[1], LANES):
            store(x, 0, j, function(load(x, 0, j)))

    x = np.float32([[*np.linspace(-87, 88, 20001), *np.geomspace(1e-20, 1, 99), -np.inf, -1e30, np.nan]])
    expected = exact(torch.from_numpy(x).double())
    apply(x)
    assert_allclose(x, expected, rtol=5e-7, atol=atol)


def test_draws_follow_the_probabilities_and_avoid_illegal_choices():
    probabilities, count = np.array([0, 0.5, 0, 0.2, 0.3, 0]), 1000
    logits = np.tile(np.where(probabilities > 0, np.log(probabilities + 1e-99) + 3, categorical.ILLEGAL), (count, 1))
    uniform = np.linspace(0, np.nextafter(np.float32(1), 0), count, dtype=np.float32)
    logits, summary, action = logits.astype(np.float32), np.zeros((count, 3), np.float32), np.zeros(count, np.float32)
    run(categorical.summarise, logits, summary)
    run(categorical.draw, logits, summary, uniform, action)
    counts = np.bincount(action.astype(int), minlength=6)
    assert_allclose(counts, count * probabilities, atol=1.5)
    assert not counts[probabilities == 0].any()


def test_a_loop_in_a_program_walks_its_steps_in_order():
    rows = np.arange(12, dtype=np.float32).reshape(4, 1, 3)
    expected, body, program = rows[::-1].cumsum(0)[::-1], Program(), Program()
    body.add(elementwise.add, PerStep(rows), PerStep(rows[1:]), PerStep(rows))
    program.repeat(body, range(2, -1, -1))
    program.run()
    assert_array_equal(rows, expected)


def python(code, **environment):
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_a_second_process_compiles_nothing():
    code = """
import upswing as up
from numba.core import event
with event.install_recorder("numba:compile") as compiles:
    up.Trainer("upswing/StatelessCartPole-v0", rollout_steps=4, seed=0).step()
print(len(compiles.buffer))
"""
    python(code)
    second = python(code)
    assert (second.stdout, second.stderr) == ("0\n", "")


PRODUCT = """
import numpy as np
from upswing.kernels import elementwise, matmul, vector
a, b, out = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((5, 7), (7, 43), (5, 43)))
expected = np.tanh(out + a @ b)
matmul.matmul(a, b, out, out)
elementwise.tanh(out)
np.testing.assert_allclose(out, expected, atol=1e-5)
print(vector.LANES)
"""


def test_a_generic_cpu_gets_the_same_results_and_a_notice_of_compiling(tmp_path):
    done = python(PRODUCT, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path))
    assert done.stdout == "8\n"
    assert done.stderr.count("Compiling kernels") == 1


def test_a_read_only_install_caches_in_the_users_folder(tmp_path):
    package = tmp_path / "site" / "upswing"
    shutil.copytree(Path(elementwise.__file__).parents[1], package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "kernels" / "__pycache__").touch()  # Unlike permissions, a file in the way stops root too.
    where = {"PYTHONPATH": str(package.parent), "HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    first, second = (python(PRODUCT, NUMBA_CACHE_DIR="", **where) for _ in range(2))
    assert "Compiling kernels" in first.stderr
    assert second.stderr == ""
