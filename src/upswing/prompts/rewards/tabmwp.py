"""TabMWP (Lu et al. 2023): the prompt for its maths problems about a table, and the matching of their answers."""

import re
from difflib import SequenceMatcher
from string import ascii_uppercase

from upswing.prompts.data.examples import Example
from upswing.prompts.rewards.scorers import conclusion, named_label, normalize_answer, read_number, stated_number
from upswing.prompts.rewards.templates import Template

TABMWP_TEMPLATE = Template("{input}\nAnswer: {solution} The answer is {output}.")
LETTER = re.compile(r"\(([A-Z])\)|^([A-Z])[.)]?$")
LIKENESS = 0.6


def tabmwp_match(answer: str, question: Example) -> float:
    """1 for the right option, by its text, letter or likeness; or for the right number, to two decimals."""
    return max(_matches(answer, output, question.choices) for output in question.right_answers)


def _matches(answer: str, output: str, choices: tuple[str, ...]) -> float:
    if choices:
        return float(normalize_answer(_chosen(conclusion(answer), choices) or "") == normalize_answer(output))
    expected, given = read_number(output), stated_number(answer)
    if expected is None:
        return float(normalize_answer(conclusion(answer)) == normalize_answer(output))
    return float(given is not None and round(given, 2) == round(expected, 2))


def _chosen(answer: str, choices: tuple[str, ...]) -> str | None:
    spelt = {normalize_answer(choice): choice for choice in choices}
    if normalize_answer(answer) in spelt:
        return spelt[normalize_answer(answer)]
    if letter := LETTER.search(answer):
        return dict(zip(ascii_uppercase, choices, strict=False)).get(letter[1] or letter[2])
    if named := named_label(answer, choices):
        return named
    likeness, closest = max((SequenceMatcher(None, normalize_answer(answer), text).ratio(), text) for text in spelt)
    # Likeness forgives a slip in spelling. Another number or time is another answer.
    same_digits = re.findall(r"\d+", closest) == re.findall(r"\d+", answer)
    return spelt[closest] if likeness >= LIKENESS and same_digits else None
