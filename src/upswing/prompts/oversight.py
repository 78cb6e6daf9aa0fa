"""Watches a model's replies as they come, so that a fault costs a few requests and not a run's."""

from collections import Counter
from typing import Literal

from upswing.base.guards import Alerts
from upswing.prompts.examples import Example, excerpt
from upswing.prompts.models.protocol import ModelError, Prompt, Reply
from upswing.prompts.spending import Meter

Fault = Literal["unanswered", "cut-short"]
FAULTS: dict[Fault, tuple[str, str]] = {
    "unanswered": ("had no content", "Check its filter and its context, and that it is a chat model."),
    "cut-short": ("was cut short", "Raise max_tokens, or ask for shorter answers."),
}
# A model may fail the odd prompt. Past these bounds, something is wrong with the model.
FAULTY_QUESTIONS, FAULT_SHARE, ALL_FAULTS = 5, 0.25, 25
# No tokenizer gets a long prompt of ordinary text into fewer tokens than this makes of it.
LONG_PROMPT, MOST_CHARACTERS_A_TOKEN = 8000, 7


class Oversight:
    def __init__(self, alerts: Alerts, meter: Meter) -> None:
        self._alerts, self.meter = alerts, meter
        self._replies, self._faults, self._samples = 0, Counter[Fault](), dict[Fault, str]()
        self._questions: set[str] = set()  # Those with a fault.

    def count_earlier(self, replies: int) -> None:
        """Good replies that were kept. Without them, a run that goes on would see only the prompts that had failed."""
        self._replies += replies

    def require_health(self) -> None:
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

    def note(self, question: Example, prompt: Prompt, reply: Reply | None, fault: Fault | None, cause: str) -> None:
        """Count a request, which has a `fault` if its reply cannot be scored. The model may have given a `cause`."""
        self._replies += 1
        if fault:
            self._faults[fault] += 1
            self._questions.add(question.text)
            self._samples[fault] = excerpt(question.text)
            if reply:
                self._samples[fault] += f", which ends {reply[-60:]!r}"
            elif reply is None and cause:
                self._samples[fault] += f" ({cause})"
            what, advice = FAULTS[fault]
            self._alerts.warn(
                fault,
                f"The model's reply {what} on a prompt for {self._samples[fault]}. Such prompts are not scored: "
                f"learning passes over them, and the comparison leaves their questions out. {advice}",
            )
        length = len(" ".join(prompt.text.split()))
        if reply is not None and reply.tokens and length > max(LONG_PROMPT, MOST_CHARACTERS_A_TOKEN * reply.tokens[0]):
            self._alerts.warn(
                "prompt-cut",
                f"The model counted {reply.tokens[0]:,} tokens in a prompt of {length:,} characters, so its server "
                "seems to cut prompts short, as Ollama does. Raise the server's context, or use fewer shots.",
            )

    def note_run_on(self, question: Example, reply: str) -> None:
        self._alerts.warn(
            "ran-on",
            f"The model was still writing when it reached max_tokens, and scored 0: its reply for "
            f"{excerpt(question.text)} ends {reply[-60:]!r}. Such replies are scored as they stand. If answers need "
            "more room, raise max_tokens.",
        )
