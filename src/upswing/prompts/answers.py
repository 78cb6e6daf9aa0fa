"""Finds the answer in a model's reply."""

import json
import re
from collections.abc import Sequence
from typing import Any

THOUGHT_END = re.compile(r"</(think|thinking|thought|reasoning)>|\[/THINK\]", re.IGNORECASE)
THOUGHT_START = re.compile(r"\s*(<(think|thinking|thought|reasoning)>|\[THINK\])", re.IGNORECASE)
FENCED = re.compile(r"```[\w+-]*\n(.*?)\n?```", re.DOTALL)
OPENER = re.compile(r'[{\[<"`]')
MARKER = "\ue000"
MOST_STARTS = 50


def without_thoughts(reply: str) -> str | None:
    """What follows a model's reasoning, or None if that never ends. A chat template may have opened the tag."""
    *_, last = [None, *THOUGHT_END.finditer(reply)]
    if last and (THOUGHT_START.match(reply) or f"<{last[1]}>" not in reply):
        return reply[last.end() :].strip()
    return None if THOUGHT_START.match(reply) else reply


def json_in(text: str) -> Any:
    """The first JSON object or list in `text`, or else None. A fenced block comes before the prose around it."""
    text, decoder, end = fenced[1] if (fenced := FENCED.search(text)) else text, json.JSONDecoder(strict=False), 0
    for start in [match.start() for match in re.finditer(r"[{\[]", text)][:MOST_STARTS]:
        try:
            if start >= end:
                return decoder.raw_decode(text, start)[0]
        except json.JSONDecodeError as error:
            end = error.pos  # A whole part of a broken value is not the answer.
        except (ValueError, RecursionError):
            break
    return None


def opening_of(cue: str) -> str:
    """The end of `cue` that opens the answer with a bracket or a quote, such as `{"type": "` in `A: {"type": "`."""
    opener = OPENER.search(cue, cue.find("\n") + 1)
    return cue[opener.start() :] if opener else ""


class AnswerForm:
    """`pieces` are a template's text and names in turn, from the text before the answer to its end."""

    def __init__(self, pieces: Sequence[str]) -> None:
        cue, self._ending = pieces[0], pieces[-1].strip()
        self._label, self._opening = cue.strip().rpartition("\n")[2], opening_of(cue)
        self._is_lone = len(pieces) == 3
        self._path = _path_of_output([self._opening, *pieces[1:]])

    def answer_in(self, reply: str) -> str:
        reply = reply.strip()
        if self._path:
            for text in (reply, self._opening + reply):
                if (found := _value_at(json_in(text), self._path)) is not None:
                    return found if isinstance(found, str) else json.dumps(found, ensure_ascii=False)
        if self._is_lone and self._opening and self._ending:
            opening, ending = _loosely(self._opening), _loosely(self._ending)
            if wrapped := re.fullmatch(rf".*?{opening}(.*){ending}(?:\W*|\s.*)", reply, re.DOTALL):
                return wrapped[1].strip()
        reply = reply.removeprefix(self._label).lstrip()
        if self._is_lone and self._opening:
            reply = re.sub(rf"^{_loosely(self._opening)}", "", reply)
        return reply.removesuffix(self._ending).strip()


def _loosely(text: str) -> str:
    """A pattern for `text`, however it is spaced."""
    return r"\s*".join(map(re.escape, re.findall(r"\w+|\S", text)))


def _path_of_output(pieces: Sequence[str]) -> list[str | int] | None:
    """The keys that lead to the output, if the pieces lay out JSON."""
    text = pieces[0]
    for name, after in zip(pieces[1::2], pieces[2::2], strict=True):
        mark = MARKER if name == "output" else ""
        is_quoted = len(re.findall(r'(?<!\\)"', text)) % 2
        text += (mark if is_quoted else f'"{mark}"') + after
    return _path_to_marker(json_in(text))


def _path_to_marker(tree: Any) -> list[str | int] | None:
    items = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ()
    for key, value in items:
        if (below := _path_to_marker(value)) is not None:
            return [key, *below]
    return [] if tree == MARKER else None


def _value_at(tree: Any, path: Sequence[Any]) -> Any:
    try:
        for key in path:
            tree = tree[key] if isinstance(tree, list | dict) else None
    except (LookupError, TypeError):
        return None
    return tree
