"""LLVM's code for this processor, made on first use and kept in a cache on disk."""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import llvmlite.binding as llvm

from upswing.compiler import cache
from upswing.compiler.kernels import loader

Key = TypeVar("Key", bound=Hashable)

LONG_FUNCTION = 12_000  # Lines.
_STAMP = cache.source_digest("codegen/*.py", "kernels/processor.py", "kernels/vector.py", "kernels/loader.py")


def link(keys: Iterable[Key], write: Callable[[Key, str], str]) -> dict[Key, int]:
    """The address of each key's function. `write(key, name)` gives its source, if no cache has its code."""

    def module(key: Key, name: str) -> Any:
        cache.explain_wait()
        return llvm.parse_assembly(write(key, name), llvm.create_context())

    names = {key: f"nest_{cache.digest(key)}" for key in dict.fromkeys(keys)}
    addresses = loader.load({name: functools.partial(module, key, name) for key, name in names.items()}, _STAMP)
    return {key: addresses[name] for key, name in names.items()}


def link_optimised(name: str, source: str) -> int:
    """The address of the function `name`, whose name says all that is in its `source`."""

    def optimised() -> Any:
        module, target = llvm.parse_assembly(source, llvm.create_context()), loader.target_machine()
        module.triple, module.data_layout = target.triple, str(target.target_data)
        module.verify()
        _optimise(module, target, is_long=source.count("\n") > LONG_FUNCTION)
        return module

    return loader.load({name: optimised}, _STAMP)[name]


def _optimise(module: Any, target: Any, *, is_long: bool) -> None:
    """LLVM's own pipeline takes seconds over a long function, and gains little over putting it in registers."""
    builder = llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(speed_level=1))
    passes = llvm.create_new_module_pass_manager() if is_long else builder.getModulePassManager()
    if is_long:
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_aggressive_dce_pass()
    passes.run(module, builder)
