"""Upswing on a GPU, beside Stable-Baselines3 there and Upswing's engine on all CPU cores. Times are the wall clock's.

python benchmarks/gpu.py [--device cuda] [--only wide atari]
"""

import argparse
import functools
import statistics
import time
from dataclasses import replace

import torch
from measure import print_head, print_row
from speed import StableBaselines
from workloads import WORKLOADS, make_trainer

import upswing as up
from upswing.base.cores import usable_cores
from upswing.engines.choice import has_bf16, usable_device

LSTM = WORKLOADS["lstm"]
CASES = {
    "wide": WORKLOADS["wide"],
    "wide-lstm": replace(LSTM, envs=2048, rollout_steps=32, epochs=2),
    "atari": WORKLOADS["atari"],
}
ESTIMATORS = {"gae": functools.partial(up.returns.gae, gamma=0.99, lam=0.95), "upgo": up.returns.upgo}


def seconds(work, device, repeats):
    """The median of `repeats` calls after a first one, each with the wait for the device."""
    times = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def contenders(work, device):
    on_device = functools.partial(make_trainer, work, engine="torch", threads=None, device=str(device))
    yield f"Stable-Baselines3 on {device}", StableBaselines(work, device).update
    yield f"Upswing on {device}", on_device().step
    if has_bf16(device):
        yield f"Upswing on {device}, bf16", on_device(precision="bf16").step
    yield f"Upswing on {usable_cores()} CPU cores", make_trainer(work, engine="auto", threads=usable_cores()).step


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    device = usable_device(arguments.device)

    print_head("Workload", "Contender", "Steps/s")
    for name in arguments.only:
        steps = CASES[name].envs * CASES[name].rollout_steps
        for contender, update in contenders(CASES[name], device):
            print_row(name, contender, f"{steps / seconds(update, device, arguments.repeats):,.0f}")

    print_head("Estimator, 128 steps of 4,096 envs", f"On {device}, ms", "On the CPU, ms")
    steps = [*torch.randn(3, 128, 4096), *(torch.rand(2, 128, 4096) < 0.01)]
    for name, estimate in ESTIMATORS.items():
        calls = (functools.partial(estimate, *(part.to(where) for part in steps)) for where in (device, "cpu"))
        print_row(name, *(f"{1000 * seconds(call, device, 20):.2f}" for call in calls))


if __name__ == "__main__":
    main()
