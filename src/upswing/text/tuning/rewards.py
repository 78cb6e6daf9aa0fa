"""What scores completions: the user's functions, a Hugging Face classifier, a discriminator, or several together."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from os import PathLike
from typing import Any, NamedTuple

import torch
from torch import Tensor

from upswing.base.errors import ConfigError
from upswing.base.tables import column_key
from upswing.text.corpus import Lines
from upswing.text.scores import call_on_all, call_on_each
from upswing.text.tuning.prompts import PromptRow
from upswing.text.tuning.source import from_pretrained, lasting_name

CLASSIFIED_AT_ONCE = 32


@dataclass(frozen=True)
class Classifier:
    """A reward: the probability that a Hugging Face sequence classifier gives to `label`.

    A model with one output needs no label, and gives that number. `with_prompt` lets it read the prompt too.
    """

    model: str | PathLike[str]
    label: str | None = None
    _: KW_ONLY
    with_prompt: bool = False


@dataclass(frozen=True)
class Discriminator:
    """A reward: the log-odds that a completion is one of the `real` texts, by a network that learns beside the model.

    `real` is a list of strings or a file, read as `upswing.text.fit` reads it.
    """

    real: Lines
    _: KW_ONLY
    column: str | None = None
    encoding: str | None = None


class Scored(NamedTuple):
    """What a reward is shown: N completions, the prompt of each, and whether it was cut off."""

    prompts: Sequence[PromptRow]
    texts: Sequence[str]
    truncated: Sequence[bool]

    def names(self) -> list[str]:
        """How an error names each."""
        return [
            f"{text!r} after {prompt.content!r:.200}" for prompt, text in zip(self.prompts, self.texts, strict=True)
        ]


Scorer = Callable[[Scored], Tensor]


def listed(reward: Any) -> list[Any]:
    rewards = [] if reward is None else list(reward) if isinstance(reward, list | tuple) else [reward]
    for each in rewards:
        if isinstance(each, torch.nn.Module) or not (callable(each) or isinstance(each, Classifier | Discriminator)):
            raise ConfigError(
                "A reward is a function of a prompt and a completion, a text.Classifier(name, label) or a "
                f"text.Discriminator(texts), not {each!r:.60}."
            )
    return rewards


def describe(reward: Any) -> dict[str, Any]:
    """What a run keeps of a reward. Of a function, that is only its name."""
    if isinstance(reward, Classifier):
        return {"kind": "classifier", **dataclasses.asdict(reward), "model": lasting_name(reward.model)}
    if isinstance(reward, Discriminator):
        return {"kind": "discriminator"}
    return {"kind": "function", "name": getattr(reward, "__name__", type(reward).__name__)}


class FunctionScorer:
    """Calls a function with the prompt, the completion, and by keyword whichever columns it takes.

    The parameter `right_answer` takes the column "Right answer" too.
    One with a parameter named `completions` is batched: it gets a list for each of these, and returns a list.
    """

    def __init__(self, function: Callable[..., Any], columns: Sequence[str], *, batched: bool) -> None:
        signature = inspect.signature(function)
        parameters = signature.parameters
        self._function, self._is_batched = function, batched or "completions" in parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        own = ("prompts", "completions") if self._is_batched else ("prompt", "completion")
        # A function that names the completion takes it wherever it likes, and need not take the prompt.
        self._by_name = (
            own if own[1] in parameters and (own[0] in parameters or next(iter(parameters)) == own[1]) else ()
        )
        taken = own if self._by_name else list(parameters)[:2]
        offered = [
            name for name in dict.fromkeys([*columns, "truncated"]) if isinstance(name, str) and name not in taken
        ]
        self._keywords = {name: name for name in (*self._by_name, *offered) if takes_any or name in parameters}
        by_key = {column_key(name): name for name in offered}
        for name in parameters:
            if name not in (*taken, *self._keywords) and column_key(name) in by_key:
                self._keywords[name] = by_key[column_key(name)]
        try:
            signature.bind(*[None] * (0 if self._by_name else 2), **dict.fromkeys(self._keywords))
        except TypeError as error:
            raise ConfigError(
                f"The reward {describe(function)['name']}{signature} cannot be called: {error}. It gets a prompt and "
                f"a completion, and any of these by name: {', '.join(offered)}."
            ) from None

    def __call__(self, scored: Scored) -> Tensor:
        pair = [prompt.content for prompt in scored.prompts], list(scored.texts)
        columns: dict[str, list[Any]] = {"truncated": list(scored.truncated)}
        columns |= {name: [prompt.columns[name] for prompt in scored.prompts] for name in scored.prompts[0].columns}
        columns |= dict(zip(self._by_name, pair, strict=False))
        arguments = () if self._by_name else pair
        keywords = {parameter: columns[name] for parameter, name in self._keywords.items()}
        if self._is_batched:
            return call_on_all(lambda: self._function(*arguments, **keywords), scored.names())
        return call_on_each(
            lambda row: self._function(*(each[row] for each in arguments), **{k: v[row] for k, v in keywords.items()}),
            scored.names(),
        )


class ClassifierScorer:
    def __init__(self, reward: Classifier, device: torch.device) -> None:
        name, self._with_prompt = str(reward.model), reward.with_prompt
        # What is too long to read loses its prompt first.
        side = "left" if reward.with_prompt else "right"
        self._tokenizer = from_pretrained("AutoTokenizer", name, truncation_side=side)
        self._blank = "" if self._tokenizer("")["input_ids"] else self._tokenizer.eos_token or "."
        self._model, report = from_pretrained(
            "AutoModelForSequenceClassification", name, dtype=torch.float32, output_loading_info=True
        )
        if report["missing_keys"]:
            raise ConfigError(f"{name} is not a trained classifier: it has no {min(report['missing_keys'])}.")
        self._model.to(device).eval()
        config = self._model.config
        self._index = _label_index(name, reward.label, config.id2label)
        self._limit = min(self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", 2**20))
        self._at_once = 1 if None in (self._tokenizer.pad_token, config.pad_token_id) else CLASSIFIED_AT_ONCE

    @torch.no_grad()
    def __call__(self, scored: Scored) -> Tensor:
        texts = [_joined(p.content, t) if self._with_prompt else t for p, t in zip(*scored[:2], strict=True)]
        options = {"padding": self._at_once > 1, "truncation": True, "max_length": self._limit, "return_tensors": "pt"}
        batches = []
        for start in range(0, len(texts), self._at_once):
            batch = [text if text.strip() else self._blank for text in texts[start : start + self._at_once]]
            inputs = self._tokenizer(batch, **options)
            batches.append(self._model(**inputs.to(self._model.device)).logits.cpu())
        scores = torch.cat(batches)
        if scores.shape[1] > 1:
            are_independent = self._model.config.problem_type == "multi_label_classification"
            scores = scores.sigmoid() if are_independent else scores.softmax(-1)
        return call_on_all(lambda: scores[:, self._index], scored.names())


def _label_index(name: str, label: str | None, labels: Mapping[int, str]) -> int:
    found = [index for index, each in labels.items() if each.casefold() == str(label).casefold()]
    if not found and len(labels) > 1:
        raise ConfigError(f"Name the label of {name} to reward, not {label!r}. It has: {', '.join(labels.values())}.")
    return found[0] if found else 0


def _joined(prompt: Any, completion: str) -> str:
    return (
        prompt if isinstance(prompt, str) else "".join(f"{message['content']}\n" for message in prompt)
    ) + completion
