"""Records from JSON Lines, JSON, CSV, TSV and Markdown files, as people and spreadsheets save them."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from upswing.base.errors import DataError

MAX_BYTES = 256 * 2**20
DELIMITERS = ",\t;|"
HEADER_WITHIN = 50
FENCED = re.compile(r"(\s*```\w*\n)(.*\n)```\s*", re.DOTALL)
JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[{\]])')
JSON_GAP = re.compile(r"[\s,\ufeff\[\]]*")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
MARKDOWN_RULE = re.compile(r"(?=.*\|)(?=.*(--|:-|-:))[-|:+ ]+")


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """A column's name without its case, and with spaces, hyphens and underscores alike."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", " ", name).strip().casefold()


def plain_spelling(text: str) -> str:
    """Accents and spaces that look the same must give the same prompt and the same label."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ")


@dataclass(frozen=True)
class Record:
    """One row or JSON object. Numbers are text, spelt as in the file. `where` is the file and the line.

    `values` are by `column_key`, and `names` are the columns as the file spells them.
    """

    where: str
    values: dict[str, Any]
    names: Sequence[str] = ()

    def get(self, name: str) -> Any:
        return self.values.get(column_key(name))

    def text(self, *names: str) -> str:
        """The value under the first of `names` that the record has. It must not be blank."""
        name = next((name for name in names if column_key(name) in self.values), None)
        if name is None:
            raise DataError(f"{self.where}, has no {_either(names)}. It has: {', '.join(self.values)}.")
        value = self.get(name)
        if isinstance(value, list | dict):
            raise DataError(f"{self.where}: {name!r} holds a list or an object. It must be text or a number.")
        text = json.dumps(value) if isinstance(value, int | float) else (value or "").strip()
        if not text:
            raise DataError(f"{self.where}: {name!r} is empty. Fill it in or remove the row.")
        if text.isascii():
            return text
        if re.search("[\ud800-\udfff]", text):
            raise DataError(f"{self.where}: {name!r} holds half of an escaped character. Mend or remove it.")
        return plain_spelling(text)

    def is_blank(self, name: str) -> bool:
        """Whether the record has the column, and nothing in it."""
        return column_key(name) in self.values and not str(self.get(name) or "").strip()

    def optional_text(self, name: str) -> str:
        """The text under `name`, or an empty one where the record has none."""
        value = self.get(name)
        return self.text(name) if isinstance(value, str) and value.strip() else ""


def parse_table(text: str, path: str, columns: Sequence[Sequence[str]], *, numbers: bool = False) -> list[Record]:
    """The records in a file's text, whose content tells its format. With `numbers`, those of JSON stay numbers.

    `columns` has the names that each needed column may go by. They find the header and the delimiter of a CSV
    file. JSON may be objects one after another, a list of them, or an object that holds them by id or in a list.
    """
    if fenced := FENCED.fullmatch(text):
        text = "\n" * fenced[1].count("\n") + fenced[2]
    if is_json(text, path):
        records = [_record(where, row.pairs, columns) for where, row in _json_rows(text, path, columns, numbers) if row]
    else:
        with _long_cells_allowed():
            records = _delimited_records(text, path, columns)
    if not records:
        raise DataError(f"{path} has no rows of data.")
    return records


def is_json(text: str, path: str) -> bool:
    return bool(JSON_START.match(text)) or Path(path).suffix.lower() in JSON_SUFFIXES


def _either(names: Sequence[str]) -> str:
    return " or ".join(map(repr, names))


def _record(where: str, pairs: Sequence[tuple[str, Any]], columns: Sequence[Sequence[str]]) -> Record:
    values = {column_key(name): value for name, value in pairs}
    if len(values) < len(pairs):
        keys = [column_key(name) for name, _ in pairs]
        for name in chain(*columns):
            if keys.count(column_key(name)) > 1:
                raise DataError(f"{where}, has two columns named {name!r}. Rename or remove one.")
    return Record(where, values, [name for name, _ in pairs])


class _Object(dict[str, Any]):
    """A JSON object that knows its repeated keys."""

    def __init__(self, pairs: Iterable[tuple[str, Any]] = ()) -> None:
        self.pairs = list(pairs)
        super().__init__(self.pairs)


def _json_rows(text: str, path: str, columns: Sequence[Sequence[str]], numbers: bool) -> Iterator[tuple[str, _Object]]:
    """The brackets of an outer list are passed over, so that its rows have their lines as those of JSON Lines do."""
    spelt = None if numbers else str
    decoder = json.JSONDecoder(
        object_pairs_hook=_Object, parse_float=spelt, parse_int=spelt, parse_constant=lambda _: None, strict=False
    )
    line, start, end, open_lists = 1, 0, 0, 0
    needed = {column_key(name) for names in columns for name in names}
    while gap := JSON_GAP.match(text, end):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        open_lists += gap[0].count("[") - gap[0].count("]")
        if start == len(text):
            break
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise DataError(_json_fault(path, line, error)) from None
        except RecursionError:
            raise DataError(f"{path} is nested too deeply to be a table.") from None
        for number, row in enumerate(_unwrapped(value, needed), start=1):
            where = f"{path}, line {line}" if row is value else f"{path}, item {number}"
            if isinstance(row, str) and len(columns) == 1:
                yield where, _Object([(columns[0][0], row)])
            elif isinstance(row, _Object):
                yield where, row
            else:
                raise DataError(
                    f"{where}, starts a value with {str(row)[:40]!r} where an object belongs. "
                    'Write each row as {"name": "value", ...}.'
                )
    if open_lists:
        raise DataError(f"{path}, line {line}, is not valid JSON: its brackets do not pair up. Was it cut short?")


def _json_fault(path: str, first_line: int, error: json.JSONDecodeError) -> str:
    within = "" if error.lineno == first_line else f", in the value that starts on line {first_line}"
    cause = error.msg.removesuffix(" at")
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    return (
        f"{path}, line {error.lineno}, is not valid JSON at column {error.colno}{within}: {cause}, at {found!r}. "
        "JSON has double quotes, no comments and no comma before a closing bracket."
    )


def _unwrapped(value: Any, needed: set[str]) -> list[Any]:
    if isinstance(value, _Object) and needed.isdisjoint(map(column_key, value)):
        inner = [item for _, item in value.pairs]
        lists = [item for item in inner if isinstance(item, list) and item and isinstance(item[0], dict)]
        if len(lists) == 1:
            return lists[0]
        if all(isinstance(item, dict) for item in inner):
            return inner
    return [value]


@contextmanager
def _long_cells_allowed() -> Iterator[None]:
    limit = csv.field_size_limit(MAX_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(limit)


def _delimited_records(text: str, path: str, columns: Sequence[Sequence[str]]) -> list[Record]:
    lines = list(io.StringIO(text))
    start, delimiter, header = _find_header(lines, path, columns)
    while not column_key(header[-1]):
        header.pop()
    keys = list(map(column_key, header))
    _record(f"{path}, line {start}", [(key, None) for key in keys], columns)
    if start < len(lines) and MARKDOWN_RULE.fullmatch(lines[start].strip()):
        rows = list(_markdown_rows(lines, start))
    elif delimiter == "\t":
        rows = _tab_separated_rows(lines, start, path, len(keys))
    else:
        rows = list(_csv_rows(lines, start, path, delimiter))
    records = []
    for line, cells in rows:
        filled = max((place + 1 for place, cell in enumerate(cells) if cell.strip()), default=0)
        if filled > len(keys):
            raise DataError(
                f"{path}, line {line}, has {filled} cells, and the header has {len(keys)}. "
                f"Put double quotes around text that holds {delimiter!r}."
            )
        # Files that were joined repeat their header.
        if filled and list(map(column_key, cells[:filled])) != keys:
            padded = cells[:filled] + [""] * (len(keys) - filled)
            records.append(Record(f"{path}, line {line}", dict(zip(keys, padded, strict=True)), header))
    return records


def _markdown_rows(lines: list[str], start: int) -> Iterator[tuple[int, list[str]]]:
    """The lines with bars after line `start`, less the rules. Prose around the table has none."""
    for number, line in enumerate(map(str.strip, lines[start:]), start=start + 1):
        if "|" in line and not MARKDOWN_RULE.fullmatch(line):
            yield number, [cell.strip().replace("\\|", "|") for cell in re.split(r"(?<!\\)\|", line)]


def _tab_separated_rows(lines: list[str], start: int, path: str, width: int) -> list[tuple[int, list[str]]]:
    """The format has two dialects: a spreadsheet's, which quotes as CSV does, and one in which quotes are text."""
    try:
        rows = list(_csv_rows(lines, start, path, "\t"))
    except DataError:
        return list(enumerate(csv.reader(lines[start:], delimiter="\t", quoting=csv.QUOTE_NONE), start=start + 1))
    for first, cells in rows:
        last = first + sum(cell.count("\n") for cell in cells)
        spanned = [line for line in lines[first - 1 : last] if line.strip()]
        if width > 1 and len(spanned) > 1 and all(line.count("\t") >= width - 1 for line in spanned):
            raise DataError(
                f"{path}, line {first}, opens a double quote that closes on line {last}, yet each line has all its "
                'cells, so they may be one row or several. Quote those cells and write each quote twice (""), or save '
                "the table as CSV."
            )
    return rows


