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
from upswing.base.fingerprints import fingerprint
from upswing.base.tables import column_key
from upswing.text.files import Lines
from upswing.text.rewards import call_on_all, call_on_each
from upswing.text.tuning.prompts import PromptRow
from upswing.text.tuning.source import absolute_name


@dataclass(frozen=True)
class Classifier:
    """A reward: the probability that a Hugging Face sequence classifier gives to `label`.

    A model with one output needs no label, and gives that number. `with_prompt` lets it read the prompt too, and
    a chat through its own template.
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


class RewardInputs(NamedTuple):
    """What a reward is shown: N completions, the prompt of each, and whether it was cut off."""

    prompts: Sequence[PromptRow]
    texts: Sequence[str]
    truncated: Sequence[bool]

    def names(self) -> list[str]:
        """How an error names each."""
        return [
            f"{text!r} after {prompt.content!r:.200}" for prompt, text in zip(self.prompts, self.texts, strict=True)
        ]


Scorer = Callable[[RewardInputs], Tensor]


def listed(reward: Any) -> list[Any]:
    if reward is None:
        return []
    rewards = list(reward) if isinstance(reward, list | tuple) else [reward]
    for each in rewards:
        if isinstance(each, torch.nn.Module) or not (callable(each) or isinstance(each, Classifier | Discriminator)):
            raise ConfigError(
                "A reward is a function of a prompt and a completion, a text.Classifier(name, label) or a "
                f"text.Discriminator(texts), not {each!r:.60}."
            )
    return rewards


def describe(reward: Any) -> dict[str, Any]:
    """What a run keeps of a reward. Of a function, that is only its name and a digest."""
    if isinstance(reward, Classifier):
        return {"kind": "classifier", **dataclasses.asdict(reward), "model": absolute_name(reward.model)}
    if isinstance(reward, Discriminator):
        return {"kind": "discriminator"}
    return {"kind": "function", "name": reward_name(reward), "code": fingerprint(reward)[:16]}


def reward_name(reward: Any) -> str:
    if isinstance(reward, Classifier):
        return "classifier"
    if isinstance(reward, Discriminator):
        return "discriminator"
    return str(getattr(reward, "__name__", type(reward).__name__))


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
        names_completion = own[1] in parameters and (own[0] in parameters or next(iter(parameters)) == own[1])
        self._by_name = own if names_completion else ()
        taken = own if self._by_name else list(parameters)[:2]
        offered = [
            name for name in dict.fromkeys([*columns, "truncated"]) if isinstance(name, str) and name not in taken
        ]
        self._keywords = {name: name for name in (*self._by_name, *offered) if takes_any or name in parameters}
        by_key = {column_key(name): name for name in offered}
        for name in parameters:
            if name not in (*taken, *self._keywords) and column_key(name) in by_key:
                self._keywords[name] = by_key[column_key(name)]
        positional = () if self._by_name else (None, None)
        try:
            signature.bind(*positional, **dict.fromkeys(self._keywords))
        except TypeError as error:
            raise ConfigError(
                f"The reward {reward_name(function)}{signature} cannot be called: {error}. It gets a prompt and "
                f"a completion, and any of these by name: {', '.join(offered)}."
            ) from None

    def __call__(self, batch: RewardInputs) -> Tensor:
        pair = [prompt.content for prompt in batch.prompts], list(batch.texts)
        columns: dict[str, list[Any]] = {"truncated": list(batch.truncated)}
        columns |= {name: [prompt.columns[name] for prompt in batch.prompts] for name in batch.prompts[0].columns}
        columns |= dict(zip(self._by_name, pair, strict=False))
        arguments = () if self._by_name else pair
        keywords = {parameter: columns[name] for parameter, name in self._keywords.items()}
        if self._is_batched:
            return call_on_all(lambda: self._function(*arguments, **keywords), batch.names())
        return call_on_each(
            lambda row: self._function(*(each[row] for each in arguments), **{k: v[row] for k, v in keywords.items()}),
            batch.names(),
        )


def matched(functions: Sequence[Any], saved: Sequence[Mapping[str, Any]], *, in_order: bool) -> list[Any] | None:
    """`functions` in the places of the `saved` descriptions, or None if there is no telling which is which.

    Each is known by its name, and among namesakes by its code. The rest are taken as they come if `in_order`.
    """
    left, found = dict(enumerate(functions)), dict[int, Any]()
    given = [describe(function) for function in functions]
    for keys in (("name", "code"), ("name",)):
        for place, wanted in enumerate(saved):
            fitting = [n for n in left if all(given[n][key] == wanted.get(key) for key in keys)]
            rivals = [n for n, each in enumerate(saved) if all(each.get(key) == wanted.get(key) for key in keys)]
            if len(fitting) == 1 and set(rivals) - found.keys() == {place}:
                found[place] = left.pop(fitting[0])
    if left and not in_order:
        return None
    rest = iter(left.values())
    return [found[place] if place in found else next(rest) for place in range(len(saved))]
