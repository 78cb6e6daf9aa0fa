import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from upswing.compiler import cache
from upswing.compiler.graph.nodes import Leaf
from upswing.compiler.kernels import loader, samples
from upswing.compiler.kernels.jit import Kernel
from upswing.compiler.program import Program
from upswing.compiler.torch_frontend import plans


def python(code, **environment):
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
def test_a_second_process_gets_the_same_numbers_with_no_compiler(tmp_path):
    code = """
import sys, upswing as up
from upswing.compiler.torch_frontend import plans
lowered, lower = [], plans.lower
plans.lower = lambda *given: lowered.append(1) or lower(*given)
trainer = up.Trainer("upswing/StatelessCartPole-v0", rollout_steps=4, seed=0, progress=False)
print(trainer.step()["loss"], trainer.step()["loss"], bool(lowered), "numba" in sys.modules)
"""
    first, second = (python(code, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2))
    assert (second.stdout, second.stderr) == (first.stdout.replace("True True", "False False"), "")
    assert second.stdout.endswith("False False\n")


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
def test_another_cpu_gets_code_of_its_own_in_the_users_folder(tmp_path):
    where = {"NUMBA_CACHE_DIR": "", "XDG_CACHE_HOME": str(tmp_path)}
    python(BOTH_KINDS, **where)
    first, second = (python(BOTH_KINDS, NUMBA_CPU_NAME="generic", **where) for _ in range(2))
    assert first.stdout == second.stdout == "8\n"
    assert (first.stderr.count("Compiling kernels"), second.stderr) == (1, "")
    assert list((tmp_path / "upswing").glob("kernel_*"))


@pytest.fixture
def load_anew(tmp_path, monkeypatch):
    """Loads a kernel, a plan and its nest as a new process does. Gives the kinds of those that had to be made."""
    Program().run()  # Its own kernel stays in the usual cache.
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    made, keep = [], cache.keep
    monkeypatch.setattr(cache, "keep", lambda name, content: made.append(name.split("_")[0]) or keep(name, content))

    def load(number=1):
        made.clear()
        monkeypatch.setattr(loader, "_addresses", {})
        monkeypatch.setattr(plans, "_plans", {})
        x, z = np.zeros((2, 3), np.float32)
        plans.planned(plans.Work({"z": Leaf("x", (3,)) + number}), False).link({"x": x, "z": z}).body.run()
        assert z.tolist() == [number] * 3
        assert [Kernel(samples.are_bounded.function)(x, x, z, most) for most in (9.0, 0.5)] == [True, False]
        return set(made)

    assert load() == {"kernel", "nest", "plan"}
    return load


def test_only_what_has_changed_is_made_again(load_anew, monkeypatch):
    assert not load_anew()
    assert load_anew(2) == {"nest", "plan"}
    monkeypatch.setattr(plans, "_STAMP", "another release")
    assert load_anew() == {"plan"}
    monkeypatch.setattr(cache, "file_digest", lambda path: "another source")
    assert load_anew() == {"kernel"}


DAMAGES = {
    "empty": lambda path: os.truncate(path, 0),
    "cut short": lambda path: os.truncate(path, path.stat().st_size // 2),
    "a wrong byte": lambda path: path.write_bytes(path.read_bytes()[:-9] + b"?" + path.read_bytes()[-8:]),
    "open to others": lambda path: path.chmod(0o666),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_costs_one_compilation(load_anew, damage):
    for path in cache.folder().iterdir():
        DAMAGES[damage](path)
    assert load_anew() == {"kernel", "nest", "plan"}
    assert not load_anew()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EACCES])
def test_a_cache_that_cannot_be_written_is_done_without(load_anew, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    before = set(cache.folder().iterdir())
    monkeypatch.setattr(os, "replace", refuse)
    assert load_anew(2) == load_anew(2) == {"nest", "plan"}
    assert set(cache.folder().iterdir()) == before


def test_a_reader_sees_a_whole_file_while_others_write_it(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    content = bytes(range(256)) * 1000
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: cache.keep("name", content) or cache.read("name"), range(100))) == {content}
    assert [path.name for path in cache.folder().iterdir()] == ["name"]


def test_a_users_kernel_stays_out_of_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    assert Kernel(lambda x: 2 * x)(2.0) == 4
    assert not cache.folder().exists()
