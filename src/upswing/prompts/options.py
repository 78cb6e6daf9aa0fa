"""The options of few-shot selection."""

from dataclasses import dataclass, field
from typing import Literal

from upswing.base.errors import ConfigError
from upswing.base.settings import option, validate

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True, kw_only=True)
class Learning:
    """How the selector learns. A call is one distinct pair of a question and an ordered set of examples."""

    algo: Literal["awr", "reinforce"] = option("awr", "REINFORCE uses each episode once, with no replay.")
    train_calls: int = option(5000, "The most calls that learning makes.", also="steps", at_least=1)
    compare_calls: int | None = option(
        None, "The most calls for all that is not learning. By default under a third of the run's.", at_least=1
    )
    fixed_calls: int = option(1000, "The most calls that the search for the best fixed set makes.", at_least=0)
    rounds: int = option(80, "Rounds of drawing episodes, then updating. Few calls take fewer.", at_least=0)
    episodes: int = option(256, "The most episodes in a round. A repeated one costs no call.", at_least=1)
    updates: int = option(15, "AWR's gradient steps in a round.", at_least=1)
    batch_size: int = option(128, "Episodes in a gradient step.", at_least=2)
    replay: int = option(50_000, "The newest episodes that AWR learns from.", at_least=1)
    lr: float = option(1e-3, "Adam's learning rate in the first round. It falls linearly to 0.", above=0)
    betas: tuple[float, float] = option((0.9, 0.999), "Adam's decay rates.", at_least=0, below=1)
    eps: float = option(1e-8, "Adam's epsilon.", above=0)
    max_grad_norm: float | None = option(0.5, "Longer gradients are scaled down to this norm.", above=0)
    weight_decay: float = option(1.0, "The pull back towards nearest neighbour, as in AdamW.", at_least=0)
    beta: float = option(0.1, "AWR's temperature, in standard deviations of the advantage.", above=0)
    max_weight: float = option(20.0, "The largest weight that AWR gives an episode.", above=0)
    advantage_range: tuple[float, float] | None = option(None, "Clip reward minus value to this range.")
    value_weight: float = option(0.5, "The weight of the value loss.", at_least=0)
    entropy_weight: float = option(0.001, "The weight of the entropy bonus.", at_least=0)
    temperature: float = option(0.05, "Scores are divided by this to give logits.", above=0)
    rank: int = option(128, "The width of the learnt part of the scorer.", at_least=1)
    imagined: int = option(128, "Further episodes in AWR's step, whose rewards are predicted; 0 for none.", at_least=0)
    phrases: int = option(4096, "The most words and word pairs that the policy learns weights for.", at_least=0)
    round_calls: int | None = option(None, "Calls come in multiples of this: 64, or the concurrency.", at_least=1)
    patience: int | None = option(None, "Stop if so many calls all get one reward: 200 with a model.", at_least=1)

    def __post_init__(self) -> None:
        validate(self)
        if self.advantage_range and self.advantage_range[0] >= self.advantage_range[1]:
            raise ConfigError(f"Learning.advantage_range must be (low, high), not {self.advantage_range}.")
        if self.lr * self.weight_decay >= 1:
            raise ConfigError("Learning.lr times Learning.weight_decay must be below 1. Lower either.")


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """The files and the place of one run of the command."""

    train: str = field(metadata={"help": "Questions with answers to learn from: JSON Lines, JSON, CSV, TSV or TabMWP."})
    pool: str | None = option(None, "Solved examples to choose from. By default, the training questions.")
    dev: str | None = option(None, "Questions that decide which method is kept.")
    test: str | None = option(None, "Questions that only score the methods.")
    shots: int = option(1, "Examples in a prompt.", at_least=1)
    seed: int | None = option(None, "Drawn and recorded if not given.", at_least=0)
    run_dir: str | None = option(None, "Where the run is saved; a new folder under runs/ if not given.")
    encoder: str = option(DEFAULT_ENCODER, "The Hugging Face model that embeds texts.")
    tensorboard: bool = option(False, "Also log to TensorBoard, in the run folder.")

    def __post_init__(self) -> None:
        validate(self)


@dataclass(frozen=True, kw_only=True)
class CostOptions:
    """What a run may spend."""

    max_calls: int | None = option(None, "A cap on all calls, the comparison's too.", at_least=1)
    input_price: float | None = option(None, "The price of a million input tokens.", at_least=0)
    output_price: float | None = option(None, "The price of a million output tokens.", at_least=0)
    max_cost: float | None = option(None, "A cap on the cost, at those prices.", at_least=0)

    def __post_init__(self) -> None:
        validate(self)


@dataclass(frozen=True, kw_only=True)
class Columns:
    """How the command reads its files."""

    input_column: str | None = option(None, "If not input, question, text or prompt.", also="column")
    output_column: str | None = option(None, "If not output, answer, label, completion or response.")
    fields: tuple[str, ...] = option((), "Further columns of the input, which a template shows as {name}.")
    answers_column: str | None = option(None, "Lists a question's right answers, as JSON or like a|b.")
    candidates_column: str | None = option(None, "Lists the pool positions, from 0, that a question may see.")
    encoding: str | None = option(None, "The files' encoding, if it is guessed wrongly.")

    def __post_init__(self) -> None:
        validate(self)


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """How the command puts a question to a model and scores the answer."""

    model: str = field(metadata={"help": "The language model: hf:NAME, openai:NAME or MODULE:CALLABLE."})
    base_url: str | None = option(None, "The endpoint of an openai: model. Its key is OPENAI_API_KEY.")
    template: str | None = option(None, r"One example, with {input} and {output}; \n is a new line.")
    instruction: tuple[str, ...] = option((), "Text at the top of every prompt. Of several, the best is chosen.")
    instruction_file: tuple[str, ...] = option((), "A file that holds an instruction, for one of several lines.")
    system: str = option("", "The system prompt.")
    system_file: str | None = option(None, "A file that holds the system prompt.")
    chat: bool = option(False, "Show each example as a turn of the user's and one of the model's.")
    extra_body: str | None = option(None, "A JSON object to add to every request to an endpoint.")
    scorer: str = option(
        "auto", "auto, exact, numeric, labels, json, json-overlap, tabmwp or MODULE:CALLABLE.", also="reward"
    )
    max_tokens: int | None = option(
        None, "The longest answer: 64, or 512 with solutions.", also="max_new_tokens", at_least=1
    )
    context: int | None = option(None, "The model's context in tokens, if it does not say.", at_least=1)
    concurrency: int | None = option(None, "Requests at one time: 8, or 1 to a callable.", at_least=1, at_most=256)
    batch_prompts: int | None = option(None, "Give a callable lists of so many prompts.", at_least=1)
    retries: int = option(5, "Further tries of a request that failed.", at_least=0)
    timeout: float = option(60.0, "Seconds to wait for an endpoint's reply.", above=0)
    cache: str | None = option(None, "The SQLite file of answers, to share one between runs.")
    device: str = option("cpu", "Where a local model and the encoder run.")

    def __post_init__(self) -> None:
        for name in ("instruction", "instruction_file"):  # A run of the first format has one, or none.
            if not isinstance(value := getattr(self, name), tuple | list):
                object.__setattr__(self, name, (value,) if value else ())
        validate(self)
