"""The CPU cores that this process may use."""

import math
import multiprocessing
import os
import time
from contextlib import suppress
from pathlib import Path

QUOTA = Path("/sys/fs/cgroup/cpu.max")
LOAD = Path("/proc/loadavg")
LOOKS, SECONDS_BETWEEN = 5, 0.002


def usable_cores() -> int:
    """The cores that this process is allowed on, or fewer under a container's CPU limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # With no limit the file is missing, or says "max".
        allowed, period = map(int, QUOTA.read_text().split())
        cores = min(cores, math.ceil(allowed / period))
    return cores


def unshared_cores() -> int:
    """Those that it may take unasked. A subprocess has one, since whoever started it has shared the cores out.

    Launchers of other kinds, such as Ray and torchrun, give each process's share as `OMP_NUM_THREADS`.
    """
    if multiprocessing.parent_process():
        return 1
    share = os.environ.get("OMP_NUM_THREADS", "")
    return min(usable_cores(), max(1, int(share))) if share.isdecimal() else usable_cores()


def idle_cores() -> int:
    """Those of them for which no other thread is asking just now. Only Linux tells, so elsewhere it is one."""
    cores, running = unshared_cores(), []
    if cores == 1 or not LOAD.exists():
        return 1
    for _ in range(LOOKS):
        running.append(int(LOAD.read_text().split()[3].partition("/")[0]))
        time.sleep(SECONDS_BETWEEN)
    return max(1, min(cores, (os.cpu_count() or 1) - (min(running) - 1)))
