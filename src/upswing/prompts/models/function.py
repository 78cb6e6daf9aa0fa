"""A Python callable as a language model."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from upswing.base.coroutines import wait_for
from upswing.base.settings import checked
from upswing.prompts.data.examples import excerpt
from upswing.prompts.models.protocol import Decoding, EstimatedTokens, ModelError, Prompt, map_concurrently


class FunctionModel(EstimatedTokens):
    """`function(prompt) -> answer`, plain or `async`. Answers are cached under `name` and a hash of its code.

    The prompt is text, or a list of chat messages under a template with `chat`. With `batch_size`, the function takes
    a list of that many prompts at most, and returns a list. `concurrency` calls run at a time. The hash does not see a
    file or a server that the function reads: when that changes, change the name.
    """

    def __init__(
        self,
        function: Callable[[Any], Any],
        name: str,
        *,
        context: int | None = None,
        concurrency: int = 1,
        batch_size: int | None = None,
    ) -> None:
        super().__init__(context)
        self.function, self._name = function, checked("name", name, str)
        self._concurrency = checked("concurrency", concurrency, int, at_least=1)
        self._batch_size: int | None = checked("batch_size", batch_size, int | None, at_least=1)
        self.identity: Mapping[str, Any] = {"function": name}
        self.at_once = self._concurrency * (self._batch_size or 1)

    def answers(self, prompts: Iterable[Prompt], decoding: Decoding) -> Iterator[tuple[int, str]]:
        size, left = self._batch_size or 1, iter(prompts)
        batches = iter(lambda: list(islice(left, size)), [])
        # One at a time, it stays in the caller's thread: it may hold something that is tied to that.
        results: Iterator[tuple[int, list[str]]] = enumerate(map(self._ask, batches))
        if self._concurrency > 1:
            results = map_concurrently(self._ask, batches, self._concurrency)
        for number, answers in results:
            yield from enumerate(answers, number * size)

    def _ask(self, batch: list[Prompt]) -> list[str]:
        given = [prompt.messages if prompt.is_chat else prompt.text for prompt in batch]
        result = self.function(given if self._batch_size else given[0])
        if inspect.iscoroutine(result):
            result = wait_for(result)
        if not self._batch_size:
            result = [result]
        answers = list(result) if isinstance(result, Iterable) and not isinstance(result, str) else None
        if answers is None or len(answers) != len(batch):
            raise ModelError(
                f"{self._name} returned {excerpt(str(result))} for a list of {len(batch)} prompts. "
                "With a batch size, it must return a list with one answer for each."
            )
        for prompt, answer in zip(batch, answers, strict=True):
            if not isinstance(answer, str):
                raise ModelError(
                    f"{self._name} returned {answer!r} for the prompt {excerpt(prompt.text)}. It must return text."
                )
        return answers
