"""Two threads against one on the native engine: with both cores free, and with another program busy on one of them.

The two take turns. Times are the wall clock's, summed, so that every stall counts.

    python benchmarks/threads.py
"""

import os
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch
from measure import print_head, print_row
from workloads import WORKLOADS, make_trainer

from upswing.compiler.threads import ThreadPool
from upswing.envs.compiled.batch import CompiledEnvs

SECONDS, TURN_SECONDS, WARM_UP = 4, 0.25, 20


@contextmanager
def busy_core():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def speeds(work):
    """Steps per second with one thread and with two."""
    trainers = [make_trainer(work, threads=threads) for threads in (1, 2)]
    steps, seconds = [0, 0], [0.0, 0.0]
    for trainer in trainers * WARM_UP:
        trainer.step()
    while min(seconds) < SECONDS:
        for k, trainer in enumerate(trainers):
            before, began = trainer.steps, time.perf_counter()
            while time.perf_counter() - began < TURN_SECONDS:
                trainer.step()
            steps[k], seconds[k] = steps[k] + trainer.steps - before, seconds[k] + time.perf_counter() - began
    return [count / spent for count, spent in zip(steps, seconds, strict=True)]


def weights_after_training(work):
    trainer = make_trainer(work, threads=2)
    while trainer.steps < 40_000:
        trainer.step()
    return torch.nn.utils.parameters_to_vector(trainer.policy.parameters())


def serial_share(work):
    """The share of an update on one thread that is outside the calls which further threads would divide, and the part
    of it that goes to checking the compiled env against Python."""
    trainer, spent, shares = make_trainer(work), {}, []

    def timed(owner, name):
        call = getattr(owner, name)

        def wrapper(*arguments):
            began, result = time.perf_counter(), call(*arguments)
            spent[owner] += time.perf_counter() - began
            return result

        return patch.object(owner, name, wrapper)

    for _ in range(WARM_UP):
        trainer.step()
    with timed(ThreadPool, "run"), timed(CompiledEnvs, "begin"), timed(CompiledEnvs, "finish"):
        for _ in range(work.updates):
            spent, began = {ThreadPool: 0, CompiledEnvs: 0}, time.perf_counter()
            trainer.step()
            whole = time.perf_counter() - began
            shares.append((1 - spent[ThreadPool] / whole, spent[CompiledEnvs] / whole))
    return map(statistics.median, zip(*shares, strict=True))


def main():
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-2:])
    print_head("Workload", "Other core", "One thread, steps/s", "Two threads", "Ratio", "Same weights again")
    for name in ("mlp", "lstm", "wide"):
        work, first = WORKLOADS[name], weights_after_training(WORKLOADS[name])
        for label, load in (("free", nullcontext), ("busy", busy_core)):
            with load():
                (one, two), again = speeds(work), weights_after_training(work)
            same = "yes" if torch.equal(first, again) else "no"
            print_row(f"`{name}`", label, f"{one:,.0f}", f"{two:,.0f}", f"{two / one:.2f}x", same)
    print_head("Workload", "Serial share", "The env's check", "Worked out for 16 cores")
    for name in ("mlp", "lstm", "wide"):
        serial, check = serial_share(WORKLOADS[name])
        limit = f"{1 / (serial + (1 - serial) / 16):.1f}x" if name == "wide" else ""
        print_row(f"`{name}`", f"{serial:.1%}", f"{check:.1%}", limit)


if __name__ == "__main__":
    main()
