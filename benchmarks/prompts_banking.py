"""Learnt selection on BANKING77 with distilgpt2, through the command.

    python benchmarks/prompts_banking.py FOLDER [--seeds 0 1 2] [--cache FILE] [THE COMMAND'S FLAGS]

FOLDER holds pool.jsonl, train.jsonl, dev.jsonl and test.jsonl; docs/prompts.md says how they are made. All
seeds share one cache of answers, so only a first run with a new cache shows the full time. Counts of calls
ignore it.
"""

import argparse
import contextlib
import io
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch

from upswing.cli import main as upswing


def run(folder: Path, seed: int, scratch: Path, flags: list[str]) -> dict:
    files = [f"--{split}={folder / split}.jsonl" for split in ("pool", "train", "dev", "test")]
    model = ["--model=hf:distilbert/distilgpt2", r"--template=Message: {input}\nIntent: {output}"]
    place = [f"--seed={seed}", f"--run-dir={scratch / str(seed)}"]
    began = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if code := upswing(["prompts", "train", *files, *model, *place, "--json", *flags]):
            raise SystemExit(code)
    table, _, result = output.getvalue().strip().rpartition("\n")
    print(f"Seed {seed}, {time.process_time() - began:.0f} CPU seconds. {table}\n", flush=True)
    return json.loads(result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--cache", type=Path)
    options, flags = parser.parse_known_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        flags.append(f"--cache={options.cache or Path(name, 'answers.sqlite')}")
        results = [run(options.folder, seed, Path(name), flags) for seed in options.seeds]
    accuracies = [100 * result["scores"]["test"]["learnt"]["mean"] for result in results]
    calls = max(sum(result["train_calls"].values()) for result in results)
    print(f"Test accuracy {statistics.mean(accuracies):.1f}% (lowest {min(accuracies):.1f}%), ", end="")
    print(f"with {calls:,} distinct training calls at most, the fixed set's search included.")


if __name__ == "__main__":
    main()
