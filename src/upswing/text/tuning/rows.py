"""The user's rows, from a list or a file: each a prompt, its other columns, and perhaps what to answer."""

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from os import PathLike
from typing import Any, NamedTuple

from upswing.base.errors import DataError
from upswing.base.reading import read_text
from upswing.base.tables import column_key, is_json, plain_spelling
from upswing.text.files import MAX_BYTES, read_column

INPUTS = ("prompt", "messages", "question", "input", "text", "instruction", "chosen")
OUTPUTS = ("completion", "output", "answer", "response", "label")
CONTEXTS = ("instruction", "input", "context", "system")  # Beside a prompt, these are likely a part of it.
Message = Mapping[str, Any]


class Label(NamedTuple):
    """A completion to learn from, as messages that end with the assistant's."""

    messages: list[Message]
    score: float | None


class Row(NamedTuple):
    """`content` is a text or a list of chat messages, `columns` the rest of its row, and `where` its place."""

    content: Any
    columns: dict[str, Any]
    where: str

    def get(self, name: str) -> Any:
        """A column, whatever its header's case. None if the cell is blank."""
        values = (value for key, value in self.columns.items() if column_key(str(key)) == name)
        return next((value for value in values if not _is_blank(value)), None)

    def labels(self) -> list[Label]:
        """Its `completion`, or its pair: the `chosen` one scores 1, and the `rejected` one 0."""
        chosen, rejected, completion = map(self.get, ("chosen", "rejected", "completion"))
        if completion is not None:
            return [Label(self._reply(completion), self._score())]
        if not {"chosen", "rejected"} <= {column_key(str(name)) for name in self.columns}:
            return []
        if (chosen is None) != (rejected is None):
            raise DataError(f"{self.where} has only one of 'chosen' and 'rejected'. Fill in the other, or remove it.")
        return [] if chosen is None else [Label(self._reply(chosen), 1.0), Label(self._reply(rejected), 0.0)]

    def before_last_reply(self) -> "Row":
        """Where its label has several turns, the prompt is all that leads up to the last."""
        earlier = next((label.messages[:-1] for label in self.labels()), [])
        return self._replace(content=[*as_messages(self.content), *earlier]) if earlier else self

    def _reply(self, value: Any) -> list[Message]:
        if not is_conversation(value):
            return [{"role": "assistant", "content": value if isinstance(value, str) else self._json(value)}]
        messages, prompt = list(value), as_messages(self.content)
        if messages[0]["role"] != "assistant":  # It is the whole conversation.
            ends = (end for end in range(1, len(messages)) if messages[end - 1] == prompt[-1])
            messages = messages[len(prompt) if messages[: len(prompt)] == prompt else next(ends, 0) :]
        if {messages[0]["role"], messages[-1]["role"]} != {"assistant"}:
            raise DataError(
                f"{self.where} has a completion of messages, which must follow its prompt, and begin and end with "
                "the assistant's."
            )
        return messages

    def _json(self, value: Any) -> str:
        try:
            return json.dumps(value, ensure_ascii=False, default=lambda each: each.tolist())
        except (AttributeError, TypeError, ValueError):
            raise DataError(f"{self.where} has the completion {value!r:.60}. Give it as text.") from None

    def _score(self) -> float | None:
        score = self.get("score")
        if score is None:  # Unpaired preferences say in `label` whether the completion is a good one.
            verdict = "" if self.get("label") is self.get("completion") else str(self.get("label")).lower()
            if verdict == "0":
                raise DataError(
                    f"{self.where} has the label 0 beside its completion. If that marks a bad one, name the column "
                    "'score'. If it is a class, give it any other name."
                )
            return {"true": 1.0, "false": 0.0}.get(verdict)
        try:
            if math.isfinite(number := float(score)):
                return number
        except (TypeError, ValueError):
            pass
        raise DataError(f"{self.where} has the score {score!r:.60}. It must be a number, such as 0.5.")


