"""The options of tuning. They can be read without torch."""

from dataclasses import dataclass
from typing import Literal

from upswing.base.settings import option, validate


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """Tuning a pretrained language model: on labelled rows, then on the rewards of groups of its own completions.

    An option that is None is chosen to fit the rows and the model. The run records the choice.
    """

    steps: int | None = option(
        None, "Batches to write and learn from, by default 100. Without a reward, batches of labelled rows.", at_least=0
    )
    epochs: int | None = option(
        None, "Passes over the labelled rows. By default 3, or more for few rows and fewer for many.", at_least=0
    )
    batch_size: int = option(8, "Prompts in a step.", at_least=1, at_most=65_536)
    group_size: int = option(
        4, "Completions of each prompt. They are one another's baseline.", at_least=2, at_most=1024
    )
    max_new_tokens: int | None = option(
        None, "A reply is cut off after this many tokens. By default, enough for most.", at_least=1
    )
    temperature: float = option(1.0, "Completions are written, and scored, at this temperature.", at_least=0.01)
    chat: bool | None = option(
        None, "Give each plain prompt to the chat template, as the user's message. By default, if the model has one."
    )
    eval_every: int | None = option(None, "Steps between evaluations on dev. By default a fifth of all.", at_least=1)

    lr: float | None = option(None, "Learning rate. By default 3e-5, or 5e-4 with LoRA.", above=0)
    mle_lr: float | None = option(None, "That on labelled rows. By default lr if given, or else by the model.", above=0)
    awr_beta: float = option(0.5, "AWR's temperature for scored rows, in standard deviations.", above=0)
    lora_rank: int | None = option(None, "Tune adapters of this rank instead of all weights.", at_least=1, at_most=1024)
    precision: Literal["auto", "bf16", "float32"] = option("auto", "auto is bf16 where the hardware computes in it.")
    max_grad_norm: float = option(1.0, "Longer gradients are scaled down to this norm.", above=0)
    tokens_at_once: int = option(512, "Tokens in one backward pass. Fewer take less memory.", at_least=1)

    kl_weight: float = option(0.02, "Reward lost for a nat of KL from the model before any reward.", at_least=0)
    kl_everywhere: bool = option(False, "Pay a backward pass for the KL of groups whose rewards are all equal too.")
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
    concurrency: int = option(64, "Calls of async rewards, or of an async env, at one time.", at_least=1)

    max_turns: int = option(8, "An episode that its env has not ended is cut off after so many replies.", at_least=1)
    gamma: float = option(1.0, "A reward counts this much for the turn before its own.", at_least=0, at_most=1)

    def __post_init__(self) -> None:
        validate(self)

    @property
    def learning_rate(self) -> float:
        return self.lr or (5e-4 if self.lora_rank else 3e-5)

    @property
    def length(self) -> int:
        """`max_new_tokens`, in a run's own config."""
        assert self.max_new_tokens is not None
        return self.max_new_tokens
