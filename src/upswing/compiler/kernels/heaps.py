"""The heaps of compiled envs: playing steps on them, copying them, and collecting their garbage.

A heap begins with the words below. Blocks follow, each with two words before its address: its size in bytes with those,
and how many cells it begins with. A cell is a tag and a payload, which is a block's address if the tag is odd. The
upper half of the second word numbers the Python object that the block was copied from.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from upswing.compiler.kernels.jit import Array, cgutils, intrinsic, kernel, types
from upswing.compiler.program import invoke

TOP, LIMIT, COLLECT_AT, ROOT, FIRST_BLOCK = 0, 8, 16, 24, 40  # Offsets. ROOT is the cell that holds the env.
HEADER = 16
LEAST_GARBAGE = 4096  # Bytes. With little more, all heaps together stay in the CPU's cache.
REASON, LINKS, HEAP, ENV, STEP, ENTRY = range(WORDS := 6)  # The words that a compiled step is called with.


@intrinsic
def _word(_: Any, address: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.load(builder.inttoptr(given[0], ir.IntType(64).as_pointer()))

    return types.int64(types.int64), build


@intrinsic
def _set_word(_: Any, address: Any, word: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, given: Any) -> None:
        builder.store(given[1], builder.inttoptr(given[0], ir.IntType(64).as_pointer()))

    return types.void(types.int64, types.int64), build


@intrinsic
def _copy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, given: Any) -> None:
        cgutils.raw_memcpy(builder, *(builder.inttoptr(each, cgutils.voidptr_t) for each in given[:2]), given[2], 1)

    return types.void(types.int64, types.int64, types.int64), build


@kernel
def play(words: Array, heaps: Array, scratch: int, first: int, steps: Array) -> None:
    """Take each of `steps` in the envs numbered from `first`, whose `heaps` are given by address.

    It stops at one that needs Python, and does nothing more until `words[REASON]` is cleared.
    """
    for step in steps:
        for k in range(len(heaps)):
            if words[REASON]:
                return
            heap = heaps[k]
            words[HEAP], words[ENV], words[STEP] = heap, first + k, step
            invoke(words[ENTRY], np.int64(words.ctypes.data), step)
            if not words[REASON] and _word(heap + TOP) > _word(heap + COLLECT_AT):
                _collect(heap, scratch)


@kernel
def copy_heaps(homes: Array, sources: Array, targets: Array) -> None:
    """All are addresses. A copy keeps the pointers that it had at its home, so only there can it be played."""
    for k in range(len(homes)):
        _copy(targets[k], sources[k], _word(sources[k] + TOP) - homes[k])


@kernel
def copy_regions(regions: Array, source: int, target: int) -> None:
    """Each row has some addresses, of which these are two columns, and last a size."""
    for region in regions:
        _copy(region[target], region[source], region[-1])


@kernel
def find_blocks(heaps: Array, originals: Array, found: Array) -> None:
    """In each heap, the address of the block that was copied from the Python object of that number, or 0."""
    for k in range(len(heaps)):
        block = heaps[k] + FIRST_BLOCK
        while block < _word(heaps[k] + TOP) and _word(block + 8) >> 32 != originals[k]:
            block += _word(block)
        found[k] = block + HEADER if block < _word(heaps[k] + TOP) else 0


@kernel
def _collect(heap: int, scratch: int) -> None:
    """Cheney's algorithm: what can be reached is copied to `scratch`, with the addresses that it will have at home."""
    end, scanned, used = _word(heap + TOP), FIRST_BLOCK, FIRST_BLOCK
    cell, cells = heap + ROOT, 1
    while cells or scanned < used:
        if not cells:
            cell, cells = scratch + scanned + HEADER, _word(scratch + scanned + 8) & 0xFFFFFFFF
            scanned += _word(scratch + scanned)
            continue
        block = _word(cell + 8) - HEADER
        if _word(cell) & 1 and heap <= block < end:
            size = _word(block)
            if size > 0:  # Otherwise it has been copied, and this is minus its new address.
                _copy(scratch + used, block, size)
                _set_word(block, -(heap + used + HEADER))
                used += size
            _set_word(cell + 8, -_word(block))
        cell, cells = cell + 16, cells - 1
    _copy(heap + FIRST_BLOCK, scratch + FIRST_BLOCK, used - FIRST_BLOCK)
    _set_word(heap + TOP, heap + used)
    _set_word(heap + COLLECT_AT, heap + 2 * used + LEAST_GARBAGE)
