"""Texts that are made at run time, such as a number's bits, are read as lists of letters, each of which is a token."""

import operator
import re
import string
from functools import partial
from typing import Any

import numpy as np

from upswing.compiler.env_frontend.data.texts import as_token, text_from
from upswing.compiler.env_frontend.emit.rules import by_kind, is_unknown_text, primitive, rule, written_as
from upswing.compiler.env_frontend.emit.values import NONE, Const, Record, Value
from upswing.compiler.env_frontend.language.fields import refuse_use
from upswing.compiler.env_frontend.state.kinds import Text

BASES = {"": 10, "d": 10, "b": 2, "o": 8, "x": 16}
PRINTABLE = "".join(map(chr, range(32, 127)))

for _function in (str, repr, ascii, format, bin, hex, chr, str.format, np.binary_repr):
    rule(_function, splits=0)(partial(text_from, _function))
for _name in ("zfill", "rjust", "ljust", "center", "upper", "lower", "strip", "replace"):
    rule(getattr(str, _name))(partial(text_from, getattr(str, _name)))
_joined = primitive(splits=0)(partial(text_from, str.join))
written_as(str.join)(lambda separator, items: _joined(separator, tuple(items)))


@primitive()
def _recipe_of(text: Value) -> Value:
    """A function and its arguments, or None for a token."""
    if isinstance(text, Record) and text.cls is Text:
        return Record(text.items)
    return NONE if issubclass(text.cls, str) else refuse_use(text)


@primitive()
def _token(text: Value) -> Value:
    return refuse_use(text) if (token := as_token(text)) is text and is_unknown_text(text) else token


@primitive()
def _fields_of(template: Value) -> Value:
    """For each, the text before it, its argument's number or None, and its format."""
    parsed = list(string.Formatter().parse(template.value))
    assert not any(conversion for *_, conversion in parsed)
    return Const(
        tuple(
            (before, name if name is None else int(name or k), form) for k, (before, name, form, _) in enumerate(parsed)
        )
    )


@primitive()
def _width_and_base(form: Value) -> Value:
    width, letter = re.findall(r"^(?:0(\d+))?([dbox]?)$", form.value)[0]
    return Const((int(width or 0), BASES[letter]))


@by_kind
def _formatted(value: Any, form: str) -> list[str]:
    if isinstance(value, str):
        assert not form
        return list(_letters(value))
    assert isinstance(value, int | np.integer) and not isinstance(value, bool) and value >= 0
    digits: list[str] = []
    (width, base), number = _width_and_base(form), int(value)
    while number or len(digits) < max(width, 1):
        digits.append(string.hexdigits[:base][number % base])
        number //= base
    return digits[::-1]


@by_kind
def _letters(text: Any) -> list[str]:
    if (recipe := _recipe_of(text)) is None:
        return list(text)
    make, first, *others = recipe
    if make is operator.add:
        return [*_letters(first), *_letters(others[0])]
    if make is operator.getitem:
        return list(_letters(first)[others[0]])
    if make is str.join:
        return [letter for part in others[0] for letter in (*_letters(first), *_letters(part))][len(first) :]
    if make is str.format:
        fields = _fields_of(first)
        return [
            one for before, k, form in fields for one in (*before, *(() if k is None else _formatted(others[k], form)))
        ]
    if make is str or make is format:
        return list(_formatted(first, others[0] if others else ""))
    if make is bin:
        return ["0", "b", *_formatted(first, "b")]
    if make is chr:
        assert first >= ord(" ")
        return [PRINTABLE[first - ord(" ")]]
    if make is np.binary_repr or make is str.zfill:
        digits = _letters(first) if make is str.zfill else _formatted(first, "b")
        assert all(digit not in "+-" for digit in digits) and (
            make is str.zfill or not others or len(digits) <= others[0]
        )
        return ["0"] * (others[0] - len(digits) if others else 0) + digits
    return list(_token(text))


written_as(str.__iter__)(lambda text: iter(_letters(text)))
written_as(str.__len__)(lambda text: len(_letters(text)))
written_as(str.__eq__)(lambda a, b: isinstance(b, str) and _letters(a) == _letters(b))
_sliced = primitive()(partial(text_from, operator.getitem))
written_as(str.__getitem__)(lambda text, key: _sliced(text, key) if isinstance(key, slice) else _letters(text)[key])


@written_as(str.__contains__)
def _contains(text: str, part: str) -> bool:
    letters, wanted = _letters(text), _letters(part)
    return any(letters[k : k + len(wanted)] == wanted for k in range(len(letters) - len(wanted) + 1))


@written_as(str.count)
def _count(text: str, letter: str) -> int:
    assert len(letter) == 1
    return _letters(text).count(letter)


def parsed(text: str, base: int = 10) -> int:
    """As `int`, of digits alone."""
    number, letters = 0, _letters(text)
    assert letters and base
    for letter in letters:
        number = number * base + int(letter, base)
    return number
