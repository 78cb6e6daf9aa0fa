"""A model that is shown examples may go on to invent the next one. Only its answer before that counts.

A reply may as well reason in several paragraphs, or repeat the question. So it is cut only where what comes before is
an answer and what follows is laid out as a question.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from upswing.prompts.answers import json_in
from upswing.prompts.examples import Example, folded
from upswing.prompts.scorers import CONCLUSION, NUMBER, named_label, plain, read_number

USUAL_LEAD = re.compile(r"[#* ]*(Q|Question|Input|Problem|User|Human) ?\d*:")
INPUT_LEAD = re.compile(r"^\w+:(?= )")
SPARE_WORDS = 4  # As in "I make it 12".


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
    own = folded(asked)
    for gap in re.finditer(rf"\s*{re.escape(mark)}\s*|\s+" if mark else r"\s+", reply):
        head, tail = reply[: gap.start()], reply[gap.end() :]
        is_led = bool(lead) and tail.startswith(lead)
        is_parted = layout.separator in gap[0] and bool(layout.separator.strip(" "))
        is_break = is_parted or "\n" in gap[0]
        if not (is_led or is_break) or head.endswith(":") or not _may_answer(head, question, labels):
            continue
        is_bare, is_cued, is_usual = _is_bare(head, question, labels), _has_cue(tail, layout), USUAL_LEAD.match(tail)
        if not is_bare and own and f"{folded(tail)} ".startswith(f"{own} "):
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
        return any(plain(label) in plain(text) for label in labels)
    if read_number(question.output) is not None:
        return bool(NUMBER.search(text))
    return isinstance(question.value, str) or json_in(text) is not None


def _is_bare(text: str, question: Example, labels: Sequence[str]) -> bool:
    """Whether `text` is an answer of the right kind, and nothing else."""
    if labels:
        return plain(named_label(text, labels) or "") == plain(text)
    if read_number(question.output) is not None:
        return read_number(plain(text)) is not None
    return plain(text) in map(plain, question.right_answers)


def _is_final(text: str, question: Example) -> bool:
    """Whether `text` states a conclusion or is as short as an answer, and so is no first step of reasoning."""
    last = text.rpartition("\n")[2]
    return bool(CONCLUSION.search(last)) or len(text.split()) <= len(question.output.split()) + SPARE_WORDS
