"""Steer a text generator with a Python function: make it invent names that end in "a", and keep them varied.

    python examples/text_reward.py

Without the KL penalty the generator finds a few names that please the reward and writes little else. Both runs warn
that they have lost diversity, which this reward demands, and that the reward is constant once every name earns it.
"""

import itertools

from upswing import text

STARTS = ("al", "bel", "cor", "dar", "el", "fen", "gal", "hal", "is", "jor", "kel", "lor", "mar", "nor")
MIDDLES = ("", "an", "er", "in", "ol", "ur")
ENDS = ("a", "en", "ic", "or", "us", "wyn")


def ends_in_a(name: str) -> float:
    return float(name.endswith("a"))


def describe(title: str, generator: text.Generator) -> None:
    names = generator.sample(500, seed=0)
    share = sum(map(ends_in_a, names)) / len(names)
    print(f"{title:<12}{share:4.0%} end in a, {len(set(names)):3} of 500 differ: {', '.join(names[:5])}")


if __name__ == "__main__":
    names = ["".join(parts) for parts in itertools.product(STARTS, MIDDLES, ENDS)]
    config = text.SeqGAN(tokens="char", size=32, discriminator="none", rounds=150, lr=1e-2, completions=2)
    penalised = text.fit(names, config, reward=ends_in_a, kl_weight=0.1, seed=0, progress=False)
    free = text.fit(names, config, reward=ends_in_a, kl_weight=0, repeat_penalty=0, seed=0, progress=False)
    describe("pretrained", penalised.pretrained)
    describe("KL penalty", penalised)
    describe("no penalty", free)
