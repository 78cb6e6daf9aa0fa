"""TabMWP (Lu et al. 2023): maths problems about a table, their prompt, and the matching of their answers."""

import re
from difflib import SequenceMatcher
from string import ascii_uppercase

from upswing.base.errors import DataError
from upswing.base.tables import Record
from upswing.prompts.examples import Example
from upswing.prompts.scorers import conclusion, named_label, plain, read_number, stated_number
from upswing.prompts.templates import Template

TABMWP_TEMPLATE = Template("{input}\nAnswer: {solution} The answer is {output}.")
LETTER = re.compile(r"\(([A-Z])\)|^([A-Z])[.)]?$")
LIKENESS = 0.6


def is_problem(record: Record) -> bool:
    return all(name in record.values for name in ("table", "question", "answer", "choices", "unit"))


def is_problem_example(example: Example) -> bool:
    return example.input.startswith("Table: ") and "\nQuestion: " in example.input


def problem_example(record: Record, candidates: tuple[int, ...] | None) -> Example:
    """The problem with its table, question, unit and options as the input."""
    choices = record.get("choices") or []
    if not isinstance(choices, list) or len(choices) > 26 or not all(isinstance(c, str) for c in choices):
        raise DataError(f"{record.where}: 'choices' must be null or a list of up to 26 texts.")
    title, unit = record.optional_text("table_title"), record.optional_text("unit")
    lines = [
        "Table: " + (f"[TITLE]: {title}\n" if title else "") + record.text("table"),
        "Question: " + record.text("question") + (f" (Unit: {unit})" if unit else ""),
    ]
    if choices:
        lines.append("Options: " + " ".join(map("({}) {}".format, ascii_uppercase, choices)))
    # A blank line parts examples and stops an answer, so a solution must not teach the model to write one.
    solution = re.sub(r"\n\s*\n", "\n", record.optional_text("solution"))
    return Example(
        "\n".join(lines),
        record.text("answer"),
        solution=solution,
        choices=tuple(choices),
        candidates=candidates,
    )


def tabmwp_match(answer: str, question: Example) -> float:
    """1 for the right option, by its text, letter or likeness; or for the right number, to two decimals."""
    return max(_matches(answer, output, question.choices) for output in question.right_answers)


def _matches(answer: str, output: str, choices: tuple[str, ...]) -> float:
    if choices:
        return float(plain(_chosen(conclusion(answer), choices) or "") == plain(output))
    expected, given = read_number(output), stated_number(answer)
    if expected is None:
        return float(plain(conclusion(answer)) == plain(output))
    return float(given is not None and round(given, 2) == round(expected, 2))


def _chosen(answer: str, choices: tuple[str, ...]) -> str | None:
    spelt = {plain(choice): choice for choice in choices}
    if plain(answer) in spelt:
        return spelt[plain(answer)]
    if letter := LETTER.search(answer):
        return dict(zip(ascii_uppercase, choices, strict=False)).get(letter[1] or letter[2])
    if named := named_label(answer, choices):
        return named
    likeness, closest = max((SequenceMatcher(None, plain(answer), text).ratio(), text) for text in spelt)
    # Likeness forgives a slip in spelling. Another number or time is another answer.
    same_digits = re.findall(r"\d+", closest) == re.findall(r"\d+", answer)
    return spelt[closest] if likeness >= LIKENESS and same_digits else None
