"""The options of a small text generator, and of tuning a pretrained language model."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from upswing.base.errors import ConfigError
from upswing.base.settings import option, validate

TEMPERATURES = (0.6, 0.7, 0.8, 0.9, 1.0, 1.1)
# The options that a generator which is already trained has no use for.
FIXED_BY_PRETRAINING = (
    "tokens", "max_length", "max_vocabulary", "held_out", "cell", "embedding_size", "size", "layers",
    "generator_dropout", "mle_epochs", "mle_lr", "mle_average", "group_by_length", "patience",
)  # fmt: skip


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

    mle_epochs: int | None = option(None, "Most epochs of pretraining. By default 30, or fewer if large.", at_least=0)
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

    rounds: int | None = option(None, "Updates on generated text. By default 20 to 200.", at_least=0)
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
    remember_rewards: bool = option(True, "Ask your reward about each text only once. Turn it off for a random one.")
    repeat_penalty: float = option(
        0.5, "What a text loses for being written too often, in standard deviations of your reward.", at_least=0
    )
    kl_weight: float | None = option(
        None,
        "Anchor: cost of a nat of KL from the pretrained generator. By default 0.04 standard deviations of your "
        "reward, or 0 without one.",
        at_least=0,
    )
    likelihood_weight: float = option(0.0, "Anchor: cost of a nat of NLL on a training line.", at_least=0)

    def __post_init__(self) -> None:
        validate(self)
        if not self.widths:
            raise ConfigError("SeqGAN.widths is empty. Give at least one filter width, such as (1, 2, 3).")


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """Policy-gradient tuning of a pretrained language model, on groups of completions of each prompt."""

    steps: int = option(100, "Batches to write and learn from.", at_least=1)
    batch_size: int = option(8, "Prompts in a step.", at_least=1, at_most=65_536)
    group_size: int = option(
        4, "Completions of each prompt. They are one another's baseline.", at_least=2, at_most=1024
    )
    max_new_tokens: int = option(32, "A completion is cut off after this many tokens.", at_least=1)
    temperature: float = option(1.0, "Completions are written, and scored, at this temperature.", at_least=0.01)
    chat: bool | None = option(
        None, "Give each plain prompt to the chat template, as the user's message. By default, if the model has one."
    )

    lr: float | None = option(None, "Learning rate. By default 3e-5, or 5e-4 with LoRA.", above=0)
    lora_rank: int | None = option(None, "Tune adapters of this rank instead of all weights.", at_least=1, at_most=1024)
    precision: Literal["auto", "bf16", "float32"] = option("auto", "auto is bf16 where the hardware computes in it.")
    max_grad_norm: float = option(1.0, "Longer gradients are scaled down to this norm.", above=0)
    tokens_at_once: int = option(512, "Tokens in one backward pass. Fewer take less memory.", at_least=1)

    kl_weight: float = option(0.02, "Reward lost for a nat of KL from the starting model.", at_least=0)
    baseline: Literal["leave-one-out", "group"] = option(
        "leave-one-out", "Subtract the mean reward of the group's other completions, or of all of them."
    )
    scale_advantages: bool = option(False, "Divide advantages by their group's standard deviation, as GRPO does.")
    average: Literal["token", "sequence"] = option(
        "token", "Weigh every token alike, or every completion. The second favours long wrong answers."
    )
    passes: int = option(1, "Updates on each batch.", at_least=1)
    clip: float = option(0.2, "In later passes a token's probability is not pushed past this share.", above=0)
    skip_truncated: bool = option(False, "Learn nothing from completions that were cut off.")

    reward_weights: tuple[float, ...] | None = option(None, "A weight for each reward. By default all are 1.")
    batched_reward: bool = option(False, "Your functions take lists and return a number for each completion.")

    def __post_init__(self) -> None:
        validate(self)

    @property
    def learning_rate(self) -> float:
        return self.lr or (5e-4 if self.lora_rank else 3e-5)


Config = TypeVar("Config", SeqGAN, Tuning)


def with_options(config: Config, options: Mapping[str, Any]) -> Config:
    names = [field.name for field in dataclasses.fields(config)]
    if unknown := options.keys() - names:
        raise ConfigError(f"There is no option {min(unknown)!r}. The options are: {', '.join(names)}.")
    return dataclasses.replace(config, **options)
