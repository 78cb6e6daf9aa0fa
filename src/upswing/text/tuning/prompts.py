"""Prompts from a list or a file, and their token ids."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, NamedTuple

from upswing.base.errors import DataError
from upswing.base.reading import read_text
from upswing.base.tables import column_key, is_json, plain_spelling
from upswing.lm.chat import ChatError
from upswing.lm.codec import Codec
from upswing.lm.loading import context_length
from upswing.text.files import MAX_BYTES, read_column

NAMES = ("prompt", "messages", "question", "input", "text")


class PromptRow(NamedTuple):
    """`content` is a text or a list of chat messages, `columns` the rest of its row, and `where` its place."""

    content: Any
    columns: dict[str, Any]
    where: str


def read_prompts(source: Any, *, column: str | None = None, encoding: str | None = None) -> list[PromptRow]:
    """The prompts of a file, or of a list whose entries are texts, lists of messages, or rows as dicts."""
    if source is None:
        return [PromptRow("", {}, "The empty prompt")]
    if isinstance(source, str | PathLike):
        prompts = _from_file(str(source), column, encoding)
    elif isinstance(source, Iterable) and not isinstance(source, Mapping):
        entries = source.to_dict("records") if hasattr(source, "to_dict") and hasattr(source, "columns") else source
        prompts = [_from_entry(entry, column, f"Prompt {number:,}") for number, entry in enumerate(entries, start=1)]
    else:
        raise DataError(f"The prompts must be a path or a list, not a {type(source).__name__}.")
    if not prompts:
        raise DataError("There are no prompts. Give at least one, or None to write from nothing.")
    for content, _, where in prompts:
        if not isinstance(content, str) and not _is_conversation(content):
            raise DataError(
                f"{where} is {content!r:.60}. A prompt is a text, or a list of messages such as "
                '[{"role": "user", "content": "Hi"}].'
            )
    names = dict.fromkeys(name for prompt in prompts for name in prompt.columns)
    return [prompt._replace(columns=names | prompt.columns) for prompt in prompts]


def are_for_chat(prompts: Sequence[PromptRow], codec: Codec) -> bool:
    """Whether plain prompts go through the chat template by default: not if they are empty, or have been through it."""
    if codec.template is None:
        return False
    cue = codec.template.cue.strip()
    texts = [prompt.content for prompt in prompts if isinstance(prompt.content, str)]
    return not texts or not all(not text or (cue and cue in text) for text in texts)


def encode(prompts: Sequence[PromptRow], codec: Codec, config: Any, *, chat: bool, room: int) -> list[list[int]]:
    """Each prompt's token ids. One that leaves no `room` for as many more in the model's context is refused."""
    context, rows = context_length(config), []
    for content, _, where in prompts:
        if isinstance(content, str) and not chat:
            ids = codec.encode(content, markup=True)
        else:
            ids = _templated(as_messages(content), codec, where)
        if not ids:
            raise DataError(f"{where} has no tokens, and the tokenizer has none to start a text with. Give it some.")
        if context and context < len(ids) + room:
            raise DataError(
                f"{where} has {len(ids):,} tokens, and with {room:,} new ones that is past the model's context of "
                f"{context:,}. Shorten or remove it, or lower max_new_tokens."
            )
        rows.append(ids)
    return rows


def as_messages(content: Any) -> list[Mapping[str, Any]]:
    return [{"role": "user", "content": content}] if isinstance(content, str) else list(content)


def _templated(messages: Sequence[Mapping[str, Any]], codec: Codec, where: str) -> list[int]:
    if codec.template is None:
        raise DataError(f"{where} is for a chat, and this model has no chat template. Give plain texts.")
    try:
        return codec.encode_chat(messages)
    except ChatError as error:
        raise DataError(f"{where} does not fit the model's chat template: {error}") from None


def _from_file(path: str, column: str | None, encoding: str | None) -> list[PromptRow]:
    text = read_text(path, max_bytes=MAX_BYTES, encoding=encoding)
    if (table := read_column(text, path, column, NAMES, numbers=True)) is None:
        lines = enumerate(map(str.strip, text.split("\n")), start=1)
        return [PromptRow(plain_spelling(line), {}, f"{path}, line {number:,},") for number, line in lines if line]
    rows, column = table
    # The spaces around a prompt matter to a model. JSON shows them, and in a spreadsheet they are an accident.
    prompts, padding = [], "" if is_json(text, path) else " \t"

    def tidy(value: Any) -> Any:
        return plain_spelling(value).strip(padding) if isinstance(value, str) else value

    for row in rows:
        others = {name.strip(): tidy(row.get(name)) for name in row.names if name.strip() not in ("", column)}
        content = tidy(row.get(column))
        if isinstance(content, str) and not content.strip() and not others:
            continue
        if not isinstance(content, list):
            spelt = row.text(column)  # It refuses a blank one, and spells out a number.
            content = content if isinstance(content, str) else spelt
        prompts.append(PromptRow(content, others, f"{row.where},"))
    return prompts


def _from_entry(entry: Any, column: str | None, where: str) -> PromptRow:
    if not isinstance(entry, Mapping):
        return PromptRow(entry, {}, where)
    spelt = {column_key(str(name)): name for name in entry}
    name = next((spelt[key] for key in ([column_key(str(column))] if column else NAMES) if key in spelt), None)
    if name is None:
        raise DataError(
            f"{where} has no {column or NAMES[0]!r}. It has: {', '.join(map(str, entry))}. Name the one to use with "
            "column=. A conversation is one prompt, so it goes in a list of its own."
        )
    return PromptRow(entry[name], {key: value for key, value in entry.items() if key != name}, where)


def _is_conversation(content: Any) -> bool:
    if not isinstance(content, list | tuple) or not content:
        return False
    return all(isinstance(message, Mapping) and {"role", "content"} <= message.keys() for message in content)
