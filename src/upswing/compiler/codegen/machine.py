"""LLVM's code for this processor, made on first use and kept in a cache on disk."""

import functools
import hashlib
import os
import threading
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import llvmlite.binding as llvm
from numba import config
from numba.misc.appdirs import user_cache_dir

from upswing.compiler.kernels.jit import explain_wait
from upswing.compiler.kernels.processor import FEATURES, NAME, WIDTH, relocation

Key = TypeVar("Key", bound=Hashable)

DIGEST_SIZE = 32

LONG_FUNCTION = 12_000  # Lines.
_addresses: dict[Any, int] = {}
_lock = threading.Lock()


def link(keys: Iterable[Key], write: Callable[[Key, str], str]) -> dict[Key, int]:
    """The address of each key's function. `write(key, name)` gives its source, if no cache has its code.

    Functions that are linked together lie together in memory, where they do not compete for the same cache lines.
    """
    with _lock:
        target, engine, stamp = _compiler()
        names = {key: f"nest_{_digest(stamp + repr(key).encode()).hex()[:32]}" for key in keys if key not in _addresses}
        for key, name in names.items():
            if (code := _read(name)) is None:
                explain_wait()
                code = target.emit_object(llvm.parse_assembly(write(key, name), llvm.create_context()))
                _keep(name, code)
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _addresses.update({key: engine.get_function_address(name) for key, name in names.items()})
    return _addresses


def link_optimised(name: str, source: str) -> int:
    """The address of the function `name`, whose name says all that is in its `source`."""
    with _lock:
        if name not in _addresses:
            target, engine, stamp = _compiler()
            if (code := _read(file := f"{name}_{stamp.hex()[:16]}")) is None:
                module = llvm.parse_assembly(source, llvm.create_context())
                module.triple, module.data_layout = target.triple, str(target.target_data)
                module.verify()
                _optimise(module, target, is_long=source.count("\n") > LONG_FUNCTION)
                _keep(file, code := target.emit_object(module))
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _addresses[name] = engine.get_function_address(name)
    return _addresses[name]


def _optimise(module: Any, target: Any, *, is_long: bool) -> None:
    """LLVM's own pipeline takes seconds over a long function, and gains little over putting it in registers."""
    builder = llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(speed_level=1))
    passes = llvm.create_new_module_pass_manager() if is_long else builder.getModulePassManager()
    if is_long:
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_aggressive_dce_pass()
    passes.run(module, builder)


@functools.cache
def _compiler() -> tuple[Any, Any, bytes]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(NAME, FEATURES, opt=2, reloc=relocation(target.name), jit=True)
    here = Path(__file__).parent
    paths = (
        here / "arithmetic.py",
        here / "tiles.py",
        *(here.parent / "kernels" / f"{name}.py" for name in ("processor", "vector")),
    )
    sources = b"".join(path.read_bytes() for path in paths)
    stamp = _digest(sources + repr((target.triple, NAME, FEATURES, WIDTH, llvm.llvm_version_info)).encode())
    return machine, llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine), stamp


def _folder() -> Path:
    return Path(config.CACHE_DIR or user_cache_dir("upswing", appauthor=False), "nests")


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


def _read(name: str) -> bytes | None:
    """A file that is cut short or damaged counts as missing: running it would crash the process."""
    with suppress(OSError):
        content = (_folder() / name).read_bytes()
        if content[:DIGEST_SIZE] == _digest(content[DIGEST_SIZE:]):
            return content[DIGEST_SIZE:]
    return None


def _keep(name: str, code: bytes) -> None:
    draft = _folder() / f"{name}.{os.getpid()}"
    with suppress(OSError):  # With no room or no right to write, each process compiles for itself.
        _folder().mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(_digest(code) + code)
            draft.replace(_folder() / name)
        finally:
            draft.unlink(missing_ok=True)
