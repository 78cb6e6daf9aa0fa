"""Scorers: `scorer(answer, question)` gives a number, and higher is better.

Where a question has several right answers, each of these gives the best score against any.
"""

import inspect
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any

from upswing.base.coroutines import wait_for
from upswing.base.errors import ConfigError, DataError
from upswing.base.keywords import keywords_for, require_callable
from upswing.base.settings import checked
from upswing.prompts.data.examples import OUTPUT_NAMES, Example, excerpt, normalize_text

Scorer = Callable[[str, Example], float]

NUMBER = re.compile(
    r"""(?P<minus> (?<![\w)]) [-\u2212] )? [$€£]?
    (?: (?: (?P<whole>\d{1,30}) [ ] )? (?P<top>\d{1,30}) / (?P<bottom>0*[1-9]\d{0,30})
      | (?P<decimal> (?: [1-9]\d{0,2} (?:,\d{3}){1,30} (?!\d) | \d{1,99} ) (?:\.\d{1,99})?
                   | (?<![\w.]) \.\d{1,99} )
        (?P<exponent> [eE] [-+]? \d{1,3} \b )? )""",
    re.VERBOSE,
)
LATEX_FRACTION = re.compile(r"(\d?)\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
FENCED = re.compile(r"```[\w+-]*\n(.*?)\n?```", re.DOTALL)
MOST_STARTS = 50  # Brackets at which JSON is looked for.
CONCLUSION = re.compile(r"answer\s+is\b:?|answer\s*:|####", re.IGNORECASE)


def exact(answer: str, question: Example) -> float:
    """1 if the answer is the output, apart from case, spacing, enclosing quotes and a final full stop.

    Lines beyond the output's own are ignored, because a model that only continues text may run on.
    """
    lines = answer.strip().split("\n")
    return float(
        any(
            normalize_answer(output)
            in (normalize_answer(answer), normalize_answer("\n".join(lines[: output.strip().count("\n") + 1])))
            for output in question.right_answers
        )
    )


def numeric(answer: str, question: Example) -> float:
    """1 if the number after the last "answer is", or else the last number, equals the output."""
    expected = {read_number(output): output for output in question.right_answers}
    if None in expected:
        raise DataError(
            f"The output {excerpt(expected[None])} of {excerpt(question.text)} is not a number. "
            "Write it like 1234.5, 1,234.5 or 3/4, or choose another scorer."
        )
    return float(stated_number(answer) in expected)


def json_match(answer: str, question: Example) -> float:
    """1 if the JSON in the answer is the output's. Texts compare as in `exact`; a list's order counts, a key's not."""
    return float(_comparable(json_in(answer)) in map(_comparable, _right_values(question)))


def json_overlap(answer: str, question: Example) -> float:
    """The F1 score of the answer's JSON: each value counts under its keys, and a list's items in any order."""
    expected, value = [Counter(_leaves(right)) for right in _right_values(question)], json_in(answer)
    given = Counter(_leaves(value))
    return 0.0 if value is None else max(2 * (given & r).total() / (given.total() + r.total()) for r in expected)


class Labels:
    """1 if the answer names the right label of a closed set, and no other. A local model is held to it."""

    def __init__(self, labels: Iterable[str]) -> None:
        listed = checked("labels", labels if isinstance(labels, str) else tuple(labels), tuple[str, ...])
        self.labels: tuple[str, ...] = tuple(sorted(set(listed)))
        if not self.labels or not all(map(normalize_answer, self.labels)):
            raise ConfigError("Labels needs at least one label, and none may be blank.")

    def __call__(self, answer: str, question: Example) -> float:
        if exact(answer, question):
            return 1.0
        return float(
            normalize_answer(named_label(answer, self.labels) or "") in map(normalize_answer, question.right_answers)
        )


def normalize_answer(text: str) -> str:
    """`text` as answers are compared."""
    text = normalize_text(unicodedata.normalize("NFC", text)).replace("\u2019", "'")
    return text.lstrip("\"'`*\u201c ").rstrip("\"'`*\u201d. ") or text


def label_in(answer: str, labels: Sequence[str]) -> str | None:
    """The label that `answer` is on its first line, or else the one that it names."""
    first = normalize_answer(answer.strip().partition("\n")[0])
    alike = (label for label in labels if normalize_answer(label) == first)
    return answer if answer in labels else next(alike, None) or named_label(answer, labels)


def named_label(answer: str, labels: Iterable[str]) -> str | None:
    """The one label that `answer` names in whole words. A label inside a longer one does not count."""
    text = normalize_answer(answer)
    present = {normalize_answer(label): label for label in labels if normalize_answer(label) in text}
    if not present:
        return None
    options = "|".join(map(re.escape, sorted(present, key=len, reverse=True)))
    named = set(re.findall(rf"(?<!\w)(?:{options})(?!\w)", text))
    return present[named.pop()] if len(named) == 1 else None


def conclusion(answer: str) -> str:
    """The line after the last "answer is", "answer:" or "####", or the whole answer if it has none."""
    *working, last = CONCLUSION.split(answer)
    return last.strip().partition("\n")[0] if working else answer.strip()


def json_in(text: str) -> Any:
    """The first JSON object or list in `text`, or else None. A fenced block comes before the prose around it."""
    if fenced := FENCED.search(text):
        text = fenced[1]
    decoder, end = json.JSONDecoder(strict=False), 0
    for start in [match.start() for match in re.finditer(r"[{\[]", text)][:MOST_STARTS]:
        try:
            if start >= end:
                return decoder.raw_decode(text, start)[0]
        except json.JSONDecodeError as error:
            end = error.pos  # A whole part of a broken value is not the answer.
        except (ValueError, RecursionError):
            break
    return None


def read_number(text: str) -> Fraction | None:
    """The value of a text that is one number, such as `-1,374.50`, `$8`, `12%` or `1 1/2`."""
    match = NUMBER.fullmatch(text.strip().removeprefix("+").removesuffix("%"))
    return _value(match) if match else None


def stated_number(answer: str) -> Fraction | None:
    answer = LATEX_FRACTION.sub(lambda match: f"{match[1]} {match[2]}/{match[3]}".lstrip(), answer)
    concluded = NUMBER.search(conclusion(answer).rpartition("=")[2]) if CONCLUSION.search(answer) else None
    matches = [concluded] if concluded else list(NUMBER.finditer(answer))
    return _value(matches[-1]) if matches else None


def _right_values(question: Example) -> list[Any]:
    values = {output: json_in(output) for output in question.right_answers}
    if wrong := [output for output, value in values.items() if value is None]:
        raise DataError(
            f"The output {excerpt(wrong[0])} of {excerpt(question.text)} is not a JSON list or object. To score one "
            'value of a JSON reply, lay it out in the template, as in {"label": "{output}"}, with another scorer.'
        )
    return list(values.values())


def _comparable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _comparable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_comparable, value))
    if isinstance(value, bool):
        return json.dumps(value)  # Python takes True for 1.
    return normalize_answer(value) if isinstance(value, str) else value


