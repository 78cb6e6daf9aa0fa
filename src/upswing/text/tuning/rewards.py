"""What a user gives as a reward: functions, a Hugging Face classifier or a discriminator, and how a run knows each."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from os import PathLike
from typing import Any

import torch

from upswing.base.errors import ConfigError
from upswing.base.fingerprints import fingerprint
from upswing.text.files import Lines, read_lines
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


class Conversational:
    """A reward `function` that reads conversations, as TRL's do on chat data.

    It gets each prompt as a list of messages, and each completion as the list of messages that followed it.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise ConfigError(f"Conversational wraps a reward function, not {function!r:.60}.")
        self.function, self.__name__, self.__signature__ = function, reward_name(function), inspect.signature(function)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)


def listed(reward: Any) -> list[Any]:
    """One reward or several as a list, in which a discriminator has its texts read."""
    rewards = list(reward) if isinstance(reward, list | tuple) else [] if reward is None else [reward]
    for each in rewards:
        if isinstance(each, torch.nn.Module) or not (callable(each) or isinstance(each, Classifier | Discriminator)):
            raise ConfigError(
                "A reward is a function of a prompt and a completion, a text.Classifier(name, label) or a "
                f"text.Discriminator(texts), not {each!r:.60}."
            )
    return [
        Discriminator(list(read_lines(each.real, encoding=each.encoding, column=each.column).values()))
        if isinstance(each, Discriminator)
        else each
        for each in rewards
    ]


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
