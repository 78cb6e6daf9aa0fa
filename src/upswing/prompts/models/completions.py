"""What the JSON of a chat completion says, in the forms that servers send it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from upswing.prompts.models.protocol import Reply


def first_choice(body: Any) -> Mapping[str, Any] | None:
    choices = _at(body, "choices")
    return choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else None


def is_declined(choice: Mapping[str, Any]) -> bool:
    return choice.get("finish_reason") == "content_filter" or bool(_at(choice, "message", "refusal"))


def has_failed(choice: Mapping[str, Any]) -> bool:
    """Whether the model broke off or said nothing, for no reason that another try would meet again."""
    ending = choice.get("finish_reason")
    broken = ending in ("error", "abort") or bool(choice.get("error"))
    return not is_declined(choice) and (broken or (_content(choice) is None and ending != "length"))


def error_message(body: Any) -> str:
    found = _at(body, "error", "message") or _at(body, "error") or _at(body, "message") or _at(body, "detail")
    return str(found or _at(first_choice(body), "error", "message") or body)


def error_status(body: Any) -> int | None:
    """The HTTP status that an error in the body gives as its code."""
    code = str(_at(body, "error", "code"))
    return int(code) if code.isdecimal() and 400 <= int(code) < 600 else None


def is_filtered(body: Any) -> bool:
    """Whether an error is about this one prompt's content."""
    codes = _at(body, "error", "code"), _at(body, "error", "innererror", "code")
    return any(code in ("content_filter", "content_policy_violation", "ResponsibleAIPolicyViolation") for code in codes)


def reply_in(body: Any, labels: Sequence[str]) -> Reply | None:
    """The reply of a completion, or None if it has no answer. Reasoning in a field of its own is left out."""
    choice = first_choice(body)
    if choice is None or is_declined(choice) or has_failed(choice):
        return None
    used = _at(body, "usage", "prompt_tokens"), _at(body, "usage", "completion_tokens")
    return Reply(
        _content(choice) or "",
        tokens=used if all(isinstance(count, int) for count in used) and any(used) else None,
        ending="stump" if choice.get("finish_reason") in ("length", "max_tokens", "model_length") else "whole",
        odds=_odds(_at(choice, "logprobs", "content"), labels),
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