def _leaves(value: Any, keys: tuple[str, ...] = ()) -> Iterator[Hashable]:
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _leaves(item, (*keys, key))
    elif isinstance(value, list) and value:
        yield from ((keys, _comparable(item)) for item in value)
    else:
        yield keys, _comparable(value)


def _value(match: re.Match[str]) -> Fraction:
    if match["top"]:
        value = int(match["whole"] or 0) + Fraction(int(match["top"]), int(match["bottom"]))
    else:
        value = Fraction(match["decimal"].replace(",", "") + (match["exponent"] or ""))
    return -value if match["minus"] else value


def as_scorer(function: Callable[..., Any]) -> Scorer:
    """A scorer as it is, or one that calls a reward as tuning does: `(prompt, completion, columns...)`."""
    try:
        parameters = list(inspect.signature(function).parameters)
    except ValueError:  # A built-in function need not have a signature.
        return function
    if parameters[:2] != ["prompt", "completion"]:
        return function

    def scorer(answer: str, question: Example) -> Any:
        columns = dict.fromkeys(("reference", *OUTPUT_NAMES), question.output) | {
            **question.metadata,
            **question.fields,
        }
        keywords = keywords_for(function, list(columns), parameters[:2])
        require_callable(function, 2, keywords, f"It may take any of these by name: {', '.join(columns)}.")
        result = function(question.text, answer, **{parameter: columns[name] for parameter, name in keywords.items()})
        return wait_for(result) if inspect.iscoroutine(result) else result

    return scorer
