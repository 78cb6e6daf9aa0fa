"""What the benchmarks share: one pinned core, CPU-side timing, and tables in Markdown."""

import compileall
import importlib.util
import json
import math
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


def write_bytecode():
    """As pip does on installing. A checkout under PYTHONDONTWRITEBYTECODE would be parsed anew by every process."""
    compileall.compile_dir(Path(importlib.util.find_spec("upswing").origin).parent, quiet=2)


def cpu_seconds(work, clock=time.process_time):
    began = clock()
    work()
    return clock() - began


def stopwatch(work, clock=time.process_time):
    """A function that gives the CPU time of one call, warmed up. Short calls are timed in bunches."""
    work()
    bunch = max(1, int(0.01 / max(cpu_seconds(work, clock), 1e-6)))
    return lambda: cpu_seconds(lambda: [work() is None for _ in range(bunch)], clock) / bunch


def median_seconds(*works, turns=25, within=math.inf, clock=time.process_time):
    """The median CPU time of each. They take turns, so that a change in the machine's speed falls on all of them.

    No further turn begins once the turns have taken `within` seconds.
    """
    watches = [stopwatch(work, clock) for work in works]
    rounds, deadline = [], clock() + within
    while len(rounds) < turns and clock() < deadline:
        rounds.append([watch() for watch in watches])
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
