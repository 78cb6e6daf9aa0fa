"""How many threads an engine uses."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from upswing.nn.policy import Policy

SMALL_POLICY = 300_000  # Below this many weights, waking a second thread costs more than it saves.


def thread_count(threads: int | None, policy: Policy) -> int:
    """`threads` if it is given. Otherwise one for a small policy, and torch's own setting for a large one."""
    return threads or (torch.get_num_threads() if policy.inputs.layout.images or policy.size > SMALL_POLICY else 1)


@contextmanager
def torch_threads(threads: int | None, policy: Policy) -> Iterator[None]:
    """Let torch use `thread_count` inside the block, and leave the user's setting as it was."""
    before, threads = torch.get_num_threads(), thread_count(threads, policy)
    if threads != before:
        torch.set_num_threads(threads)
    try:
        yield
    finally:
        if threads != before:
            torch.set_num_threads(before)
