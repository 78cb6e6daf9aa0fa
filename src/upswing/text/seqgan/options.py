"""A small generator's options, and the defaults that fit its text and its reward. They can be read without torch."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal

from upswing.base.errors import ConfigError
from upswing.base.settings import option, validate

TEMPERATURES = (0.6, 0.7, 0.8, 0.9, 1.0, 1.1)
# The options that a generator which is already trained has no use for.
FIXED_BY_PRETRAINING = (
    "tokens", "max_length", "max_vocabulary", "held_out", "cell", "embedding_size", "size", "layers",
    "generator_dropout", "mle_epochs", "mle_lr", "mle_average", "group_by_length", "patience",
)  # fmt: skip

WITH_REWARD = {"discriminator": "none", "rounds": 200, "lr": 1.5e-3, "completions": 0}
WITHOUT_REWARD = {"discriminator": "cnn", "rounds": 100, "lr": 1e-3, "completions": 4}
# Completions would take longer than pretraining, and the noise of many rounds would undo what it taught.
LARGE_WITHOUT_REWARD = {"discriminator": "cnn", "rounds": 20, "lr": 2e-4, "completions": 0}
SMALL_TEXT = 40_000  # Tokens. Below this a generator gains nothing from growing.
OFTEN = 1_000  # With this many uses of the mean token, as with characters, structure is the hard part, not words.
PRETRAINING_WORK = 1.25e12  # Weights x tokens x epochs: two to four minutes of one core.
COMPLETING_WORK = 2.5e9  # Weights x tokens for one completion of each prefix of a round. Four take half a second.


@dataclass(frozen=True, kw_only=True)
class SeqGAN:
    """Maximum-likelihood pretraining, then rounds of REINFORCE against a discriminator or any reward.

    An option that is None is chosen to fit the text, and whether there is a reward. The run records the choice.
    """

    tokens: Literal["word", "char"] = option("word", "Split lines at white space, or into characters.")
    max_length: int = option(128, "Lines of more tokens are counted and left out.", at_least=1, at_most=1024)
    max_vocabulary: int = option(
        20_000, "The commonest tokens are kept; the rest become <unk>.", at_least=1, at_most=100_000
    )
    held_out: float = option(0.05, "Share of the lines kept out of training.", at_least=0, at_most=0.5)

    cell: Literal["lstm", "gru"] = option("lstm", "The generator's recurrent cell.")
    embedding_size: int = option(64, "Width of the generator's token embedding.", at_least=1, at_most=4096)
    size: int | None = option(None, "Width of the cell. By default 64 to 256, by the text.", at_least=1, at_most=4096)
    layers: int | None = option(None, "Cells on top of one another. By default 1 or 2.", at_least=1, at_most=8)
    generator_dropout: float | None = option(
        None, "Dropout after each cell while pretraining. By default 0 to 0.3.", at_least=0, below=1
    )
    batch_size: int = option(64, "Real lines in an update of either network.", at_least=1, at_most=65_536)
    max_grad_norm: float = option(5.0, "Longer gradients are scaled down to this norm.", above=0)

    mle_epochs: int | None = option(
        None, "Most epochs of pretraining. By default 30, or fewer if large.", also="epochs", at_least=0
    )
    mle_lr: float | None = option(None, "Learning rate of pretraining. By default 0.01, or less if wide.", above=0)
    mle_average: float = option(
        0.99, "Pretraining yields a running average of the weights, which keeps this share.", at_least=0, below=1
    )
    group_by_length: bool = option(True, "Put lines of like length in a batch, which saves padding.")
    patience: int = option(
        3, "Keep the best held-out epoch, and stop this many after it. 0 keeps the last of all.", at_least=0
    )

    discriminator: Literal["cnn", "gru", "generator", "none"] | None = option(
        None,
        "A CNN, a bidirectional GRU, a copy of the generator that judges every token, or none. "
        "By default none if you give a reward, and otherwise cnn.",
    )
    discriminator_embedding_size: int = option(32, "Width of its token embedding.", at_least=1, at_most=4096)
    discriminator_size: int = option(32, "Filters of each width, or the size of each GRU.", at_least=1, at_most=4096)
    widths: tuple[int, ...] = option((1, 2, 3, 4), "Widths of the CNN's filters.", at_least=1, at_most=64)
    dropout: float = option(0.25, "The discriminator's dropout, before its last layer.", at_least=0, below=1)
    discriminator_lr: float = option(3e-3, "Learning rate of the discriminator.", above=0)
    discriminator_epochs: int = option(2, "Epochs of the discriminator's pretraining.", at_least=0)
    discriminator_steps: int = option(2, "Updates of the discriminator in each round.", at_least=0)

    rounds: int | None = option(None, "Updates on generated text. By default 20 to 200.", also="steps", at_least=0)
    round_size: int = option(64, "Sequences that the generator writes in a round.", at_least=2, at_most=65_536)
    lr: float | None = option(None, "Their learning rate. By default 0.0002 to 0.0015.", above=0)
    completions: int | None = option(
        None,
        "Monte Carlo completions of each prefix. 0 gives one reward per sequence. By default 4, or 0 with a reward "
        "or where they would be slow.",
        at_least=0,
        at_most=1024,
    )
    completion_lag: float = option(
        0.0, "Share of its old weights that the completion policy keeps each round.", at_least=0, below=1
    )
    baseline: bool = option(True, "Subtract from each token's reward what was expected before it.")
    reward_weight: float = option(1.0, "Weight of your reward, beside the discriminator's score in [0, 1].")
    batched_reward: bool = option(False, "Your reward takes a list of texts and returns a number for each.")
    remember_rewards: bool = option(True, "Remember your reward's answers, unless it proves to be random.")
    repeat_penalty: float = option(
        0.5, "What a text loses for being written too often, in standard deviations of your reward.", at_least=0
    )
    kl_weight: float | None = option(
        None,
        "The KL penalty: cost of a nat of KL from the pretrained generator. By default 0.04 standard deviations of "
        "your reward, or 0 without one.",
        at_least=0,
    )
    likelihood_weight: float = option(
        0.0, "The likelihood penalty: cost of a nat of NLL on a training line.", at_least=0
    )

    def __post_init__(self) -> None:
        validate(self)
        if not self.widths:
            raise ConfigError("SeqGAN.widths is empty. Give at least one filter width, such as (1, 2, 3).")


def with_defaults(config: SeqGAN, *, lines: int, tokens: int, vocabulary: int, has_reward: bool) -> SeqGAN:
    """`config` with a value for every None but `kl_weight`, which waits for the first rewards.

    `tokens` counts those of all the training `lines`, and their ends.
    """
    if config.size is not None or tokens < SMALL_TEXT:
        config = _filled(config, size=64, layers=1, generator_dropout=0.0, mle_epochs=30)
    is_structured = tokens >= OFTEN * vocabulary
    size = config.size or min(32 * round(math.sqrt(tokens) / 90), 256)
    layers = config.layers or (2 if is_structured else 1)
    weights = size * (4 * config.embedding_size + 4 * size * (2 * layers - 1) + vocabulary)
    if has_reward:
        schedule = WITH_REWARD
    elif weights * config.round_size * (tokens / lines) ** 2 / 2 > COMPLETING_WORK:
        schedule = LARGE_WITHOUT_REWARD
    else:
        schedule = WITHOUT_REWARD
    if config.discriminator == "generator":
        config = _filled(config, completions=0)
    return _filled(
        config,
        size=size,
        layers=layers,
        generator_dropout=0.1 if is_structured else 0.3,
        mle_epochs=min(max(int(PRETRAINING_WORK / weights / tokens), 4), 30),
        mle_lr=min(0.01, round(1.2 / size, 4)),
        **schedule,
    )


def _filled(config: SeqGAN, **values: Any) -> SeqGAN:
    return dataclasses.replace(
        config, **{name: value for name, value in values.items() if getattr(config, name) is None}
    )
