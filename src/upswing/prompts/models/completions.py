"""What the JSON of a chat completion says, in the forms that servers send it."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from upswing.prompts.models.protocol import Decoding, Reply

# How servers say that a reply ended. Some name no ending at all; any that is not here means that it broke off.
WHOLE = "stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete", "completed", "end", ""
CUT_OFF = "length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded"
DECLINED = "content_filter", "refusal", "safety", "recitation", "sensitive", "tool_calls", "function_call"
# An error that is about one prompt's content or length, by its code or in words.
PROMPT_STATUSES = 200, 400, 403, 413, 422, 451
PROMPT_FAULT = re.compile(
    r"invalid.prompt|content.?(filter|policy|management|exists.risk)|policy.?violation|usage.polic|flagged"
    r"|(inappropriate|prohibited|sensitive|unsafe).content|data.?inspection|moderation.blocked"
    r"|context.(length|size|window)|(prompt|input).is.too.long|string.above.max.length|request.too.large",
    re.IGNORECASE,
)


def first_choice(body: Any) -> Mapping[str, Any] | None:
    choices = _at(body, "choices")
    return choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else None


def ending_of(choice: Mapping[str, Any]) -> str:
    return str(choice.get("finish_reason") or "").lower()


def is_declined(choice: Mapping[str, Any]) -> bool:
    return ending_of(choice) in DECLINED or bool(_at(choice, "message", "refusal"))


def has_failed(choice: Mapping[str, Any]) -> bool:
    """Whether the model broke off or said nothing, for no reason that another try would meet again."""
    ending, content = ending_of(choice), _content(choice)
    if is_declined(choice):
        return False
    if choice.get("error") or ending not in WHOLE + CUT_OFF:
        return True
    return ending in WHOLE and (content is None or not (content or ending))


def error_message(body: Any) -> str:
    found = _at(body, "error", "message") or _at(body, "error") or _at(body, "message") or _at(body, "detail")
    return str(found or _at(first_choice(body), "error", "message") or body)


def error_status(body: Any) -> int | None:
    """The HTTP status that an error in the body gives as its code."""
    code = str(_at(body, "error", "code"))
    return int(code) if code.isdecimal() and 400 <= int(code) < 600 else None


def refuses_prompt(status: int, body: Any) -> bool:
    """Whether an error is about this one prompt, so that others may yet be answered."""
    if status not in PROMPT_STATUSES or first_choice(body):
        return False
    codes = _at(body, "error", "code"), _at(body, "error", "innererror", "code"), _at(body, "code")
    return status == 413 or any(PROMPT_FAULT.search(str(said)) for said in (*codes, error_message(body)))


def reply_in(body: Any, decoding: Decoding) -> Reply | None:
    """The reply of a completion, or None if it has no answer. Reasoning in a field of its own is left out."""
    choice = first_choice(body)
    if choice is None or is_declined(choice) or has_failed(choice):
        return None
    used = _at(body, "usage", "prompt_tokens"), _at(body, "usage", "completion_tokens")
    # Where a server names no ending, only its count of tokens tells of the limit.
    is_at_limit = not ending_of(choice) and isinstance(used[1], int) and used[1] >= decoding.max_tokens
    return Reply(
        _content(choice) or "",
        tokens=used if all(isinstance(count, int) for count in used) and any(used) else None,
        ending="stump" if ending_of(choice) in CUT_OFF or is_at_limit else "whole",
        odds=_odds(_at(choice, "logprobs", "content"), decoding.labels),
    )


def _content(choice: Mapping[str, Any]) -> str | None:
    content = _at(choice, "message", "content")
    if isinstance(content, list):
        texts = [str(_at(part, "text")) for part in content if _at(part, "type") == "text"]
        return "".join(texts) if texts else None
    return content if isinstance(content, str) else None


def _odds(tokens: Any, labels: Sequence[str]) -> dict[str, float] | None:
    """Each label's log-probability as far as the first token tells it, if that token begins a label."""
    listed = _at(tokens[0], "top_logprobs") if isinstance(tokens, list) and tokens else None
    options = [
        (str(_at(option, "token")).strip().casefold(), float(chance))
        for option in (listed if isinstance(listed, list) else [])
        if isinstance(chance := _at(option, "logprob"), int | float) and math.isfinite(chance)
    ]
    found = {
        label: [chance for token, chance in options if token and label.casefold().startswith(token)] for label in labels
    }
    if len(options) < 2 or not any(found.values()):
        return None
    least = min(chance for _, chance in options)
    return {label: max(chances, default=least) for label, chances in found.items()}


def _at(tree: Any, *keys: str) -> Any:
    for key in keys:
        tree = tree.get(key) if isinstance(tree, Mapping) else None
    return tree
