"""The processor that kernels are made for. No other file of the compiler names an architecture or its instructions.

Everything else is written in LLVM's portable instructions. `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` choose another.
"""

import os
from typing import NamedTuple

import llvmlite.binding as llvm


class Intrinsic(NamedTuple):
    """One of LLVM's functions. Each of its types fills a register."""

    name: str
    result: str
    arguments: tuple[str, ...]


def _features() -> str:
    """As Numba finds them."""
    try:
        found: list[str] = [] if NAME.lower() == "generic" else llvm.get_host_cpu_features().flatten().split(",")
    except RuntimeError:  # LLVM cannot tell on this system.
        found = []
    if os.environ.get("NUMBA_ENABLE_AVX") == "0":
        found = [each.replace("+avx", "-avx") for each in found]
    return os.environ.get("NUMBA_CPU_FEATURES", ",".join(found))


NAME: str = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
FEATURES = _features()
_HAS = {feature[1:] for feature in FEATURES.split(",") if feature.startswith("+")}

WIDTH = 16 if "avx512f" in _HAS else 8 if "avx" in _HAS else 4  # The float32 numbers in a register.
REGISTERS = 32 if _HAS & {"avx512f", "neon"} else 16

# To each float32 lane of its first argument, this adds the products of the two bf16 numbers in that lane of the others.
BF16_DOT: Intrinsic | None = None
# This rounds two registers of float32 into one of bf16, with its second argument in the lower half.
BF16_NARROW: Intrinsic | None = None
if {"avx512f", "avx512bf16"} <= _HAS:  # With the types that LLVM 15 gave them, which later versions still read.
    BF16_DOT = Intrinsic("x86.avx512bf16.dpbf16ps.512", "<16 x float>", ("<16 x float>", "<16 x i32>", "<16 x i32>"))
    BF16_NARROW = Intrinsic("x86.avx512bf16.cvtne2ps2bf16.512", "<32 x i16>", ("<16 x float>", "<16 x float>"))
elif {"neon", "bf16"} <= _HAS:
    BF16_DOT = Intrinsic("aarch64.neon.bfdot.v4f32.v8bf16", "<4 x float>", ("<4 x float>", *["<8 x bfloat>"] * 2))


def relocation(architecture: str) -> str:
    """The relocation model in which LLVM's JIT can load code, for a target of this name."""
    return "static" if architecture.startswith("x86") else "default"
