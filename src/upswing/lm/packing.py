"""Many texts as one row with no padding, in which a beginning that they share stands once.

The tokens of sorted texts form a tree, laid out depth first. Each attends to its ancestors alone, and its position is
its depth. So a system prompt is read once for a batch, a prompt once for its group, and a conversation once for all
its turns. The plain twin is `PlainDecoder`.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from upswing.lm.decoders import Rows


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two texts begin with alike."""
    unlike = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(unlike, min(len(first), len(second)))


def packs(rows: Rows, most: int) -> Iterator[list[int]]:
    """Positions of `rows`, sorted, in runs whose tree has `most` tokens at most, or else a single row."""
    pack: list[int] = []
    size = 0
    for place in sorted(range(len(rows)), key=lambda place: list(rows[place])):
        size += len(rows[place]) - (shared_length(rows[pack[-1]], rows[place]) if pack else 0)
        if pack and size > most:
            yield pack
            pack, size = [], len(rows[place])
        pack.append(place)
    if pack:
        yield pack


def read_packed(network: Any, rows: Rows) -> tuple[Tensor, list[list[int]]]:
    """The features `[L, F]` after each token of the tree of `rows`, and which of them are each row's."""
    tokens, depths, paths = list[int](), list[int](), list[list[int]]()
    for before, row in zip([(), *rows], rows, strict=False):
        shared = shared_length(before, row)
        paths.append((paths[-1][:shared] if paths else []) + list(range(len(tokens), len(tokens) + len(row) - shared)))
        tokens += row[shared:]
        depths += range(shared, len(row))
    last = torch.zeros(len(tokens), dtype=torch.int64, device="cpu")  # Each token's last descendant.
    for path in paths:
        last[path] = last[path].clamp(min=path[-1])
    order = torch.arange(len(tokens), device=network.device)
    is_hidden = (order[:, None] < order) | (order[:, None] > last.to(order))
    mask = torch.zeros_like(is_hidden, dtype=network.dtype).masked_fill_(is_hidden, torch.finfo(network.dtype).min)
    inputs = {"input_ids": order.new_tensor([tokens]), "position_ids": order.new_tensor([depths])}
    return network(**inputs, attention_mask=mask[None, None], use_cache=False, return_dict=True)[0][0], paths
