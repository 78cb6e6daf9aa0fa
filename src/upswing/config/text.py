"""The options of a text generator and of its training."""

from dataclasses import dataclass
from typing import Literal

from upswing.base.errors import ConfigError
from upswing.config.fields import option, validate

TEMPERATURES = (0.6, 0.7, 0.8, 0.9, 1.0, 1.1)


@dataclass(frozen=True, kw_only=True)
class SeqGAN:
    """Maximum-likelihood pretraining, then rounds of REINFORCE against a discriminator or any reward."""

    tokens: Literal["word", "char"] = option("word", "Split lines at white space, or into characters.")
    max_length: int = option(128, "Lines of more tokens are counted and left out.", at_least=1, at_most=1024)
    max_vocabulary: int = option(
        20_000, "The commonest tokens are kept; the rest become <unk>.", at_least=1, at_most=100_000
    )
    held_out: float = option(0.05, "Share of the lines kept out of training.", at_least=0, at_most=0.5)

    cell: Literal["lstm", "gru"] = option("lstm", "The generator's recurrent cell.")
    embedding_size: int = option(64, "Width of the generator's token embedding.", at_least=1, at_most=4096)
    size: int = option(64, "Width of the generator's cell.", at_least=1, at_most=4096)
    batch_size: int = option(64, "Real lines in an update of either network.", at_least=1, at_most=65_536)
    max_grad_norm: float = option(5.0, "Longer gradients are scaled down to this norm.", above=0)

    mle_epochs: int = option(30, "Most epochs of maximum-likelihood pretraining.", at_least=0)
    mle_lr: float = option(1e-2, "Learning rate of pretraining.", above=0)
    patience: int = option(
        3, "Keep the best held-out epoch, and stop this many after it. 0 keeps the last of all.", at_least=0
    )

    discriminator: Literal["cnn", "gru", "none"] = option(
        "cnn", "A CNN with a highway layer, a bidirectional GRU, or none: your reward alone."
    )
    discriminator_embedding_size: int = option(32, "Width of its token embedding.", at_least=1, at_most=4096)
    discriminator_size: int = option(32, "Filters of each width, or the size of each GRU.", at_least=1, at_most=4096)
    widths: tuple[int, ...] = option((1, 2, 3, 4), "Widths of the CNN's filters.", at_least=1, at_most=64)
    dropout: float = option(0.25, "Dropout before the discriminator's last layer.", at_least=0, below=1)
    discriminator_lr: float = option(3e-3, "Learning rate of the discriminator.", above=0)
    discriminator_epochs: int = option(2, "Epochs of the discriminator's pretraining.", at_least=0)
    discriminator_steps: int = option(2, "Updates of the discriminator in each round.", at_least=0)

    rounds: int = option(100, "Adversarial rounds, each with one update of the generator.", at_least=0)
    round_size: int = option(64, "Sequences that the generator writes in a round.", at_least=2, at_most=65_536)
    lr: float = option(1e-3, "Learning rate of the generator in the rounds.", above=0)
    completions: int = option(
        4,
        "Monte Carlo completions of each prefix. 0 gives one reward per sequence.",
        at_least=0,
        at_most=1024,
    )
    completion_lag: float = option(
        0.0, "Share of its old weights that the completion policy keeps each round.", at_least=0, below=1
    )
    baseline: bool = option(True, "Subtract from each token's reward what was expected before it.")
    reward_weight: float = option(1.0, "Weight of your reward, beside the discriminator's score in [0, 1].")
    batched_reward: bool = option(False, "Your reward takes a list of texts and returns a number for each.")
    kl_weight: float = option(0.0, "Anchor: cost of a nat of KL from the pretrained generator.", at_least=0)
    likelihood_weight: float = option(0.0, "Anchor: cost of a nat of NLL on a training line.", at_least=0)

    def __post_init__(self) -> None:
        validate(self)
        if not self.widths:
            raise ConfigError("SeqGAN.widths is empty. Give at least one filter width, such as (1, 2, 3).")
