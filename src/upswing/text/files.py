"""Texts from a user's file: its lines, or one column of a table."""

import csv
import re
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path

from upswing.base.errors import DataError, UpswingWarning
from upswing.base.reading import read_text
from upswing.base.tables import DELIMITERS, JSON_SUFFIXES, MARKDOWN_RULE, Record, column_key, parse_table

Lines = str | PathLike[str] | Iterable[str]
MAX_BYTES = 64 * 2**20
TEXT_COLUMNS = ("text", "sentence", "caption", "smiles", "line")
# Byte-order marks inside joined files, zero-width spaces and DOS's end-of-file mark.
INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a"))
TABLE_SUFFIXES = (".csv", ".tsv")
HEADER_WITHIN = 50  # Lines that are searched for a table's header.
TITLE_LINES = 3  # So many may stand above the header of a single column.
# Above a file's only column, one of these is a header and not a text.
LONE_HEADER = re.compile(
    r"(name|word|title|review|comment|content|message|quote|tweet|molecule|sequence|string|value|data|input|prompt"
    r"|question|text|sentence|caption|line)s?"
)


def read_lines(source: Lines, *, encoding: str | None = None, column: str | None = None) -> dict[int, str]:
    """The lines of a file or an iterable, or the cells of a table's `column`, that are not blank, by their number."""
    if isinstance(source, str | PathLike):
        text = read_text(source, max_bytes=MAX_BYTES, encoding=encoding)
        if table := read_column(text, str(source), column, TEXT_COLUMNS):
            rows, column = table
            entries = ["" if row.is_blank(column) else row.text(column) for row in rows]
        else:
            entries = text.splitlines()
    elif isinstance(source, Iterable):
        entries = list(source)
    else:
        raise DataError(f"The text must be a path or a list of strings, not {type(source).__name__}.")
    lines = {}
    for number, line in enumerate(entries, start=1):
        if not isinstance(line, str):
            raise DataError(f"Line {number:,} is {line!r:.60}, not a string. Give one string per sequence.")
        if words := split_words(line):
            lines[number] = " ".join(words)
    if not lines:
        raise DataError(f"There is nothing but white space in {name_of(source)}.")
    return lines


def split_words(line: str) -> list[str]:
    """Accents are composed, and any run of white space parts two words."""
    return unicodedata.normalize("NFC", line.translate(INVISIBLE)).split()


def name_of(source: Lines) -> str:
    return str(source) if isinstance(source, str | PathLike) else "the text"


def read_column(
    text: str, path: str, column: str | None, usual: Sequence[str], *, numbers: bool = False
) -> tuple[list[Record], str] | None:
    """The rows of a table and the name of its column of texts, or None for a file of plain lines.

    Unless `column` names it, it is the first of the `usual` names that the table has, or its only column.
    """
    if column is not None:
        return parse_table(text, path, [[column]], numbers=numbers), column
    suffix = Path(path).suffix.lower()
    if suffix in JSON_SUFFIXES:
        rows = parse_table(text, path, [usual], numbers=numbers)
        return rows, _choose([*dict.fromkeys(name for row in rows for name in row.names)], usual, path)
    top = text.split("\n", HEADER_WITHIN)[:HEADER_WITHIN]
    if header := _markdown_header(top, text):
        return read_column(text, path, _choose(header, usual, path), usual)
    if suffix not in TABLE_SUFFIXES:
        return None
    filled = [line for line in top if line.strip() and not line.startswith("sep=")] or top
    if header := _delimited_header(filled, usual):
        return read_column(text, path, _choose(header, usual, path), usual)
    warnings.warn(
        f"Each line of {path} is taken as a text, even the first, {filled[0][:40]!r}. "
        "If the file has a header, name the --column to use.",
        UpswingWarning,
        stacklevel=2,
    )
    lines = enumerate(text.split("\n"), start=1)
    rows = [Record(f"{path}, line {number}", {usual[0]: _unquoted(line)}, usual[:1]) for number, line in lines]
    return rows, usual[0]


def _markdown_header(top: Sequence[str], text: str) -> list[str] | None:
    rule = next((place for place, line in enumerate(top) if MARKDOWN_RULE.fullmatch(line.strip())), 0)
    # Prose that holds a small table is still prose.
    if rule and "|" in top[rule - 1] and _is_mostly_table(text):
        return top[rule - 1].split("|")
    return None


def _delimited_header(top: Sequence[str], usual: Sequence[str]) -> list[str] | None:
    """None where the file is one column without a header."""
    rows = [max((_cells(line, delimiter) for delimiter in DELIMITERS), key=len) for line in top]
    # A title may stand above the header, so any line that has a usual name is it.
    for place, cells in enumerate(rows):
        if (len(cells) > 1 or place <= TITLE_LINES) and any(column_key(cell) in usual for cell in cells):
            return cells
    if len(rows[0]) > 1 or LONE_HEADER.fullmatch(column_key("".join(rows[0]))):
        return rows[0]
    return None


def _choose(names: Sequence[str], usual: Sequence[str], path: str) -> str:
    by_key = {column_key(name): name.strip() for name in names if name.strip()}
    for name in usual:
        if name in by_key:
            return by_key[name]
    columns = list(by_key.values())
    if len(columns) == 1:
        return columns[0]
    shown = ", ".join(repr(name[:40]) for name in columns[:12])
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
