"""Scorers: `scorer(answer, question)` gives a number, and higher is better."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from fractions import Fraction

from upswing.base.errors import ConfigError, DataError
from upswing.config.fields import checked
from upswing.prompts.examples import Example, excerpt, folded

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
CONCLUSION = re.compile(r"answer\s+is\b:?|answer\s*:|####", re.IGNORECASE)


def exact(answer: str, question: Example) -> float:
    """1 if the answer is the output, apart from case, spacing, enclosing quotes and a final full stop.

    Lines beyond the output's own are ignored, because a model that only continues text may run on.
    """
    lines = answer.strip().split("\n")[: question.output.strip().count("\n") + 1]
    return float(plain(question.output) in (plain(answer), plain("\n".join(lines))))


def numeric(answer: str, question: Example) -> float:
    """1 if the number after the last "answer is", or else the last number, equals the output."""
    expected = read_number(question.output)
    if expected is None:
        raise DataError(
            f"The output {excerpt(question.output)} of {excerpt(question.input)} is not a number. "
            "Write it like 1234.5, 1,234.5 or 3/4, or choose another scorer."
        )
    return float(stated_number(answer) == expected)


class Labels:
    """1 if the answer names the right label of a closed set, and no other. A local model is held to it."""

    def __init__(self, labels: Iterable[str]) -> None:
        listed = checked("labels", labels if isinstance(labels, str) else tuple(labels), tuple[str, ...])
        self.labels: tuple[str, ...] = tuple(sorted(set(listed)))
        if not self.labels or not all(map(plain, self.labels)):
            raise ConfigError("Labels needs at least one label, and none may be blank.")

    def __call__(self, answer: str, question: Example) -> float:
        if exact(answer, question):
            return 1.0
        return float(plain(named_label(answer, self.labels) or "") == plain(question.output))


def plain(text: str) -> str:
    """`text` as answers are compared."""
    text = folded(unicodedata.normalize("NFC", text)).replace("\u2019", "'")
    return text.lstrip("\"'`*\u201c ").rstrip("\"'`*\u201d. ") or text


def named_label(answer: str, labels: Iterable[str]) -> str | None:
    """The one label that `answer` names in whole words. A label inside a longer one does not count."""
    text = plain(answer)
    present = {plain(label): label for label in labels if plain(label) in text}
    if not present:
        return None
    options = "|".join(map(re.escape, sorted(present, key=len, reverse=True)))
    named = set(re.findall(rf"(?<!\w)(?:{options})(?!\w)", text))
    return present[named.pop()] if len(named) == 1 else None


def conclusion(answer: str) -> str:
    """The line after the last "answer is", "answer:" or "####", or the whole answer if it has none."""
    *working, last = CONCLUSION.split(answer)
    return last.strip().partition("\n")[0] if working else answer.strip()


def read_number(text: str) -> Fraction | None:
    """The value of a text that is one number, such as `-1,374.50`, `$8`, `12%` or `1 1/2`."""
    match = NUMBER.fullmatch(text.strip().removeprefix("+").removesuffix("%"))
    return _value(match) if match else None


def stated_number(answer: str) -> Fraction | None:
    answer = LATEX_FRACTION.sub(lambda match: f"{match[1]} {match[2]}/{match[3]}".lstrip(), answer)
    concluded = NUMBER.search(conclusion(answer).rpartition("=")[2]) if CONCLUSION.search(answer) else None
    matches = [concluded] if concluded else list(NUMBER.finditer(answer))
    return _value(matches[-1]) if matches else None


def _value(match: re.Match[str]) -> Fraction:
    if match["top"]:
        value = int(match["whole"] or 0) + Fraction(int(match["top"]), int(match["bottom"]))
    else:
        value = Fraction(match["decimal"].replace(",", "") + (match["exponent"] or ""))
    return -value if match["minus"] else value
