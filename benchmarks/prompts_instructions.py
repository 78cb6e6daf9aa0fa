"""Choosing among five instructions on TREC in one run, against a run for each of them.

    python benchmarks/prompts_instructions.py FOLDER [--steps 600] [--seeds 0 1 2]

FOLDER is as for prompts_tasks.py. A run of one instruction learns from `steps` calls. The run of all five is capped at
a third of what those five took in all. Cells are the selector's accuracy on the 500 test questions, which neither sees.
"""

import argparse
import statistics
from pathlib import Path

import torch
from measure import print_head, print_row
from prompts_predictor import remembering
from prompts_tasks import TASKS

from upswing.prompts import Labels, LocalModel, ModelReward, Template, fit, read_examples
from upswing.prompts.models.encoders import PretrainedEncoder
from upswing.prompts.options import DEFAULT_ENCODER

MODEL, EXAMPLE, USUAL = TASKS["trec"]
INSTRUCTIONS = (
    "Label the question.",
    "What is the question asking for? Options: abbreviation, description, entity, person, location, number.",
    USUAL,
    "Do not answer the question. Say what kind of thing its answer would be.",
    "Is the answer a person, a location, a number, an entity, a description or an abbreviation?",
)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--cache", help="An SQLite file that keeps the model's answers.")
    flags = parser.parse_args()
    torch.set_num_threads(1)

    pool, train, dev, test = (
        read_examples(flags.folder / f"{name}.jsonl") for name in ("pool", "train", "dev", "test")
    )
    model, labels = LocalModel(MODEL), Labels(each.output for each in pool)
    encoder = remembering(PretrainedEncoder(DEFAULT_ENCODER))

    def run(instruction, seed, **budget):
        template = Template(EXAMPLE, instruction=instruction)
        reward = ModelReward(model, template=template, scorer=labels, cache=flags.cache)
        selector = fit(
            pool, train, reward, dev=dev, zero_shot=True, encoder=encoder, seed=seed, progress=False, **budget
        )
        reward = ModelReward(model, template=selector.template, scorer=labels, cache=flags.cache)
        scores = reward.scores(list(zip(test, selector.select_many(test), strict=True)))
        return statistics.mean(score for _, score in scores), selector

    print_head("Seed", "Each of the five", "Their calls", "One run of all", "Its calls", "Its choice")
    for seed in flags.seeds:
        alone = [run(instruction, seed, steps=flags.steps) for instruction in INSTRUCTIONS]
        calls = sum(selector.report.calls for _, selector in alone)
        score, selector = run(INSTRUCTIONS, seed, max_calls=calls // 3)
        each, choice = (
            ", ".join(f"{own:.1%}" for own, _ in alone),
            INSTRUCTIONS.index(selector.template.instruction) + 1,
        )
        print_row(seed, each, f"{calls:,}", f"{score:.1%}", f"{selector.report.calls:,}", choice)


if __name__ == "__main__":
    main()
