"""Prompts from a list or a file, and their token ids."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, NamedTuple

from upswing.base.errors import DataError
from upswing.base.reading import read_text
from upswing.base.tables import column_key, is_json, plain_spelling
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
        entries = source.to_dict("records") if hasattr(source, "columns") else source  # type: ignore[attr-defined]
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


def encode(prompts: Sequence[PromptRow], tokenizer: Any, config: Any, *, chat: bool, room: int) -> list[list[int]]:
    """Each prompt's token ids. One that leaves no `room` for as many more in the model's context is refused."""
    config = config.get_text_config()
    context = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    rows = []
    for content, _, where in prompts:
        messages = [{"role": "user", "content": content}] if chat and isinstance(content, str) else content
        is_plain = isinstance(messages, str)
        text = content if is_plain else _templated(messages, tokenizer, where)
        ids = tokenizer(text, add_special_tokens=is_plain, verbose=False)["input_ids"] or [start]
        if ids == [None]:
            raise DataError(f"{where} has no tokens, and the tokenizer has none to start a text with. Give it some.")
        if context and 0 < context < len(ids) + room:
            raise DataError(
                f"{where} has {len(ids):,} tokens, and with {room:,} new ones that is past the model's context of "
                f"{context:,}. Shorten or remove it, or lower max_new_tokens."
            )
        rows.append(ids)
    return rows


def _templated(messages: Sequence[Mapping[str, Any]], tokenizer: Any, where: str) -> str:
    from jinja2 import TemplateError

    if not tokenizer.chat_template:
        raise DataError(f"{where} is for a chat, and this model has no chat template. Give plain texts.")
    goes_on = messages[-1]["role"] == "assistant"
    try:
        return tokenizer.apply_chat_template(
            list(messages), tokenize=False, add_generation_prompt=not goes_on, continue_final_message=goes_on
        )
    except (TemplateError, TypeError, ValueError) as error:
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
