"""The reward of a set of examples: the score of a language model's answer to the prompt that they make."""

from collections.abc import Callable, Iterator, Sequence
from os import PathLike
from typing import Any

import numpy as np

from upswing.base.errors import ConfigError
from upswing.base.guards import require_finite
from upswing.config.fields import checked
from upswing.prompts.cache import AnswerCache, request_key
from upswing.prompts.examples import Example, excerpt
from upswing.prompts.models.function import FunctionModel
from upswing.prompts.models.protocol import Decoding, Model, ModelError, Prompt
from upswing.prompts.pool import Pool
from upswing.prompts.scorers import Labels, Scorer, exact, numeric
from upswing.prompts.templates import Template

Reward = Callable[[Example, list[Example]], float]
Trial = tuple[Example, list[Example]]


class ModelReward:
    """A `reward` for `fit` that asks `model` in batches, and never sends the same request twice.

    `model` is a `LocalModel`, an `Endpoint`, a `FunctionModel` or any callable from prompt to answer. `cache`
    is an SQLite file that keeps answers between runs. `calls` counts the requests that it did not hold.
    """

    def __init__(
        self,
        model: Model | Callable[[str], str],
        *,
        template: Template | None = None,
        scorer: Scorer = exact,
        max_tokens: int = 64,
        cache: str | PathLike[str] | None = None,
    ) -> None:
        if not isinstance(model, Model):
            if not callable(model):
                raise ConfigError(f"model must be a LocalModel, an Endpoint or a callable, not {model!r}.")
            if cache is not None:
                raise ConfigError("A cache must tell one callable from another: use FunctionModel(function, name).")
            model = FunctionModel(model, getattr(model, "__name__", "The model"))
        self._model = model
        self.template: Template = checked("template", template, Template | None) or Template()
        self._scorer: Scorer = checked("scorer", scorer, Scorer)
        self._decoding = Decoding(
            checked("max_tokens", max_tokens, int, at_least=1),
            stop=self.template.separator if self.template.separator.strip(" ") else "",
            labels=scorer.labels if isinstance(scorer, Labels) else (),
            gap=self.template.gap,
        )
        self._cache = AnswerCache(cache)
        self.calls = 0

    def __call__(self, question: Example, shots: list[Example]) -> float:
        ((_, score),) = self.scores([(question, shots)])
        if score is None:
            raise ModelError(f"The model gave no answer to {excerpt(question.input)}.")
        return score

    def scores(self, trials: Sequence[Trial]) -> Iterator[tuple[int, float | None]]:
        """Each trial's position and score. It is None where the model declines to answer."""
        prompts = [self.template.prompt(*trial) for trial in trials]
        replies: dict[Prompt, str | None] = {}
        for prompt in dict.fromkeys(prompts):
            if (reply := self._cache.get(self._key(prompt))) is not None:
                replies[prompt] = reply
        new = [prompt for prompt in dict.fromkeys(prompts) if prompt not in replies]
        try:
            for place, reply in self._model.answers(new, self._decoding) if new else ():
                self.calls += 1
                replies[new[place]] = reply
                if reply is not None:
                    self._cache.put(self._key(new[place]), reply)
        finally:
            # Answers are stored before any is scored, and scored even if a later call fails: none is lost.
            for place, (prompt, (question, _)) in enumerate(zip(prompts, trials, strict=True)):
                if prompt in replies:
                    yield place, self._score(replies[prompt], question)

    def reply(self, question: Example, shots: list[Example]) -> str | None:
        """What the model said to this prompt, if it has been asked."""
        return self._cache.get(self._key(self.template.prompt(question, shots)))

    def check(self, pool: Pool, questions: Sequence[Example], shots: int) -> None:
        """Refuse outputs that cannot be scored, and the longest possible prompt if it does not fit."""
        if self._scorer is numeric:
            for question in questions:
                numeric("", question)
        room = self._model.room(self._decoding)
        if room is None:
            return
        count = self._model.count_tokens
        lengths = np.array([count(self.template.shot(example)) for example in pool.examples])
        longest_first = np.argsort(-lengths, kind="stable")
        for question in questions:
            picks = longest_first[pool.offered(question.input, question.candidates)[longest_first]][:shots]
            tokens = count(self.template.render(question, pool.take(picks)))
            if tokens > room:
                raise ConfigError(
                    f"The question {excerpt(question.input)} with the longest examples, such as "
                    f"{excerpt(pool.examples[picks[0]].input)}, makes a prompt of {tokens:,} tokens, and the "
                    f"model's context has room for {max(room, 0):,} beside the answer. No call was made. "
                    "Use fewer shots, shorter texts, a lower max_tokens or a model with a longer context."
                )

    def close(self) -> None:
        self._cache.close()

    def _score(self, reply: str | None, question: Example) -> float | None:
        if reply is None:
            return None
        return judged("scorer", question, lambda: self._scorer(self.template.answer_in(reply), question))

    def _key(self, prompt: Prompt) -> str:
        return request_key(self._model.identity, self._decoding, prompt.text)


def judged(name: str, question: Example, judge: Callable[[], Any]) -> float:
    """The finite number that the user's `reward` or `scorer` gives. Its own error goes on, with a note."""
    try:
        result = judge()
    except Exception as error:
        error.add_note(f"The {name} raised this on the question {excerpt(question.input)}. It was not scored.")
        raise
    try:
        score = float(None if isinstance(result, str | bytes) else result)  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError):
        raise ConfigError(
            f"The {name} returned {result!r} for {excerpt(question.input)}. It must return one number."
        ) from None
    require_finite(
        score,
        lambda value, _: (
            f"The {name} is {value} for the question {excerpt(question.input)}. "
            "No update was made. Check it for a division by zero or a logarithm of zero."
        ),
    )
    return score
