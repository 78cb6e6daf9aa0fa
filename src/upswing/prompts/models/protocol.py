"""What a language model is asked, what it must offer, and the parts that several kinds of model share."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self, TypeVar, runtime_checkable

from upswing.base.errors import UpswingError
from upswing.base.settings import checked

BYTES_PER_TOKEN = 4
Request = TypeVar("Request")
Result = TypeVar("Result")


class ModelError(UpswingError):
    """A language model or a text encoder cannot be loaded, or a call to it failed."""


@dataclass(frozen=True)
class Prompt:
    """A prompt whose first `shared` characters also begin other prompts.

    `turns` are its roles and their texts, where it is more than one message of the user's. It `is_chat` if its
    examples are among them.
    """

    text: str
    shared: int = 0
    turns: tuple[tuple[str, str], ...] = ()
    is_chat: bool = False

    @property
    def messages(self) -> list[dict[str, str]]:
        return [{"role": role, "content": content} for role, content in self.turns or [("user", self.text)]]


Ending = Literal["whole", "ran on", "stump"]  # Caches hold these words.


class Reply(str):
    """An answer, with whatever else its model tells.

    `tokens` counts the prompt's and its own. At the limit on tokens, the `ending` is `stump` for a model that ends its
    own turn, and `ran on` for one that only continues text. `odds` bounds each label's log-probability from above.
    """

    tokens: tuple[int, int] | None
    ending: Ending
    odds: Mapping[str, float] | None

    def __new__(
        cls,
        text: str,
        tokens: tuple[int, int] | None = None,
        ending: Ending = "whole",
        odds: Mapping[str, float] | None = None,
    ) -> Self:
        reply = super().__new__(cls, text)
        reply.tokens, reply.ending, reply.odds = tokens, ending, odds
        return reply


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

    def answers(self, prompts: Iterable[Prompt], decoding: Decoding) -> Iterator[tuple[int, str | None]]:
        """Each prompt's position and answer, in any order, as soon as it is known.

        An answer may be a `Reply`. None stands for a prompt that the model declines to answer. Any other failure
        raises. A prompt should be taken only when it is about to be sent, since `prompts` raises to call a halt.
        """


class EstimatedTokens:
    """The limits of a model whose tokenizer is out of reach: a token is taken for four bytes."""

    def __init__(self, context: int | None) -> None:
        self._context: int | None = checked("context", context, int | None, at_least=1)

    def count_tokens(self, text: str) -> int:
        return math.ceil(len(text.encode(errors="replace")) / BYTES_PER_TOKEN)

    def room(self, decoding: Decoding) -> int | None:
        return None if self._context is None else self._context - decoding.max_tokens


def cut_at_stop(text: str, stop: str) -> str:
    """The answer in a continuation. White space before it is no stop."""
    text = text.lstrip()
    return (text.partition(stop)[0] if stop else text).rstrip()


def map_concurrently(
    ask: Callable[[Request], Result], requests: Iterable[Request], concurrency: int
) -> Iterator[tuple[int, Result]]:
    """Each request's position and result, as they come. A request is taken only once a thread is free for it.

    Requests under way are paid for, so after any failure their results are handed over before it is raised.
    """
    waiting: dict[Future[Result], int] = {}

    def finished() -> Iterator[tuple[int, Result]]:
        for future in sorted(wait(waiting, return_when=FIRST_COMPLETED).done, key=waiting.__getitem__):
            yield waiting.pop(future), future.result()

    threads = ThreadPoolExecutor(concurrency)
    try:
        for place, request in enumerate(requests):
            waiting[threads.submit(ask, request)] = place
            if len(waiting) == concurrency:
                yield from finished()
        while waiting:
            yield from finished()
    except (Exception, KeyboardInterrupt):
        yield from ((place, future.result()) for future, place in waiting.items() if future.exception() is None)
        raise
    finally:
        threads.shutdown(wait=False)