@dataclass(frozen=True)
class RowReader:
    """How a run reads rows. Whichever column holds a row's label is also given the name `completion`.

    A reward may need a column such as `answer`, and may go on from a last message of the assistant's. So only in a
    run that `has_reward` are these no labels. One that `has_env` leaves such columns to its env.
    """

    column: str | None = None
    encoding: str | None = None
    output_column: str | None = None
    has_reward: bool = True
    has_env: bool = False

    def read(self, source: Any, *, strict: bool = True) -> list[Row]:
        """From a file, or a list of texts, conversations or dicts. If `strict`, the named columns must be there."""
        inputs = INPUTS if self.column is None else (column_key(str(self.column)), *INPUTS)
        column = self.column if strict else None
        if source is None:
            return [Row("", {}, "The empty prompt")]
        if isinstance(source, str | PathLike):
            rows = _from_file(str(source), column, inputs, self.encoding)
        elif isinstance(source, Iterable) and not isinstance(source, Mapping):
            is_table = hasattr(source, "to_dict") and hasattr(source, "columns")
            entries = enumerate(source.to_dict("records") if is_table else source, start=1)  # type: ignore[attr-defined]
            rows = [_from_entry(entry, inputs[:1] if column else inputs, f"Prompt {n:,}") for n, entry in entries]
        else:
            raise DataError(f"The rows must be a path or a list, not a {type(source).__name__}.")
        if not rows:
            raise DataError("There are no prompts. Give at least one, or None to write from nothing.")
        for content, _, where in rows:
            if not isinstance(content, str) and not is_conversation(content):
                raise DataError(
                    f"{where} is {content!r:.60}. A prompt is a text, or a list of messages such as "
                    '[{"role": "user", "content": "Hi"}].'
                )
        output = self._output_of(rows, strict)
        return with_same_columns([self._labelled(row, output) for row in rows])

    def changed(self, **given: str | None) -> "RowReader":
        """For another file, whose encoding need not be that of the run's."""
        named: dict[str, Any] = {"encoding": None} | {name: value for name, value in given.items() if value is not None}
        return dataclasses.replace(self, **named)

    def _output_of(self, rows: Sequence[Row], strict: bool) -> str | None:
        names = dict.fromkeys(column_key(str(name)) for row in rows for name in row.columns)
        if self.output_column is not None and column_key(self.output_column) in names:
            return column_key(self.output_column)
        if self.output_column is not None and strict:
            raise DataError(f"The rows have no column {self.output_column!r} beside the prompt: only {list(names)}.")
        is_taken = self.has_reward or self.has_env or "chosen" in names
        return next((name for name in (OUTPUTS[:1] if is_taken else OUTPUTS) if name in names), None)

    def _labelled(self, row: Row, output: str | None) -> Row:
        if output is not None:
            others = {name: value for name, value in row.columns.items() if column_key(str(name)) != "completion"}
            row = row._replace(columns=others | {"completion": row.get(output)})
        if row.content is row.get("chosen"):
            return _without_shared_start(row)
        unseen = next((name for name in CONTEXTS if row.get(name) is not None), None)
        if unseen and row.labels() and self.column is None and not (self.has_reward or self.has_env):
            raise DataError(
                f"{row.where} has {unseen!r} beside its prompt, and the model would not see it. Join the two in one "
                "column, or in a list of messages. To leave it out, name the prompt's column with --column."
            )
        roles = [message["role"] for message in as_messages(row.content)]
        if self.has_reward or row.labels() or roles[-1] != "assistant" or roles[0] == "assistant":
            return row
        first = roles.index("assistant")
        return Row(list(row.content[:first]), row.columns | {"completion": list(row.content[first:])}, row.where)


def with_same_columns(rows: Sequence[Row]) -> list[Row]:
    names = dict.fromkeys(name for row in rows for name in row.columns)
    return [row._replace(columns=names | row.columns) for row in rows]


def as_messages(content: Any) -> list[Message]:
    return [{"role": "user", "content": content}] if isinstance(content, str) else list(content)


def is_conversation(content: Any) -> bool:
    if not isinstance(content, list | tuple) or not content:
        return False
    return all(
        isinstance(each, Mapping) and "role" in each and each.keys() & {"content", "tool_calls"} for each in content
    )


def _is_blank(value: Any) -> bool:
    """pandas marks a missing cell with NaN."""
    return (
        value is None or (isinstance(value, str) and not value.strip()) or (isinstance(value, float) and value != value)
    )


def _without_shared_start(row: Row) -> Row:
    """A pair with no prompt of its own has it in the messages that both begin with."""
    chosen, rejected = row.get("chosen"), row.get("rejected")
    pairs = zip(chosen[:-1], rejected, strict=False) if is_conversation(chosen) and is_conversation(rejected) else ()
    shared = [message for message, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
    if not shared:
        raise DataError(f"{row.where} has a 'chosen' completion and no 'prompt'. Give it one.")
    return row._replace(content=shared)


def _from_file(path: str, column: str | None, usual: Sequence[str], encoding: str | None) -> list[Row]:
    text = read_text(path, max_bytes=MAX_BYTES, encoding=encoding)
    if (table := read_column(text, path, column, usual, numbers=True)) is None:
        lines = enumerate(map(str.strip, text.split("\n")), start=1)
        return [Row(plain_spelling(line), {}, f"{path}, line {number:,},") for number, line in lines if line]
    records, column = table
    # The spaces around a prompt matter to a model. JSON shows them, and in a spreadsheet they are an accident.
    rows, padding = [], "" if is_json(text, path) else " \t"

    def tidy(value: Any) -> Any:
        return plain_spelling(value).strip(padding) if isinstance(value, str) else value

    for record in records:
        others = {name.strip(): tidy(record.get(name)) for name in record.names if name.strip() not in ("", column)}
        content = tidy(record.get(column))
        if isinstance(content, str) and not content.strip() and not others:
            continue
        if not isinstance(content, list):
            spelt = record.text(column)  # It refuses a blank one, and spells out a number.
            content = content if isinstance(content, str) else spelt
        rows.append(_row(column, content, others, f"{record.where},"))
    return rows


def _from_entry(entry: Any, names: Sequence[str], where: str) -> Row:
    if not isinstance(entry, Mapping):
        return Row(entry, {}, where)
    # pandas holds a list of messages as an array of objects.
    entry = {key: value.tolist() if getattr(value, "dtype", None) == "O" else value for key, value in entry.items()}
    spelt = {column_key(str(name)): name for name in entry}
    name = next((spelt[key] for key in names if key in spelt), None)
    if name is None:
        raise DataError(
            f"{where} has no {names[0]!r}. It has: {', '.join(map(str, entry))}. Name the one to use with "
            "column=. A conversation is one prompt, so it goes in a list of its own."
        )
    return _row(str(name), entry[name], {key: value for key, value in entry.items() if key != name}, where)


def _row(column: str, content: Any, others: dict[str, Any], where: str) -> Row:
    is_pair = column_key(column) == "chosen" and any(column_key(str(name)) == "rejected" for name in others)
    return Row(content, others | {column: content} if is_pair else others, where)
