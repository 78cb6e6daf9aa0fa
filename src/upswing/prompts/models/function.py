"""A Python callable as a language model."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from upswing.config.fields import checked
from upswing.prompts.examples import excerpt
from upswing.prompts.models.protocol import Decoding, ModelError, Prompt

BYTES_PER_TOKEN = 4


class Untokenized:
    """The limits of a model whose tokenizer is out of reach: a token is taken for four bytes."""

    def __init__(self, context: int | None) -> None:
        self._context: int | None = checked("context", context, int | None, at_least=1)

    def count_tokens(self, text: str) -> int:
        return math.ceil(len(text.encode(errors="replace")) / BYTES_PER_TOKEN)

    def room(self, decoding: Decoding) -> int | None:
        return None if self._context is None else self._context - decoding.max_tokens


class FunctionModel(Untokenized):
    """`function(prompt) -> answer`. Its answers are cached under `name`: change the name when they change."""

    def __init__(self, function: Callable[[str], str], name: str, *, context: int | None = None) -> None:
        super().__init__(context)
        self._function, self._name = function, checked("name", name, str)
        self.identity: Mapping[str, Any] = {"function": name}

    def answers(self, prompts: Sequence[Prompt], decoding: Decoding) -> Iterator[tuple[int, str]]:
        for place, prompt in enumerate(prompts):
            answer: object = self._function(prompt.text)
            if not isinstance(answer, str):
                raise ModelError(
                    f"{self._name} returned {answer!r} for the prompt {excerpt(prompt.text)}. It must return text."
                )
            yield place, answer
