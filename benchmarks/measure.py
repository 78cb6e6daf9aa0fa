"""What the benchmarks share: one pinned core, CPU-side timing, and tables in Markdown."""

import json
import os
import statistics
import subprocess
import time
from pathlib import Path

import torch


def use_one_core():
    """Pin this process, and any that it starts, to one core."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def cpu_seconds(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def stopwatch(work):
    """A function that gives the CPU time of one call, warmed up. Short calls are timed in bunches."""
    work()
    bunch = max(1, int(0.01 / max(cpu_seconds(work), 1e-6)))
    return lambda: cpu_seconds(lambda: [work() is None for _ in range(bunch)]) / bunch


def median_seconds(*works, turns=25):
    """The median CPU time of each. They take turns, so that a change in the machine's speed falls on all of them."""
    watches = [stopwatch(work) for work in works]
    rounds = [[watch() for watch in watches] for _ in range(turns)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def ask_jax(python, *arguments):
    """The result of `jax_peers.py`, run in the virtual environment that its pinned versions need."""
    script = Path(__file__).with_name("jax_peers.py")
    done = subprocess.run([python, script, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True)
    return json.loads(done.stdout.splitlines()[-1])


def print_head(*columns):
    print()
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
