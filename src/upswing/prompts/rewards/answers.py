"""Finds the answer in a model's reply: after its thoughts, inside the template's words, and before it runs on.

A model that is shown examples may go on to invent the next one. It may as well reason in several paragraphs, or repeat
the question. So a reply is cut only where what comes before is an answer and what follows is laid out as a question.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from upswing.prompts.data.examples import Example, normalize_text
from upswing.prompts.rewards.scorers import CONCLUSION, NUMBER, json_in, named_label, normalize_answer, read_number

THOUGHT_END = re.compile(r"</(think|thinking|thought|reasoning)>|\[/THINK\]", re.IGNORECASE)
THOUGHT_START = re.compile(r"\s*(<(think|thinking|thought|reasoning)>|\[THINK\])", re.IGNORECASE)
OPENER = re.compile(r'[{\[<"`]')
MARKER = "\ue000"
USUAL_LEAD = re.compile(r"[#* ]*(Q|Question|Input|Problem|User|Human) ?\d*:")
INPUT_LEAD = re.compile(r"^\w+:(?= )")
SPARE_WORDS = 4  # As in "I make it 12".


def without_thoughts(reply: str) -> str | None:
    """What follows a model's reasoning, or None if that never ends. A chat template may have opened the tag."""
    *_, last = [None, *THOUGHT_END.finditer(reply)]
    if last and (THOUGHT_START.match(reply) or f"<{last[1]}>" not in reply):
        return reply[last.end() :].strip()
    return None if THOUGHT_START.match(reply) else reply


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
    if not isinstance(tree, dict | list):
        return [] if tree == MARKER else None
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    for key, value in items:
        if (below := _path_to_marker(value)) is not None:
            return [key, *below]
    return None


def _value_at(tree: Any, path: Sequence[Any]) -> Any:
    try:
        for key in path:
            tree = tree[key] if isinstance(tree, list | dict) else None
    except (LookupError, TypeError):
        return None
    return tree


@dataclass(frozen=True)
class Layout:
    """A template's text before a question, before its answer, and between examples."""

    lead: str
    cue: str
    separator: str


def first_answer(reply: str, question: Example, asked: str, layout: Layout, labels: Sequence[str]) -> str:
    """`reply` up to a question of its own making. `asked` is the real one, as the prompt shows it."""
    reply, mark = reply.strip(), layout.separator.strip()
    # Where the template begins with the input, the inputs may have a lead of their own, such as "Table:".
    lead = layout.lead.strip() or "".join(INPUT_LEAD.findall(asked))
    if any(lead in right for right in question.right_answers):
        lead = ""
    has_parts = any(layout.separator in right for right in question.right_answers)
    own = normalize_text(asked)
    for gap in re.finditer(rf"\s*{re.escape(mark)}\s*|\s+" if mark else r"\s+", reply):
        head, tail = reply[: gap.start()], reply[gap.end() :]
        is_led = bool(lead) and tail.startswith(lead)
        is_parted = layout.separator in gap[0] and bool(layout.separator.strip(" "))
        is_break = is_parted or "\n" in gap[0]
        if not (is_led or is_break) or head.endswith(":") or not _may_answer(head, question, labels):
            continue
        is_bare, is_cued, is_usual = _is_bare(head, question, labels), _has_cue(tail, layout), USUAL_LEAD.match(tail)
        if not is_bare and own and f"{normalize_text(tail)} ".startswith(f"{own} "):
            continue  # It repeats the real question, and has yet to answer it.
        if is_led:  # A lead such as "-" begins other things too.
            is_cut = is_cued or (is_break and (is_bare or lead.endswith(":")))
        elif has_parts:
            is_cut = False
        elif is_bare:
            is_cut = is_parted or is_cued or bool(is_usual)
        else:
            # Reasoning may show one of these signs, so it takes two.
            is_asking = is_parted and tail.partition("\n")[0].rstrip().endswith("?")
            signs = bool(is_usual) or is_asking, is_parted and is_cued and not lead, _is_final(head, question)
            is_cut = sum(signs) >= 2
        if is_cut:
            return head
    return reply


def _has_cue(text: str, layout: Layout) -> bool:
    """Whether `text` begins with something and then the cue for an answer to it."""
    is_one_block = layout.separator.strip(" ") and layout.separator not in layout.cue
    block = text.partition(layout.separator)[0] if is_one_block else text
    return block.find(layout.cue.strip()) > 0


def _may_answer(text: str, question: Example, labels: Sequence[str]) -> bool:
    """False for a mere preamble, where the kind of answer is known."""
    if labels:
        return any(normalize_answer(label) in normalize_answer(text) for label in labels)
    if read_number(question.output) is not None:
        return bool(NUMBER.search(text))
    return isinstance(question.value, str) or json_in(text) is not None


def _is_bare(text: str, question: Example, labels: Sequence[str]) -> bool:
    """Whether `text` is an answer of the right kind, and nothing else."""
    if labels:
        return normalize_answer(named_label(text, labels) or "") == normalize_answer(text)
    if read_number(question.output) is not None:
        return read_number(normalize_answer(text)) is not None
    return normalize_answer(text) in map(normalize_answer, question.right_answers)


def _is_final(text: str, question: Example) -> bool:
    """Whether `text` states a conclusion or is as short as an answer, and so is no first step of reasoning."""
    last = text.rpartition("\n")[2]
    return bool(CONCLUSION.search(last)) or len(text.split()) <= len(question.output.split()) + SPARE_WORDS
