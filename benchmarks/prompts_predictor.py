"""The Gaussian-process predictor against plain AWR, at equal calls to a real model.

    python benchmarks/prompts_predictor.py {banking77,trec,polarity} FOLDER [--calls 600] [--seeds 0 1 2]

Plain AWR is `imagined=0`. Cells are the learnt policy's accuracy on the first 500 test questions, whichever method
the run would have kept. FOLDER is as for prompts_tasks.py.
"""

import argparse
import statistics
from pathlib import Path

import torch
from measure import print_head, print_row
from prompts_tasks import TASKS

from upswing.prompts import Labels, Learning, LocalModel, ModelReward, Template, fit, read_examples
from upswing.prompts.models.encoders import PretrainedEncoder
from upswing.prompts.options import DEFAULT_ENCODER

ARMS = {"With the predictor": {}, "Plain AWR": {"imagined": 0}, "Nearest neighbour": {"rounds": 0}}


def remembering(encoder):
    embedded = {}

    def embed(texts):
        if tuple(texts) not in embedded:
            embedded[tuple(texts)] = encoder(texts)
        return embedded[tuple(texts)]

    return embed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--calls", type=int, default=600)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--cache", help="An SQLite file that keeps the model's answers.")
    flags = parser.parse_args()
    torch.set_num_threads(1)

    pool, train, test = (read_examples(flags.folder / f"{split}.jsonl") for split in ("pool", "train", "test"))
    (model, example, instruction), test = TASKS[flags.task], test[:500]
    template, labels = Template(example, instruction=instruction), Labels(each.output for each in pool + train)
    reward = ModelReward(LocalModel(model), template=template, scorer=labels, cache=flags.cache)
    encoder = remembering(PretrainedEncoder(DEFAULT_ENCODER))

    print_head(f"{flags.task}, {flags.calls:,} calls", *(f"Seed {seed}" for seed in flags.seeds), "Mean")
    for arm, change in ARMS.items():
        learning, scores = Learning(train_calls=flags.calls, fixed_calls=0, **change), []
        for seed in flags.seeds:
            options = {"dev": test[:2], "learning": learning, "encoder": encoder, "seed": seed, "progress": False}
            selector = fit(pool, train, reward, **options)
            selector.method = "learnt"
            trials = list(zip(test, selector.select_many(test), strict=True))
            scores.append(statistics.mean(score for _, score in reward.scores(trials)))
        print_row(arm, *(f"{score:.1%}" for score in [*scores, statistics.mean(scores)]))


if __name__ == "__main__":
    main()
