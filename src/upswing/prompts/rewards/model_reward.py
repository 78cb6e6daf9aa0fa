"""The reward of a set of examples: the score of a language model's answer to the prompt that they make."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from os import PathLike
from typing import Any, NamedTuple

import numpy as np

from upswing.base.errors import ConfigError
from upswing.base.fingerprints import fingerprint
from upswing.base.guards import Alerts, require_finite
from upswing.base.settings import checked, one_of
from upswing.prompts.data.examples import Example, excerpt
from upswing.prompts.data.pool import Pool
from upswing.prompts.models.cache import AnswerCache, request_key
from upswing.prompts.models.function import FunctionModel
from upswing.prompts.models.protocol import Decoding, Model, ModelError, Prompt, Reply
from upswing.prompts.rewards.answers import THOUGHT_END, without_thoughts
from upswing.prompts.rewards.costs import Prices, UsageMeter
from upswing.prompts.rewards.monitor import ReplyMonitor, sign_of_truncation
from upswing.prompts.rewards.scorers import (
    Labels,
    Scorer,
    as_scorer,
    exact,
    json_match,
    json_overlap,
    label_in,
    normalize_answer,
    numeric,
)
from upswing.prompts.rewards.templates import Template

Reward = Callable[[Example, list[Example]], float]
# A question and its examples, and the place of the instruction if there are several.
Trial = tuple[Example, list[Example]] | tuple[Example, list[Example], int]
LEAST_CHANCE = 1e-4  # Grades stop at this chance of being right, or of being wrong.


class Outcome(NamedTuple):
    """`grade` is the log-odds of the right label, where the model tells them. It shows how near a miss was."""

    reward: float
    grade: float | None = None


class ModelReward:
    """A `reward` for `fit` that asks `model` in batches, and never sends the same request twice.

    `model` is a `LocalModel`, an `Endpoint`, a `FunctionModel` or any callable from prompt to answer. `cache`
    is an SQLite file that keeps answers between runs. `calls` counts the requests that it did not hold. An answer has
    `max_new_tokens` at most, also called `max_tokens`: by default 64.
    """

    def __init__(
        self,
        model: Model | Callable[[str], str],
        *,
        template: Template | None = None,
        scorer: Scorer = exact,
        max_new_tokens: int | None = None,
        max_tokens: int | None = None,
        cache: str | PathLike[str] | None = None,
    ) -> None:
        if not isinstance(model, Model):
            if not callable(model):
                raise ConfigError(f"model must be a LocalModel, an Endpoint or a callable, not {model!r}.")
            if cache is not None:
                raise ConfigError("A cache must tell one callable from another: use FunctionModel(function, name).")
            model = FunctionModel(model, getattr(model, "__name__", "The model"))
        self.model = model
        self.template: Template = checked("template", template, Template | None) or Template()
        self._scorer: Scorer = as_scorer(checked("scorer", scorer, Scorer))
        self.labels = scorer.labels if isinstance(scorer, Labels) else ()
        most = one_of(max_new_tokens=max_new_tokens, max_tokens=max_tokens)
        self.max_tokens: int = checked("max_tokens", 64 if most is None else most, int, at_least=1)
        self._decoding = Decoding(
            self.max_tokens,
            stop=self.template.separator if self.template.separator.strip(" ") else "",
            labels=self.labels,
            gap=self.template.gap,
        )
        self._cache = AnswerCache(cache)
        self._identity: Mapping[str, Any] | None = None
        self.at_once: int = getattr(model, "at_once", 1)
        self.longest_reply: int = max(self.max_tokens, getattr(model, "own_max_tokens", 0))
        self.calls = 0

    def __call__(self, question: Example, shots: list[Example]) -> float:
        ((_, score),) = self.scores([(question, shots)])
        if score is None:
            raise ModelError(f"The model gave no answer to {excerpt(question.text)}.")
        return score

    def scores(self, trials: Sequence[Trial]) -> Iterator[tuple[int, float | None]]:
        """Each trial's position and score. It is None where the model gives no whole answer."""
        for place, outcome in self.outcomes(trials, ReplyMonitor(Alerts(), UsageMeter(Prices())), lambda done: None):
            yield place, outcome.reward if outcome else None

    def outcomes(
        self, trials: Sequence[Trial], monitor: ReplyMonitor, on_progress: Callable[[int], None]
    ) -> Iterator[tuple[int, Outcome | None]]:
        """`scores` with their grades. Before each request, `on_progress` is told how many are done, and may raise."""
        prompts = [self.template.prompt(*trial) for trial in trials]
        asked = {prompt: question for prompt, (question, *_) in zip(prompts, trials, strict=True)}
        replies: dict[Prompt, Reply | None] = {
            prompt: reply for prompt in asked if (reply := self._cached(prompt)) is not None
        }
        unsent = deque(prompt for prompt in asked if prompt not in replies)
        monitor.count_answered(len(replies))
        meter = monitor.meter
        reserved: dict[Prompt, float] = {}  # The most that each request under way can cost.

        def send(sent: list[Prompt]) -> Iterator[Prompt]:
            """As many of the unsent prompts as the cap on cost lets be under way together."""
            while unsent:
                on_progress(len(replies))
                monitor.require_few_faults()
                if meter.is_capped:
                    worst = meter.worst_cost(len(unsent[0].text.encode(errors="replace")), self.longest_reply)
                    fits = meter.can_spend(sum(reserved.values()) + worst)
                    # The first request goes alone, to show what the server adds to a prompt.
                    if reserved and not (fits and meter.usage.requests):
                        return
                    if not fits:
                        raise meter.cost_error()
                    reserved[unsent[0]] = worst
                sent.append(unsent.popleft())
                yield sent[-1]

        try:
            while unsent:
                sent: list[Prompt] = []
                for place, answer in self.model.answers(send(sent), self._decoding):
                    reserved.pop(sent[place], None)
                    replies[sent[place]] = self._received(answer, sent[place], asked[sent[place]], monitor)
            monitor.require_few_faults()
        finally:
            # Answers are stored before any is scored, and scored even if a later call fails: none is lost.
            for place, (prompt, (question, *_)) in enumerate(zip(prompts, trials, strict=True)):
                if prompt in replies:
                    yield place, self._outcome(replies[prompt], question, monitor)

    def predictions(self, trials: Sequence[Trial]) -> list[str | None]:
        """What the scorer would get of each answer, or the label that it names. None is for no whole answer.

        These are an application's questions, so they stay out of the cache.
        """
        predictions: list[str | None] = [None] * len(trials)
        for place, answer in self.model.answers([self.template.prompt(*trial) for trial in trials], self._decoding):
            question, reply = trials[place][0], answer if answer is None or isinstance(answer, Reply) else Reply(answer)
            # A reply that was cut off is scored if its first line is right, and here there is no telling.
            whole = reply and (
                self._whole(reply, question) or (self._without_thoughts(reply) or "").rpartition("\n")[0] or None
            )
            if whole is not None:
                said = self.answer_in(whole, question)
                predictions[place] = label_in(said, self.labels) or said
        return predictions

    def copying_score(self, question: Example, shots: Sequence[Example]) -> float:
        """The score of answering with no model: by the examples' commonest output, and of equals the earliest."""
        ((output, _),) = Counter(shot.output for shot in shots).most_common(1)
        return checked_score("scorer", question, lambda: self._scorer(output, question))

    def reply(self, question: Example, shots: list[Example], instruction: int = 0) -> str | None:
        """What the model said to this prompt, if it has been asked."""
        return self._cached(self.template.prompt(question, shots, instruction))

    def answer_in(self, reply: str, question: Example) -> str:
        """What the scorer gets of a reply."""
        return self.template.answer_in(reply, question, self.labels)

    def fingerprint(self) -> str:
        """A hash of the scorer's code, and of the model's code or identity. Where the model runs is left out."""
        if isinstance(self.model, FunctionModel):
            return fingerprint(self._scorer) + fingerprint(self.model.function)
        incidental = "endpoint", "extra_body", "dtype"  # The request options may hold a credential, which is renewed.
        identity = {name: part for name, part in self.model.identity.items() if name not in incidental}
        return fingerprint(self._scorer) + fingerprint(identity)

    @property
    def has_token_conventions(self) -> bool:
        """Whether the model is a local one with a chat template, further special tokens, or forced or barred ones."""
        return "conventions" in self.model.identity

    @property
    def restricted_to(self) -> int:
        """The number of labels that the model's decoding is held to, or 0 if it writes freely."""
        return len(self.labels) if "local" in self.model.identity else 0

    def refresh(self) -> None:
        """Look at the model's code anew, as each run does: in a notebook, it may have been edited since."""
        self._identity = None

    def count_tokens(self, question: Example, shots: Sequence[Example]) -> int:
        """Under the longest instruction."""
        places = range(len(self.template.instructions))
        return max(self.model.count_tokens(self.template.prompt(question, shots, place).text) for place in places)

    def check(self, pool: Pool, questions: Sequence[Example], shots: int) -> None:
        """Refuse outputs that cannot be scored, and the longest possible prompt if it does not fit."""
        for example in pool.examples:
            self.template.shot(example)
        for question in questions:
            self.template.prompt(question, [])
            if self._scorer in (numeric, json_match, json_overlap):
                self._scorer("", question)
        room = self.model.room(self._decoding)
        if room is None:
            return
        count = self.model.count_tokens
        lengths = np.array([count(self.template.shot(example)) for example in pool.examples])
        longest_first = np.argsort(-lengths, kind="stable")
        for question in questions:
            picks = longest_first[pool.offered(question.text, question.candidates)[longest_first]][:shots]
            tokens = self.count_tokens(question, pool.take(picks))
            if tokens > room:
                raise ConfigError(
                    f"The question {excerpt(question.text)} with the longest examples, such as "
                    f"{excerpt(pool.examples[picks[0]].text)}, makes a prompt of {tokens:,} tokens, and the "
                    f"model's context has room for {max(room, 0):,} beside the answer. No call was made. "
                    "Use fewer shots, shorter texts, a lower max_tokens or a model with a longer context."
                )

    def close(self) -> None:
        self._cache.close()

    def _received(self, answer: str | None, prompt: Prompt, question: Example, monitor: ReplyMonitor) -> Reply | None:
        """Count a request, and keep its answer if it has a whole one."""
        self.calls += 1
        reply = answer if answer is None or isinstance(answer, Reply) else Reply(answer)
        if reply is not None and reply.tokens:
            monitor.meter.record(*reply.tokens, estimated=False)
        else:
            count = self.model.count_tokens
            monitor.meter.record(count(prompt.text), count(reply) if reply else 0, estimated=True)

        if reply is None:
            monitor.note_fault("unanswered", question, getattr(self.model, "last_refusal", ""))
            return None
        if sign := sign_of_truncation(prompt, reply):
            if self.model.room(self._decoding) is None:
                monitor.note_fault("prompt-cut", question, sign)
                return None
            monitor.note_low_count(sign)  # The prompt fits the context that was given, so the count may be at fault.
        if (kept := self._whole(reply, question)) is None:
            monitor.note_fault("cut-short", question, f"it ends {reply[-60:]!r}" if reply else "")
            return None
        self._cache.put(self._key(prompt), kept)
        monitor.count_answered(1)
        return kept

    def _whole(self, reply: Reply, question: Example) -> Reply | None:
        kept = self._without_thoughts(reply)
        return None if kept is None or (kept.ending == "stump" and not self._has_ended(kept, question)) else kept

    def _cached(self, prompt: Prompt) -> Reply | None:
        reply = self._cache.get(self._key(prompt))
        return None if reply is None else self._without_thoughts(reply)

    def _without_thoughts(self, reply: Reply) -> Reply | None:
        """`reply` without the model's thoughts, unless the template asks for them. None if it holds nothing else."""
        text = reply if THOUGHT_END.search(self.template.example) else without_thoughts(reply)
        if text == reply:
            return reply
        return Reply(text, ending=reply.ending) if text else None

    def _has_ended(self, reply: str, question: Example) -> bool:
        """Whether a reply that was cut off had given a whole answer by then, and was only running on."""
        if self.template.first_answer(reply, question, self.labels) != reply.strip():
            return True
        first, more, _ = reply.strip().partition("\n")
        said = normalize_answer(self.template.answer_in(first))
        options = {normalize_answer(option) for option in self.labels or question.right_answers}
        may_go_on = not self.labels or any(option != said and option.startswith(said) for option in options)
        return said in options and (bool(more) or not may_go_on)

    def _outcome(self, reply: Reply | None, question: Example, monitor: ReplyMonitor) -> Outcome | None:
        if reply is None:
            return None
        reward = checked_score("scorer", question, lambda: self._scorer(self.answer_in(reply, question), question))
        if reply.ending == "ran on" and reward == 0 and not self._has_ended(reply, question):
            monitor.note_run_on(question, reply)
        return Outcome(reward, _grade(reply.odds, question) if reply.odds else None)

    def _key(self, prompt: Prompt) -> str:
        self._identity = self._identity or self._identify()
        return request_key(self._identity, self._decoding, prompt.messages if prompt.turns else prompt.text)

    def _identify(self) -> Mapping[str, Any]:
        """In a cache, a bare name stands for the first code to use it, since early caches hold nothing more."""
        identity = self.model.identity
        if not isinstance(self.model, FunctionModel):
            return identity
        code = fingerprint(self.model.function)
        return identity if self._cache.first_code(identity["function"], code) == code else {**identity, "code": code}


def _grade(odds: Mapping[str, float], question: Example) -> float | None:
    right = set(map(normalize_answer, question.right_answers))
    if not (known := [chance for label, chance in odds.items() if normalize_answer(label) in right]):
        return None
    chance = min(max(math.exp(max(known)), LEAST_CHANCE), 1 - LEAST_CHANCE)
    return round(math.log(chance / (1 - chance)), 3)


def checked_score(name: str, question: Example, judge: Callable[[], Any]) -> float:
    """The finite number that the user's `reward` or `scorer` gives. Its own error goes on, with a note."""
    try:
        result = judge()
    except Exception as error:
        error.add_note(f"The {name} raised this on the question {excerpt(question.text)}. It was not scored.")
        raise
    try:
        if isinstance(result, str | bytes):
            raise TypeError  # float() would read it.
        score = float(result)
    except (TypeError, ValueError, RuntimeError):
        raise ConfigError(
            f"The {name} returned {result!r} for {excerpt(question.text)}. It must return one number."
        ) from None
    require_finite(
        score,
        lambda value, _: (
            f"The {name} is {value} for the question {excerpt(question.text)}. "
            "No update was made. Check it for a division by zero or a logarithm of zero."
        ),
    )
    return score
