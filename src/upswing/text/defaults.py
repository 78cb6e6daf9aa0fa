"""The options that a user left open, chosen to fit the text and the reward."""

import dataclasses
import math
from typing import Any

from upswing.text.corpus import Corpus
from upswing.text.options import SeqGAN

# Options that the first release did not have, at the values that do what it did.
FIRST_RELEASE = {
    "layers": 1,
    "generator_dropout": 0.0,
    "mle_average": 0.0,
    "group_by_length": False,
    "remember_rewards": False,
    "repeat_penalty": 0.0,
}
WITH_REWARD = {"discriminator": "none", "rounds": 200, "lr": 1.5e-3, "completions": 0}
WITHOUT_REWARD = {"discriminator": "cnn", "rounds": 100, "lr": 1e-3, "completions": 4}
# Completions would take longer than pretraining, and the noise of many rounds would undo what it taught.
LARGE_WITHOUT_REWARD = {"discriminator": "cnn", "rounds": 20, "lr": 2e-4, "completions": 0}
SMALL_TEXT = 40_000  # Tokens. Below this a generator gains nothing from growing.
OFTEN = 1_000  # With this many uses of the mean token, as with characters, structure is the hard part, not words.
PRETRAINING_WORK = 1.25e12  # Weights x tokens x epochs: two to four minutes of one core.
COMPLETING_WORK = 2.5e9  # Weights x tokens for one completion of each prefix of a round. Four take half a second.


def settled(config: SeqGAN, corpus: Corpus, *, has_reward: bool) -> SeqGAN:
    """`config` with a value for every None but `kl_weight`, which waits for the first rewards."""
    tokens, words = len(corpus.train.ids) + len(corpus.train), corpus.vocabulary.outputs
    if config.size is not None or tokens < SMALL_TEXT:
        config = _filled(config, size=64, layers=1, generator_dropout=0.0, mle_epochs=30)
    is_structured = tokens >= OFTEN * words
    size = config.size or min(32 * round(math.sqrt(tokens) / 90), 256)
    layers = config.layers or (2 if is_structured else 1)
    weights = size * (4 * config.embedding_size + 4 * size * (2 * layers - 1) + words)
    is_large = weights * config.round_size * (tokens / len(corpus.train)) ** 2 / 2 > COMPLETING_WORK
    if config.discriminator == "generator":
        config = _filled(config, completions=0)
    return _filled(
        config,
        size=size,
        layers=layers,
        generator_dropout=0.1 if is_structured else 0.3,
        mle_epochs=min(max(int(PRETRAINING_WORK / weights / tokens), 4), 30),
        mle_lr=min(0.01, round(1.2 / size, 4)),
        **(WITH_REWARD if has_reward else LARGE_WITHOUT_REWARD if is_large else WITHOUT_REWARD),
    )


def _filled(config: SeqGAN, **values: Any) -> SeqGAN:
    return dataclasses.replace(
        config, **{name: value for name, value in values.items() if getattr(config, name) is None}
    )
