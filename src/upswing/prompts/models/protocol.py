"""What a language model is asked, and what it must offer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from upswing.base.errors import UpswingError


class ModelError(UpswingError):
    """A language model or a text encoder cannot be loaded, or a call to it failed."""


@dataclass(frozen=True)
class Prompt:
    """A prompt whose first `shared` characters also begin other prompts."""

    text: str
    shared: int = 0


@dataclass(frozen=True)
class Decoding:
    """How to answer: greedily, in `max_tokens` at most, up to `stop`, and as one of `labels` if any.

    A model that cannot be held to labels answers freely. A chat model ends its own turn, so it ignores
    `stop`. `gap` is the white space between the prompt and a label that continues it.
    """

    max_tokens: int
    stop: str = ""
    labels: tuple[str, ...] = ()
    gap: str = " "


@runtime_checkable
class Model(Protocol):
    @property
    def identity(self) -> Mapping[str, Any]:
        """Whatever decides an answer besides the prompt and the decoding, as JSON. It holds no secret."""

    def count_tokens(self, text: str) -> int:
        """The length of `text` as a prompt."""

    def room(self, decoding: Decoding) -> int | None:
        """The most tokens that a prompt may have, or None if that is not known."""

    def answers(self, prompts: Sequence[Prompt], decoding: Decoding) -> Iterator[tuple[int, str | None]]:
        """Each prompt's position and answer, in any order, as soon as it is known.

        None stands for a prompt that the model declines to answer. Any other failure raises.
        """


def cut_at_stop(text: str, stop: str) -> str:
    """The answer in a continuation. White space before it is no stop."""
    text = text.lstrip()
    return (text.partition(stop)[0] if stop else text).rstrip()
