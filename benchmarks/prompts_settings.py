"""What the main settings are worth on BANKING77's dev split, in seconds and with no language model.

    python benchmarks/prompts_settings.py FOLDER [--seeds 0 1 2]

The reward is 1 when the example has the question's label, because distilgpt2 nearly always copies that label.
"""

import argparse
import statistics
from pathlib import Path

import torch

from upswing.prompts import Example, Learning, fit, read_examples
from upswing.prompts.models.encoders import PretrainedEncoder
from upswing.prompts.options import DEFAULT_ENCODER

PLAIN = {"imagined": 0, "phrases": 0, "round_calls": 1}
CHANGES = [
    {"train_calls": 2500},
    {"train_calls": 400},
    PLAIN,
    PLAIN | {"beta": 1.0},
    PLAIN | {"algo": "reinforce"},
    {"rounds": 0},
]


def same_label(question: Example, shots: list[Example]) -> float:
    return float(shots[0].output == question.output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    torch.set_num_threads(1)
    pool, train, dev = (read_examples(options.folder / f"{split}.jsonl") for split in ("pool", "train", "dev"))
    pretrained, embedded = PretrainedEncoder(DEFAULT_ENCODER), {}

    def encoder(texts: list[str]) -> torch.Tensor:
        if tuple(texts) not in embedded:
            embedded[tuple(texts)] = pretrained(texts)
        return embedded[tuple(texts)]

    for change in CHANGES:
        learning, scores = Learning(**change, fixed_calls=0), []
        for seed in options.seeds:
            selector = fit(
                pool, train, same_label, dev=dev, learning=learning, encoder=encoder, seed=seed, progress=False
            )
            scores.append(100 * selector.report.scores["dev"]["learnt"].mean)
        print(
            f"{change}: {statistics.mean(scores):.1f}% ({min(scores):.1f} to {max(scores):.1f})",
            flush=True,
        )


if __name__ == "__main__":
    main()
