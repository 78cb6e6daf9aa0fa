"""The CPU cores that this process may use."""

import math
import os
from contextlib import suppress
from pathlib import Path

QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    """The cores that this process is allowed on, or fewer under a container's CPU limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # With no limit the file is missing, or says "max".
        allowed, period = map(int, QUOTA.read_text().split())
        cores = min(cores, math.ceil(allowed / period))
    return cores
