"""Tuning a model, side by side with TRL's `GRPOTrainer`: time, memory, and reward after equal samples.

    python benchmarks/text_tune.py --trl-python ENV/bin/python [--model NAME] [--steps 16] [--float32]

A step is 8 prompts x 4 completions of 24 tokens, on all weights, with no KL and a constant learning rate. The reward
differs within every group, so that no row can be skipped. TRL keeps its other defaults. Each side has a process to
itself, on one core. `--float32` is a CPU without bf16: both sides compute in float32, and torch is held to AVX2.
"""

import argparse
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

from measure import print_head, print_row, use_one_core

LR, PROMPTS_A_STEP, GROUP, TOKENS = 5e-5, 8, 4, 24
SUBJECTS = ("The film", "My neighbour", "The new library in our town", "This old recipe", "The last train of the day")
VERBS = ("was", "has always been", "seemed to most of us", "is, as far as anyone can tell,")
PROMPTS = [f"{subject} {verb}" for subject in SUBJECTS for verb in VERBS] * 2


def score(completion):
    """Up to three of the word "and" count, and the share of the letter e breaks ties."""
    return min(completion.split().count("and"), 3) / 3 + 0.1 * completion.count("e") / max(len(completion), 1)


def run_upswing(flags, record):
    from upswing import text

    text.tune(
        flags.model,
        PROMPTS,
        lambda prompt, completion: score(completion),
        steps=flags.steps,
        batch_size=PROMPTS_A_STEP,
        group_size=GROUP,
        max_new_tokens=TOKENS,
        lr=LR,
        kl_weight=0,
        chat=False,
        precision="float32" if flags.float32 else "auto",
        seed=flags.seed,
        progress=False,
        callback=lambda metrics: record(metrics["reward"]),
    )


def run_trl(flags, record):
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    class Recorder(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            if "reward" in logs:
                record(logs["reward"])

    def reward(completions, **_):
        return list(map(score, completions))

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            max_steps=flags.steps,
            per_device_train_batch_size=PROMPTS_A_STEP * GROUP,
            num_generations=GROUP,
            max_completion_length=TOKENS,
            learning_rate=LR,
            lr_scheduler_type="constant",
            use_cpu=True,
            seed=flags.seed,
            logging_steps=1,
            save_strategy="no",
            **({"bf16": False} if flags.float32 else {}),
        )
        prompts = Dataset.from_dict({"prompt": PROMPTS})
        GRPOTrainer(flags.model, reward, args=config, train_dataset=prompts, callbacks=[Recorder()]).train()


def run_side(flags):
    """Print each step's CPU seconds but the first's, which warms up, its mean reward, and the peak memory."""
    clock, rewards = [], []

    def record(reward):
        clock.append(time.process_time())
        rewards.append(reward)

    {"upswing": run_upswing, "trl": run_trl}[flags.side](flags, record)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
    seconds = [after - before for before, after in itertools.pairwise(clock)]
    print("\n" + json.dumps({"seconds": seconds, "rewards": rewards, "gigabytes": peak}))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trl-python", default=sys.executable, help="The Python of an environment that has TRL.")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--float32", action="store_true")
    parser.add_argument("--side", choices=("upswing", "trl"), help="Run only this one, and print JSON.")
    flags = parser.parse_args()
    if flags.side:
        return run_side(flags)

    use_one_core()
    older_cpu = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
    environment, results = os.environ | (older_cpu if flags.float32 else {}), {}
    print_head("", "CPU seconds a step", "Peak GB", "Reward, first 4 steps", "Reward, last 4 steps")
    for side, python in (("upswing", sys.executable), ("trl", flags.trl_python)):
        command = [python, __file__, *sys.argv[1:], "--side", side]
        output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
        result = json.loads(output.splitlines()[-1])
        results[side] = seconds, peak = statistics.median(result["seconds"]), result["gigabytes"]
        first, last = statistics.mean(result["rewards"][:4]), statistics.mean(result["rewards"][-4:])
        print_row(side, f"{seconds:.2f}", f"{peak:.2f}", f"{first:.3f}", f"{last:.3f}")
    ours, theirs = results.values()
    return print(f"\nUpswing is {theirs[0] / ours[0]:.1f}x as fast, in {ours[1] / theirs[1]:.0%} of the memory.")


if __name__ == "__main__":
    main()
