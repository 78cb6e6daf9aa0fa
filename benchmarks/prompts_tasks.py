"""Learnt selection on three real tasks, through the command.

    python benchmarks/prompts_tasks.py {banking77,trec,polarity} FOLDER [--seeds 0 1 2] [--keep RUNS] [COMMAND'S FLAGS]

FOLDER holds pool.jsonl, train.jsonl, dev.jsonl and test.jsonl; docs/benchmarks/prompts.md says how they are made.
All seeds share one cache of answers, so only a first run with a new cache shows the full time. Counts of calls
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

TASKS = {  # The model, the template and the instruction.
    "banking77": ("distilbert/distilgpt2", "Message: {input}\nIntent: {output}", ""),
    "trec": (
        "google/flan-t5-small",
        "Question: {input}\nType: {output}",
        "Classify each question by the type of its answer: "
        "abbreviation, description, entity, person, location or number.",
    ),
    "polarity": ("distilbert/distilgpt2", "Review: {input}\nSentiment: {output}", ""),
}


def run(folder: Path, seed: int, runs: Path, flags: list[str]) -> dict:
    files = [f"--{split}={folder / split}.jsonl" for split in ("pool", "train", "dev", "test")]
    place = [f"--seed={seed}", f"--run-dir={runs / str(seed)}", f"--cache={runs / 'answers.sqlite'}"]
    began = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if code := upswing(["prompts", "train", *files, *place, "--json", *flags]):
            raise SystemExit(code)
    table, _, result = output.getvalue().strip().rpartition("\n")
    print(f"Seed {seed}, {time.process_time() - began:.0f} CPU seconds. {table}\n", flush=True)
    return json.loads(result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--keep", type=Path, help="A folder for the runs and their cache.")
    options, flags = parser.parse_known_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        runs, (model, template, instruction) = options.keep or Path(scratch), TASKS[options.task]
        flags = [f"--model=hf:{model}", f"--template={template}", f"--instruction={instruction}", *flags]
        tables = [run(options.folder, seed, runs, flags)["scores"]["test"] for seed in options.seeds]
    learnt = [100 * table.pop("learnt")["mean"] for table in tables]
    rivals = [100 * max(score["mean"] for score in table.values()) for table in tables]
    print(f"Test accuracy {statistics.mean(learnt):.1f}% (lowest {min(learnt):.1f}%); ", end="")
    print(f"the best other method has {statistics.mean(rivals):.1f}%.")


if __name__ == "__main__":
    main()
