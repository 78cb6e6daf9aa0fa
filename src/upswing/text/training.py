"""What the two kinds of training share: their options, random numbers and clock, and the check for collapse."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

from upswing.base.errors import ConfigError
from upswing.base.guards import Alerts
from upswing.base.settings import checked, declared, one_of

CPU = torch.device("cpu")
COLLAPSED_BELOW = 0.5  # Of the pretrained generator's diversity.
DIVERSITY = {"entropy": "entropy per token", "distinct": "share of distinct samples"}

Config = TypeVar("Config")


def with_options(kind: type[Config], config: Config | None, options: Mapping[str, Any]) -> Config:
    """A user's `config`, or the default of its `kind`, with the fields that their keywords name."""
    options = dict(options)
    for name, (_, field) in declared(kind).items():
        if (also := field.metadata["also"]) in options:
            options[name] = one_of(**{also: options.pop(also), name: options.get(name)})
    if unknown := options.keys() - declared(kind).keys():
        raise ConfigError(f"There is no option {min(unknown)!r}. The options are: {', '.join(declared(kind))}.")
    base: Any = checked("config", config, kind | None) or kind()
    return dataclasses.replace(base, **options)


@contextmanager
def seeded(*key: int, device: torch.device = CPU) -> Iterator[np.random.Generator]:
    """A NumPy generator for `key`. Torch's global ones, which dropout uses, are seeded and then put back.

    The key is a run's seed and its step, so a checkpoint needs no generator's state.
    """
    rng = np.random.default_rng(key)
    torch_seed = int(rng.integers(2**63))
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type), torch.enable_grad():
        if accelerators:
            torch.manual_seed(torch_seed)
        else:
            torch.default_generator.manual_seed(torch_seed)
        yield rng


class Stopwatch:
    """Where the time goes, for the progress display."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, part: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds[part] += time.perf_counter() - began

    def read(self) -> dict[str, float]:
        return self._seconds


def check_diversity(
    alerts: Alerts, when: str, now: Mapping[str, float], first: Mapping[str, float], advice: str
) -> None:
    """Compare an update's metrics with the first one's, whose samples are the pretrained model's."""
    for metric, name in DIVERSITY.items():
        if now[metric] < COLLAPSED_BELOW * first[metric]:
            alerts.warn(
                "collapse",
                f"By {when} the {name} has fallen from {first[metric]:.3g} to {now[metric]:.3g}: "
                f"the model is collapsing onto a few texts. {advice}",
            )
