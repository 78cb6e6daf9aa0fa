"""What tuning on the defaults teaches two real models, judged on prompts that they never trained on.

    python benchmarks/text_tune_learning.py sentiment     # distilgpt2, by the SST-2 classifier
    python benchmarks/text_tune_learning.py sums          # SmolLM2-135M-Instruct: the right number and nothing else

Training stops early once three steps have a mean reward of 0.95.
Samples are drawn at temperature 1. KL is in nats for a whole completion, from the starting model.
"""

import argparse
import itertools
import random
import re
import statistics
import time

import numpy as np
import torch
from measure import print_head, print_row
from transformers import AutoModelForCausalLM, pipeline

from upswing import text
from upswing.lm.codec import Codec
from upswing.text.tuning.prompts import PromptEncoder
from upswing.text.tuning.rows import RowReader
from upswing.text.tuning.sampler import Sampler

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
HELD_OUT, EACH = 40, 4
ENOUGH = 0.95
THINGS = (
    "film", "hotel", "book", "meal", "concert", "phone", "train", "teacher", "garden", "match", "museum", "album",
    "holiday", "office", "town", "play", "lecture", "car", "shop", "show", "neighbour", "recipe", "interview", "party",
    "beach", "library", "game", "doctor", "flight", "story",
)  # fmt: skip
OPENINGS = ("The {} was", "I thought the {}", "This {} is", "After the {}, we", "My friend said the {}")


def sentiment():
    """No held-out prompt names a thing that a training prompt does."""
    rows = [{"prompt": opening.format(thing)} for thing in THINGS for opening in OPENINGS]

    def positive(rows, completions):
        return [answer["label"] == "POSITIVE" for answer in pipeline("text-classification", SST2)(completions)]

    options = {"steps": 40, "max_new_tokens": 24}
    return "distilbert/distilgpt2", rows, text.Classifier(SST2, "positive"), [positive], options


def sums():
    pairs = list(itertools.combinations_with_replacement(range(1, 21), 2))
    random.Random(0).shuffle(pairs)
    rows = [{"prompt": f"What is {a} + {b}? Reply with the number only.", "answer": str(a + b)} for a, b in pairs]

    def last_number(completion):
        return "".join(re.findall(r"\d+", completion)[-1:])

    def reward(prompt, completion, answer):
        """Half for ending on the right number, and half for how little else there is."""
        last = last_number(completion)
        return (last == answer) / 2 + len(last) / max(len(completion.strip()), 1) / 2

    def right(rows, completions):
        return [last_number(completion) == row["answer"] for row, completion in zip(rows, completions, strict=True)]

    def right_and_bare(rows, completions):
        return [completion.strip() == row["answer"] for row, completion in zip(rows, completions, strict=True)]

    options = {"steps": 6, "max_new_tokens": 12, "chat": True}
    return "HuggingFaceTB/SmolLM2-135M-Instruct", rows, reward, [right, right_and_bare], options


def main():
    tasks = {"sentiment": sentiment, "sums": sums}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--run-dir")
    flags = parser.parse_args()
    torch.set_num_threads(1)

    (name, rows, reward, checks, options), began = tasks[flags.task](), time.process_time()
    rewards = []

    def has_learnt(metrics):
        rewards.append(metrics["reward"])
        return sum(rewards[-3:]) / 3 >= ENOUGH

    options["steps"] = flags.steps or options["steps"]
    options |= {"seed": flags.seed, "run_dir": flags.run_dir, "callback": has_learnt}
    tuned = text.tune(name, rows[HELD_OUT:], reward, **options)
    print(f"{len(rewards)} steps took {time.process_time() - began:.0f} CPU seconds.")

    held_out, length, codec = rows[:HELD_OUT], options["max_new_tokens"], Codec(tuned.tokenizer)
    ids = PromptEncoder(codec, tuned.model.config, chat="chat" in options).prompts(RowReader().read(held_out), length)
    start = Sampler(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), codec)
    print_head("", *(check.__name__ for check in checks), "KL", "Different texts", "The first three")
    for title, sampler in (("before", start), ("after", Sampler(tuned.model, codec))):
        written = sampler.generate(ids, EACH, length, 1.0, np.random.default_rng(0))
        kl = 0 if sampler is start else (written.log_prob - start.log_prob(written, 1.0, at_once=512)).sum(0).mean()
        texts = sampler.texts(written)
        shares = [statistics.mean(check([held_out[owner] for owner in written.owner], texts)) for check in checks]
        print_row(title, *(f"{share:.1%}" for share in shares), f"{kl:.2f}", len(set(texts)), texts[: 3 * EACH : EACH])


if __name__ == "__main__":
    main()
