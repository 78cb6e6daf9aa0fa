"""Watches a model's replies as they come, so that a fault costs a few requests and not a run's."""

import re
from collections import Counter
from typing import Literal

from upswing.base.guards import Alerts
from upswing.prompts.data.examples import Example, excerpt
from upswing.prompts.models.protocol import ModelError, Prompt, Reply
from upswing.prompts.rewards.costs import UsageMeter

Fault = Literal["unanswered", "cut-short", "prompt-cut"]
FAULTS: dict[Fault, tuple[str, str]] = {
    "unanswered": ("had no content", "Check its filter and its context, and that it is a chat model."),
    "cut-short": ("was cut short", "Raise max_tokens, or ask for shorter answers."),
    "prompt-cut": (
        "was to truncated input",
        "Raise the server's context, which is small in Ollama, or use fewer shots. "
        "If the server only counts too few tokens, give its context: --context, or context= of Endpoint.",
    ),
}
# A model may fail the odd prompt. Past these bounds, something is wrong with the model.
FAULTY_QUESTIONS, FAULT_SHARE, ALL_FAULTS = 5, 0.25, 25
# No tokenizer gets a long prompt of ordinary text into fewer tokens than this makes of it.
LONG_PROMPT, MOST_CHARACTERS_A_TOKEN = 8000, 7


class ReplyMonitor:
    def __init__(self, alerts: Alerts, meter: UsageMeter) -> None:
        self._alerts, self.meter = alerts, meter
        self._replies, self._faults, self._samples = 0, Counter[Fault](), dict[Fault, str]()
        self._questions: set[str] = set()  # Those with a fault.

    def count_answered(self, replies: int) -> None:
        """Cached replies count too, or a run that goes on would see only the prompts that had failed."""
        self._replies += replies

    def require_few_faults(self) -> None:
        count = self._faults.total()
        # A question that is refused is refused with any examples, and learning keeps trying it.
        is_widespread = len(self._questions) >= FAULTY_QUESTIONS and count > FAULT_SHARE * self._replies
        if is_widespread or count == self._replies >= ALL_FAULTS:
            ((fault, _),) = self._faults.most_common(1)
            what, advice = FAULTS[fault]
            raise ModelError(
                f"The model's reply {what} for {count:,} of {self._replies:,} prompts, "
                f"such as one for {self._samples[fault]}. {advice}"
            )

    def note_fault(self, fault: Fault, question: Example, detail: str) -> None:
        """Count a request whose reply cannot be scored."""
        self._replies += 1
        self._faults[fault] += 1
        self._questions.add(question.text)
        self._samples[fault] = f"{excerpt(question.text)} ({detail})" if detail else excerpt(question.text)
        what, advice = FAULTS[fault]
        self._alerts.warn(
            fault,
            f"The model's reply {what} on a prompt for {self._samples[fault]}. Such prompts are not scored: "
            f"learning passes over them, and the comparison leaves their questions out. {advice}",
        )

    def note_low_count(self, sign: str) -> None:
        self._alerts.warn(
            "prompt-cut",
            f"A prompt that fits the model's context seems to have been truncated: {sign}. Such prompts are scored. "
            "Check that the server is set to that context.",
        )

    def note_run_on(self, question: Example, reply: str) -> None:
        self._alerts.warn(
            "ran-on",
            f"The model was still writing when it reached max_tokens, and scored 0: its reply for "
            f"{excerpt(question.text)} ends {reply[-60:]!r}. Such replies are scored as they stand. If answers need "
            "more room, raise max_tokens.",
        )


def sign_of_truncation(prompt: Prompt, reply: Reply) -> str | None:
    """In words, what shows that a server dropped a part of `prompt`, as some silently do."""
    if not reply.tokens or not reply.tokens[0] or len(prompt.text) <= LONG_PROMPT:
        return None
    # A run of spaces, or of dashes in a table, may be one token however long it is.
    length = len(re.sub(r"(\W)\1+", r"\1", " ".join(prompt.text.split())))
    if length <= max(LONG_PROMPT, MOST_CHARACTERS_A_TOKEN * reply.tokens[0]):
        return None
    return f"the server counted {reply.tokens[0]:,} tokens in {len(prompt.text):,} characters"
