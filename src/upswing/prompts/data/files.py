"""Examples from a user's file."""

import json
import re
from collections.abc import Iterable
from os import PathLike
from string import ascii_uppercase
from typing import Any

from upswing.base.errors import DataError
from upswing.base.reading import read_text
from upswing.base.settings import checked, one_of
from upswing.base.tables import MAX_BYTES, Record, column_key, is_json, parse_table
from upswing.prompts.data.examples import INPUT_NAMES, OUTPUT_NAMES, Example


def read_examples(
    path: str | PathLike[str],
    *,
    column: str | None = None,
    input_column: str | None = None,
    output_column: str | None = None,
    candidates_column: str | None = None,
    encoding: str | None = None,
    fields: Iterable[str] = (),
    answers_column: str | None = None,
    solved: bool = True,
) -> list[Example]:
    """The examples in a JSON Lines, JSON, CSV, TSV or TabMWP file.

    Unless `column`, also called `input_column`, names it, the input is `input`, `question`, `text` or `prompt`. The
    output is `output`, `answer`, `label`, `completion` or `response`. `fields` are further columns of the input, which
    may stand in its place. `answers_column` lists right answers, as JSON or with `|` between them; with no output, the
    first is that. `candidates_column` lists positions in the pool, from 0; where it is blank or absent, all are
    offered. All other columns are metadata. Questions that are not `solved` need no output.
    """
    input_column = one_of(column=column, input_column=input_column)
    names = checked("fields", fields if isinstance(fields, str) else tuple(fields), tuple[str, ...])
    inputs = (input_column,) if input_column else INPUT_NAMES
    # Beside the right answers, a completion or a response is more likely some model's.
    outputs = (output_column,) if output_column else OUTPUT_NAMES[: 3 if answers_column else None]
    columns: list[tuple[str, ...]] = [inputs] if input_column or not names else []
    columns += [(name,) for name in names]
    if solved:
        columns.append((*outputs, answers_column) if answers_column else outputs)
    text = read_text(path, max_bytes=MAX_BYTES, encoding=encoding)
    records = parse_table(text, str(path), columns)
    # A lone number is text as the file spells it, and one in a list, an object or the metadata is a number.
    typed = parse_table(text, str(path), columns, numbers=True) if is_json(text, str(path)) else records

    examples = []
    for record, values in zip(records, typed, strict=True):
        candidates = _candidates(record, candidates_column) if candidates_column else None
        if input_column is None and output_column is None and not names and _is_tabmwp_record(record):
            examples.append(_tabmwp_example(record, candidates))
            continue
        source, target = _present(record, inputs), _present(record, outputs)
        answers = _answers(values, answers_column) if answers_column else []
        if not solved:
            output = ""
        elif answers and (target in (None, answers_column) or record.get(target or "") in (None, "")):
            output, *answers = answers
        else:
            output = _structured(values, target) or record.text(*columns[-1])
        read = source, target, answers_column, candidates_column, "solution", *names
        used = {"", *map(column_key, filter(None, read))}
        examples.append(
            Example(
                record.text(*inputs) if input_column or not names else record.optional_text(source or "input"),
                output,
                solution=record.optional_text("solution"),
                candidates=candidates,
                fields={name: _field(record, values, name) for name in names},
                answers=tuple(answers),
                metadata={name.strip(): values.get(name) for name in record.names if column_key(name) not in used},
            )
        )
    return examples


def _is_tabmwp_record(record: Record) -> bool:
    return all(name in record.values for name in ("table", "question", "answer", "choices", "unit"))


def is_tabmwp_example(example: Example) -> bool:
    return example.input.startswith("Table: ") and "\nQuestion: " in example.input


def _tabmwp_example(record: Record, candidates: tuple[int, ...] | None) -> Example:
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


def _present(record: Record, names: Iterable[str]) -> str | None:
    return next((name for name in names if column_key(name) in record.values), None)


def _structured(record: Record, name: str | None) -> str | None:
    value = record.get(name) if name else None
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else None


def _field(record: Record, values: Record, name: str) -> str:
    """A field may be blank, but not absent."""
    return _structured(values, name) or ("" if record.is_blank(name) else record.text(name))


def _answers(record: Record, column: str) -> list[str]:
    value: Any = record.get(column)
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = json.loads(value)
        except ValueError:
            raise DataError(f'{record.where}: {column!r} must be JSON, as in ["a", "b"], or like a|b.') from None
    if isinstance(value, str):
        value = value.split("|")
    entries = value if isinstance(value, list) else [value]
    cells = [Record(record.where, {"answer": entry}) for entry in entries if entry is not None and str(entry).strip()]
    return [_structured(cell, "answer") or cell.text("answer") for cell in cells]


def _candidates(record: Record, column: str) -> tuple[int, ...] | None:
    value = record.get(column)
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    entries = value if isinstance(value, list) else re.findall(r"[^\s,;\[\]]+", str(value))
    if not all(isinstance(entry, str) and entry.isdecimal() for entry in entries):
        raise DataError(f"{record.where}: {column!r} must list positions in the pool, such as 0 3 7, not {value}.")
    return tuple(map(int, entries))
