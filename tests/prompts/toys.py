"""A small task: texts of a few kinds, whose first word is the kind."""

import json
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from upswing.prompts import Example, Learning, fit, resume

KINDS = ("ant", "bee", "cat")
QUICK = Learning(rounds=12, episodes=48, updates=8, batch_size=32, lr=0.01, rank=4, fixed_calls=120)
BRIEF = replace(QUICK, rounds=3, updates=1, fixed_calls=20)


def kind(example):
    return KINDS.index(example.input.split()[0])


def encoder(texts):
    """A corner for each kind, plus a little noise that depends on the text alone."""
    noise = [np.random.default_rng(zlib.crc32(text.encode())).normal(size=5) for text in texts]
    kinds = [next(KINDS.index(word) for word in text.split() if word in KINDS) for text in texts]
    return np.eye(5)[kinds] + 0.05 * np.array(noise)


def examples(name, count):
    return [Example(f"{KINDS[i % 3]} {name} {i}", KINDS[i % 3]) for i in range(count)]


POOL, TRAIN, DEV, TEST = examples("pool", 6), examples("train", 24), examples("dev", 9), examples("test", 12)


def next_kind(question, shots):
    """The useful example is of the next kind, so never the nearest."""
    return float(bool(shots) and kind(shots[0]) == (kind(question) + 1) % 3)


def copying_model(prompt):
    """Repeats the output of the last example."""
    return prompt.rpartition("Output: ")[2].partition("\n")[0] if "Output: " in prompt else "no idea"


def copying_chat(messages):
    return messages[-2]["content"]


def write(name, examples):
    lines = (json.dumps({"input": example.input, "output": example.output}) for example in examples)
    Path(f"{name}.jsonl").write_text("\n".join(lines))


def quick_fit(reward, pool=POOL, train=TRAIN, **options):
    return fit(pool, train, reward, **{"encoder": encoder, "learning": QUICK, "seed": 0, "progress": False} | options)


def resume_quietly(path, reward, **limits):
    return resume(path, reward, encoder=encoder, progress=False, **limits)


def mean_reward(selector, reward, questions=TEST):
    return np.mean([reward(question, selector.select(question.input)) for question in questions])


class Counted:
    """Records the calls of a reward, and raises `error` in place of call number `fail_at`."""

    def __init__(self, reward, fail_at=None, error=KeyboardInterrupt):
        self.reward, self.fail_at, self.error, self.calls = reward, fail_at, error, []

    def __call__(self, question, shots):
        if len(self.calls) == self.fail_at:
            raise self.error
        self.calls.append((question, tuple(shots)))
        return self.reward(question, shots)
