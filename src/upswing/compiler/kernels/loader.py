"""Puts machine code into this process: from the cache, or else from whatever makes it."""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import llvmlite.binding as llvm

from upswing.base.garbage import without_gc
from upswing.compiler import cache
from upswing.compiler.kernels.processor import FEATURES, NAME, WIDTH, relocation

_MACHINE = cache.digest(llvm.get_process_triple(), NAME, FEATURES, WIDTH, llvm.llvm_version_info)
_addresses: dict[str, int] = {}
_lock = threading.RLock()


def load(modules: Mapping[str, Callable[[], Any]], stamp: str | None) -> dict[str, int]:
    """The address of each named function. Where the cache lacks one, `modules[name]()` gives it as an LLVM module.

    Its name and the `stamp` must say all that is in it. Without a stamp it stays out of the cache. Functions that are
    loaded together lie together in memory, where they do not compete for the same cache lines.
    """
    with _lock, without_gc():
        if missing := [name for name in modules if name not in _addresses]:
            engine, suffix = _engine(), cache.digest(_MACHINE, stamp)[:16]
            for name in missing:
                if not stamp or (code := cache.read(f"{name}_{suffix}")) is None:
                    code = target_machine().emit_object(modules[name]())
                    if stamp:
                        cache.keep(f"{name}_{suffix}", code)
                engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _addresses.update({name: engine.get_function_address(name) for name in missing})
        return {name: _addresses[name] for name in modules}


@functools.cache
def target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(NAME, FEATURES, opt=2, reloc=relocation(target.name), jit=True)


@functools.cache
def _engine() -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
