"""Time and memory of a league, recorded data, a pool and a language model, at a usual size and at ten times that.

python benchmarks/growth.py [--only league data pool model]
"""

import argparse
import concurrent.futures
import multiprocessing
import statistics
import tempfile

import numpy as np
import psutil
import transformers
from measure import print_head, print_row, use_one_core

import upswing as up


class Meter:
    """A callback that notes the CPU time, and the memory of this process and its children, after each update."""

    def __init__(self):
        self.times, self.megabytes = [], 0

    def __call__(self, metrics):
        family = [own := psutil.Process(), *own.children(recursive=True)]
        self.times.append(sum(sum(each.cpu_times()[:2]) for each in family))
        self.megabytes = max(self.megabytes, sum(each.memory_full_info().pss for each in family) / 1e6)

    def result(self, last):
        """Milliseconds of each of the `last` updates, and megabytes."""
        return 1000 * statistics.mean(np.diff(self.times)[-last:]), self.megabytes


def measured(updates, *arguments, **options):
    with tempfile.TemporaryDirectory() as folder:
        trainer, meter = up.Trainer(*arguments, seed=0, run_dir=folder, progress=False, **options), Meter()
        for _ in range(updates):
            trainer.step()
        meter({})
        for _ in range(10):
            meter(trainer.step())
        trainer.close()
    return meter.result(10)


def league(size):
    return measured(size + 2, "upswing/LeducPoker-v0", league=up.League(size=size, every=1))


def data(steps):
    rng, ends = np.random.default_rng(0), np.arange(500) == 499
    episodes = [
        {"observations": rng.random((501, 3), np.float32), "actions": rng.random((500, 1), np.float32)}
        | {"rewards": rng.random(500, np.float32), "terminations": ends & False, "truncations": ends}
        for _ in range(steps // 500)
    ]
    return measured(2, "upswing/Pendulum-v1", up.AWR(), data=episodes)


def pool(envs):
    return measured(2, "CartPole-v1", up.PPO(epochs=4), vector="pool", processes=2, num_envs=envs)


def model(millions):
    """GPT-2's shapes with random weights, which cost what trained ones do, tuned with LoRA."""
    layers, width = {82: (6, 768), 774: (36, 1280)}[millions]
    made = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=layers, n_embd=width, n_head=width // 64))
    tokenizer, meter = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2"), Meter()
    sizes = {"steps": 2, "batch_size": 2, "max_new_tokens": 8, "lora_rank": 8}
    given = {"tokenizer": tokenizer, "seed": 0, "progress": False, "callback": meter}
    up.text.tune(made, ["One day", "It was"], lambda prompt, completion: len(completion), **sizes, **given)
    return meter.result(1)


CASES = {
    "league": (league, "frozen selves", 16, 160),
    "data": (data, "recorded steps", 1_000_000, 10_000_000),
    "pool": (pool, "envs", 16, 160),
    "model": (model, "million weights", 82, 774),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    print_head("Kind", "Size", "CPU ms of an update", "MB after updates")
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, use_one_core, max_tasks_per_child=1) as fresh:
        for name in parser.parse_args().only:
            case, unit, *sizes = CASES[name]
            for size in sizes:
                print_row(name, f"{size:,} {unit}", *(f"{x:,.0f}" for x in fresh.submit(case, size).result()))


if __name__ == "__main__":
    main()
