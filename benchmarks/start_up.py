"""Bare `upswing train` as a user runs it, on one core: its result, time and memory, and how soon it starts.

python benchmarks/start_up.py [--seeds 5] [--start-up-only]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import print_head, print_row, use_one_core, write_bytecode

FIRST_UPDATE = """
import time, torch
began = time.perf_counter()
import upswing
upswing.Trainer("upswing/StatelessCartPole-v0", seed=0).step()
print(time.perf_counter() - began)
"""


def python(*arguments, **environment):
    """Its last line of output, its wall time, and its peak resident memory in MB."""
    began = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, *arguments], env=os.environ | environment, text=True, **pipes) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"python {' '.join(arguments)} failed.")
    return output.splitlines()[-1], time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e6


def print_first_runs(seeds, scratch):
    cache = {"NUMBA_CACHE_DIR": str(Path(scratch, "first-runs"))}
    runs = [("0, nothing cached", ["--seed", "0"])]
    runs += [(seed, ["--seed", str(seed)]) for seed in range(seeds)]
    runs += [("0, `--memory none`", ["--seed", "0", "--memory", "none"])]
    print_head("Seed", "Evaluation mean", "Training, s", "Whole command, s", "Peak memory, MB")
    for number, (label, flags) in enumerate(runs):
        folder = str(Path(scratch, str(number)))
        trained, wall, memory = python("-m", "upswing", "train", *flags, "--run-dir", folder, "--json", **cache)
        mean = json.loads(python("-m", "upswing", "eval", folder, "--json", **cache)[0])["mean"]
        print_row(label, f"{mean:.1f}", f"{json.loads(trained)['seconds']:.1f}", f"{wall:.1f}", f"{memory:.0f}")


def print_start_up(scratch):
    cache = {"NUMBA_CACHE_DIR": str(Path(scratch, "start-up"))}
    cold, *warm = (float(python("-c", FIRST_UPDATE, **cache)[0]) for _ in range(4))
    print_head("Start-up", "Seconds")
    print_row("From importing torch to the end of the first update, nothing cached", f"{cold:.1f}")
    print_row("The same with cached kernels", f"{statistics.median(warm):.2f}")
    print_row("`upswing --help`", f"{statistics.median(python('-m', 'upswing', '--help')[1] for _ in range(5)):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--start-up-only", action="store_true")
    given = parser.parse_args()
    use_one_core()
    write_bytecode()
    with tempfile.TemporaryDirectory() as scratch:
        if not given.start_up_only:
            print_first_runs(given.seeds, scratch)
        print_start_up(scratch)


if __name__ == "__main__":
    main()
