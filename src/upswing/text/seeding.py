"""Random numbers that depend only on a run's seed and its step, so that a checkpoint needs no generator's state."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from upswing.base.settings import checked

CPU = torch.device("cpu")


def given_or_drawn(seed: int | None) -> int:
    return checked("seed", secrets.randbits(31) if seed is None else seed, int, at_least=0)


@contextmanager
def seeded(*key: int, device: torch.device = CPU) -> Iterator[np.random.Generator]:
    """A NumPy generator for `key`. Torch's global ones, which dropout uses, are seeded and then put back."""
    rng, accelerators = np.random.default_rng(key), [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type), torch.enable_grad():
        (torch.manual_seed if accelerators else torch.default_generator.manual_seed)(int(rng.integers(2**63)))
        yield rng
