"""How an update's time and memory grow with the envs, the width and the sequence length, on both engines.

Each figure comes from a process of its own. Memory is the peak over that of a process with a tiny trainer.

    python benchmarks/sizes.py
"""

import multiprocessing
import resource
import statistics
from dataclasses import replace

from measure import cpu_seconds, print_head, print_row, use_one_core
from workloads import PRECISIONS, WORKLOADS, make_trainer

MLP, LSTM = WORKLOADS["mlp"], WORKLOADS["lstm"]
CASES = [
    ("`mlp`", MLP),
    ("160 envs", replace(MLP, envs=160)),
    ("Width 640", replace(MLP, network=replace(MLP.network, hidden=(640, 640)))),
    ("Width 2,048", replace(MLP, network=replace(MLP.network, hidden=(2048, 2048)))),
    ("`lstm`", LSTM),
    ("160 envs", replace(LSTM, envs=160)),
    ("Width 640", replace(LSTM, network=replace(LSTM.network, hidden=(640,), memory_size=640))),
    ("1,280 steps", replace(LSTM, rollout_steps=1280)),
]


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def measure(work, engine, precision):
    use_one_core()
    tiny = replace(work, envs=4, rollout_steps=8, network=replace(work.network, hidden=(64,), memory_size=64))
    make_trainer(tiny, engine=engine, precision=precision).step()
    before, trainer = peak_megabytes(), make_trainer(replace(work, lr=1e-4), engine=engine, precision=precision)
    trainer.step()
    times = [cpu_seconds(trainer.step)]
    while sum(times) < 2:
        times.append(cpu_seconds(trainer.step))
    return statistics.median(times) * 1e3, peak_megabytes() - before


def main():
    sides = [*(("native", precision) for precision in PRECISIONS), ("torch", "float32")]
    heads = [head for engine, precision in sides for head in (f"{engine.title()}, {precision}, ms", "MB")]
    print_head("Size", *heads, "`auto` picks")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for label, work in CASES:
            figures = [f"{x:,.0f}" for side in sides for x in pool.apply(measure, (work, *side))]
            print_row(label, *figures, pool.apply(choice, (work,)))


def choice(work):
    return make_trainer(work, engine="auto").engine_name


if __name__ == "__main__":
    main()
