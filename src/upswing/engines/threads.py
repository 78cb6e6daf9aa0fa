"""How many threads torch may use while Upswing works."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from upswing.nn.policy import Policy

SMALL_POLICY = 300_000  # Below this many weights, waking a second thread costs more than it saves.


@contextmanager
def torch_threads(threads: int | None, policy: Policy) -> Iterator[None]:
    """Use `threads` inside the block, and leave the user's setting as it was. None picks by the policy's size."""
    before = torch.get_num_threads()
    threads = threads or (before if policy.inputs.layout.images or policy.size > SMALL_POLICY else 1)
    if threads != before:
        torch.set_num_threads(threads)
    try:
        yield
    finally:
        if threads != before:
            torch.set_num_threads(before)