def _find_header(lines: list[str], path: str, columns: Sequence[Sequence[str]]) -> tuple[int, str, list[str]]:
    """The first line that names every column: its number, its delimiter and its cells."""
    wanted = [set(map(column_key, names)) for names in columns]
    closest: tuple[tuple[int, int], int, list[str]] = ((-1, 0), 1, [])
    for number, line in enumerate(islice(lines, HEADER_WITHIN), start=1):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True), [])
            matched = sum(not names.isdisjoint(map(column_key, cells)) for names in wanted)
            if matched == len(wanted):
                return number, delimiter, cells
            likeness = matched, min(sum(bool(cell.strip()) for cell in cells), 2)
            if likeness > closest[0]:
                closest = likeness, number, cells
    _, number, cells = closest
    present = set(map(column_key, cells))
    missing = next(names for names, keys in zip(columns, wanted, strict=True) if keys.isdisjoint(present))
    shown = ", ".join(repr(cell.strip()[:40]) for cell in cells[:12])
    raise DataError(
        f"{path}, line {number}, has no column named {_either(missing)}. It has: {shown}. "
        "Add a header, or name the columns to use, with --column and --output-column."
    )


def _csv_rows(lines: list[str], start: int, path: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row after line `start`, with the line on which it begins."""
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for cells in reader:
            yield line, cells
            line = start + reader.line_num + 1
    except csv.Error:
        raise DataError(
            f"{path}, line {line}, opens a double quote that does not close at the end of a cell. "
            'Put nothing after a closing quote, not even a space, and write a quote inside the text twice ("").'
        ) from None
