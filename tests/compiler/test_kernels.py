import errno
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numba.core import event
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

from upswing.base.errors import ShapeError
from upswing.compiler.codegen import lowering, machine
from upswing.compiler.graph.nodes import Leaf
from upswing.compiler.kernels import adam, vector
from upswing.compiler.kernels import jit as compile_
from upswing.compiler.kernels.jit import Kernel, kernel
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


def python(code, **environment):
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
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


BOTH_KINDS = """
import numpy as np
from upswing.compiler.codegen import lowering
from upswing.compiler.graph import arrays, nodes
from upswing.compiler.kernels import vector
x, y, z = np.random.default_rng(0).standard_normal((3, 11, 11), np.float32)
vector.transpose(x, y)
square = arrays.product(*[nodes.Leaf("y", y.shape)] * 2)
lowering.lower({"z": square}, {}).link({"y": y, "z": z}).body.run()
np.testing.assert_allclose(z, x.T @ x.T, atol=1e-5)
print(vector.LANES)
"""


@pytest.mark.slow
def test_a_generic_cpu_gets_the_same_results_and_a_notice_of_compiling(tmp_path):
    done = python(BOTH_KINDS, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path))
    assert done.stdout == "8\n"
    assert done.stderr.count("Compiling kernels") == 1


def load_anew(monkeypatch):
    """Both forms of a kernel and a generated one, as a new process gets them. Gives Numba's number of passes."""
    monkeypatch.setattr(machine, "_addresses", {})
    x, y, z = np.zeros((3, 3), np.float32)
    with event.install_recorder("numba:run_pass") as passes:
        fresh = Kernel(_double)
        fresh.cacheable = True
        assert fresh(2.0) == fresh.c_function("f4(f4)").ctypes(2.0) == 4
    lowering.lower({"z": Leaf("x", (3,)) + Leaf("y", (3,)) + 1}, {}).link({"x": x, "y": y, "z": z}).body.run()
    assert z.tolist() == [1, 1, 1]
    return len(passes.buffer)


def _double(x):
    return 2 * x


@pytest.fixture
def cache(tmp_path, monkeypatch):
    Program().run()  # Its own kernel stays in the usual cache.
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compile_, "id", lambda _: 0, raising=False)  # A kernel of the tests' is named by its id.
    return tmp_path


@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize("files", ["*.nbi", "*.nbc", "nest_*"])
def test_a_damaged_cache_costs_one_compilation(cache, monkeypatch, files, share):
    assert load_anew(monkeypatch)
    sizes = {path: path.stat().st_size for path in cache.rglob(files)}
    assert sizes
    for path, size in sizes.items():
        os.truncate(path, int(size * share))
    load_anew(monkeypatch)
    assert all(path.stat().st_size > size * share for path, size in sizes.items())
    assert not load_anew(monkeypatch)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EACCES])
def test_a_cache_that_cannot_be_written_is_done_without(cache, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "replace", refuse)
    assert load_anew(monkeypatch)
    assert not [path for path in cache.rglob("*") if path.is_file()]


@pytest.mark.slow
def test_a_read_only_install_caches_in_the_users_folder(tmp_path):
    package = tmp_path / "site" / "upswing"
    shutil.copytree(Path(adam.__file__).parents[2], package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "compiler" / "kernels" / "__pycache__").touch()  # Unlike permissions, a file in the way stops root too.
    where = {"PYTHONPATH": str(package.parent), "HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    first, second = (python(BOTH_KINDS, NUMBA_CACHE_DIR="", **where) for _ in range(2))
    assert "Compiling kernels" in first.stderr
    assert second.stderr == ""
