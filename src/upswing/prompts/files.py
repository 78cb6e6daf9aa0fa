"""Examples from a user's file."""

import re
from os import PathLike

from upswing.base.errors import DataError
from upswing.base.tables import Record, read_table
from upswing.prompts.examples import Example
from upswing.prompts.tabmwp import is_problem, problem_example

INPUT_NAMES, OUTPUT_NAMES = ("input", "question", "text"), ("output", "answer", "label")


def read_examples(
    path: str | PathLike[str],
    *,
    input_column: str | None = None,
    output_column: str | None = None,
    candidates_column: str | None = None,
    encoding: str | None = None,
) -> list[Example]:
    """The examples in a JSON Lines, JSON, CSV, TSV or TabMWP file.

    Unless named, the input column is `input`, `question` or `text`, and the output `output`, `answer` or
    `label`. `candidates_column` lists positions in the pool, from 0; where it is blank or absent, all are
    offered.
    """
    inputs = (input_column,) if input_column else INPUT_NAMES
    outputs = (output_column,) if output_column else OUTPUT_NAMES
    examples = []
    for record in read_table(path, [inputs, outputs], encoding=encoding):
        candidates = _candidates(record, candidates_column) if candidates_column else None
        if input_column is None and output_column is None and is_problem(record):
            examples.append(problem_example(record, candidates))
        else:
            solution = record.optional_text("solution")
            examples.append(
                Example(record.text(*inputs), record.text(*outputs), solution=solution, candidates=candidates)
            )
    return examples


def _candidates(record: Record, column: str) -> tuple[int, ...] | None:
    value = record.get(column)
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    entries = value if isinstance(value, list) else re.findall(r"[^\s,;\[\]]+", str(value))
    if not all(isinstance(entry, str) and entry.isdecimal() for entry in entries):
        raise DataError(f"{record.where}: {column!r} must list positions in the pool, such as 0 3 7, not {value}.")
    return tuple(map(int, entries))
