"""Texts from a user's file: its lines, or one column of a table."""

import csv
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

from upswing.base.errors import DataError, UpswingWarning
from upswing.base.tables import DELIMITERS, JSON_SUFFIXES, MARKDOWN_RULE, Record, column_key, parse_table

MAX_BYTES = 64 * 2**20
TABLE_SUFFIXES = (".csv", ".tsv")
RULE_WITHIN, TITLE_LINES = 50, 3
# Above a file's only column, one of these is a header and not a text.
LONE_HEADER = re.compile(
    r"(name|word|title|review|comment|content|message|quote|tweet|molecule|sequence|string|value|data|input|prompt"
    r"|question|text|sentence|caption|line)s?"
)


def read_column(
    text: str, path: str, column: str | None, usual: Sequence[str], *, numbers: bool = False
) -> tuple[list[Record], str] | None:
    """The rows of a table and the name of its column of texts, or None for a file of plain lines.

    Unless `column` names it, it is the first of the `usual` names that the table has, or its only column.
    """
    if column is not None:
        return parse_table(text, path, [[column]], numbers=numbers), column
    suffix, lines = Path(path).suffix.lower(), text.split("\n", RULE_WITHIN)[:RULE_WITHIN]
    if suffix in JSON_SUFFIXES:
        rows = parse_table(text, path, [usual], numbers=numbers)
        return rows, _choose([*dict.fromkeys(name for row in rows for name in row.names)], usual, path)
    rule = next((place for place, line in enumerate(lines) if MARKDOWN_RULE.fullmatch(line.strip())), 0)
    # Prose that holds a small table is still prose.
    if rule and "|" in lines[rule - 1] and _is_mostly_table(text):
        return read_column(text, path, _choose(lines[rule - 1].split("|"), usual, path), usual)
    if suffix not in TABLE_SUFFIXES:
        return None

    filled = [line for line in lines if line.strip() and not line.startswith("sep=")] or lines
    splits = [max((_cells(line, delimiter) for delimiter in DELIMITERS), key=len) for line in filled]
    # A title may stand above the header, so any line that has a usual name is it.
    headers = (cells for place, cells in enumerate(splits) if len(cells) > 1 or place <= TITLE_LINES)
    header = next((cells for cells in headers if set(map(column_key, cells)) & set(usual)), None)
    if not header and LONE_HEADER.fullmatch(column_key("".join(splits[0]))):
        header = splits[0]
    if header or len(splits[0]) > 1:
        return read_column(text, path, _choose(header or splits[0], usual, path), usual)
    warnings.warn(
        f"Each line of {path} is taken as a text, even the first, {filled[0][:40]!r}. "
        "If the file has a header, name the --column to use.",
        UpswingWarning,
        stacklevel=2,
    )
    return [
        Record(f"{path}, line {number}", {usual[0]: _unquoted(line)}, usual[:1])
        for number, line in enumerate(text.split("\n"), start=1)
    ], usual[0]


def _choose(names: Sequence[str], usual: Sequence[str], path: str) -> str:
    by_key = {column_key(name): name.strip() for name in names if name.strip()}
    if found := [by_key[name] for name in usual if name in by_key] or list(by_key.values()) * (len(by_key) == 1):
        return found[0]
    shown = ", ".join(repr(name[:40]) for name in list(by_key.values())[:12])
    raise DataError(
        f"{path} is a table with the columns {shown}. Name the one to use with --column. "
        "If each line is one text, make it a plain .txt file."
    )


def _is_mostly_table(text: str) -> bool:
    lines = [line for line in text.split("\n") if line.strip()]
    return 2 * sum("|" in line for line in lines) >= len(lines)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))


def _unquoted(line: str) -> str:
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', line.strip())
    return quoted[1].replace('""', '"') if quoted else line
