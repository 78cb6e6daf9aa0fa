"""The token ids of what a model is asked, and of what it should have answered."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from upswing.base.errors import DataError
from upswing.lm.chat import ChatError, Tools
from upswing.lm.codec import Codec
from upswing.lm.loading import context_length
from upswing.text.tuning.rows import Message, Row, as_messages


def are_for_chat(rows: Sequence[Row], codec: Codec) -> bool:
    """Whether plain prompts go through the chat template by default: not if they are empty, or have been through it."""
    if codec.template is None:
        return False
    cue = codec.template.cue.strip()
    texts = [row.content for row in rows if isinstance(row.content, str)]
    return not texts or not all(not text or (cue and cue in text) for text in texts)


class PromptEncoder:
    """For the model of this `config`. Without `chat`, a plain prompt and its later turns are one text, end to end.

    The template is shown a row's `tools`, or else these.
    """

    def __init__(self, codec: Codec, config: Any, *, chat: bool, tools: Tools = None) -> None:
        self.codec, self.context, self._chat, self._tools = codec, context_length(config), chat, tools

    def prompts(self, rows: Sequence[Row], room: int) -> list[list[int]]:
        """One that leaves no `room` for as many more tokens in the model's context is refused."""
        encoded = [self.prompt(row) for row in rows]
        for row, ids in zip(rows, encoded, strict=True):
            if self.room_after(ids) < room:
                raise DataError(
                    f"{row.where} has {len(ids):,} tokens, and with {room:,} new ones that is past the model's "
                    f"context of {self.context:,}. Shorten or remove it, or lower max_new_tokens."
                )
        return encoded

    def room_after(self, ids: Sequence[int]) -> int:
        return (self.context or 2**62) - len(ids)

    def prompt(self, row: Row, turns: Sequence[Message] = ()) -> list[int]:
        """The ids up to the model's next reply, after the row's prompt and any further `turns`."""
        if self._is_plain(row):
            if self._tools:
                raise DataError("The env has tools, which only a chat template shows. Describe them in the prompt.")
            ids = self.codec.encode(row.content, markup=True)
            ids += self.codec.spell(_joined(turns), after=row.content) if turns else []
        elif self.codec.template is None:
            raise DataError(f"{row.where} is for a chat, and this model has no chat template. Give plain texts.")
        else:
            messages = [*as_messages(row.content), *turns]
            try:
                if any(turn["role"] == "tool" for turn in turns):  # Some templates pass over these in silence.
                    self.codec.template.require_all_shown(("user", "assistant", "tool"))
                ids = self.codec.encode_chat(messages, self._tools_of(row))
            except ChatError as error:
                raise DataError(f"{row.where} does not fit the model's chat template: {error}") from None
        if not ids:
            raise DataError(
                f"{row.where} has no tokens, and the tokenizer has none to start a text with. Give it some."
            )
        return ids

    def reply(self, row: Row, turns: Sequence[Message], reply: Message) -> list[int]:
        """The ids with which the model would give `reply` after that prompt, and then stop."""
        if self._is_plain(row):
            return self.codec.spell(_joined([reply]), after=row.content + _joined(turns)) + self.codec.text_end
        try:
            return self.codec.encode_reply([*as_messages(row.content), *turns], reply, self._tools_of(row))
        except ChatError as error:
            raise DataError(f"{row.where} has a completion that the chat template does not take: {error}") from None

    def _is_plain(self, row: Row) -> bool:
        return isinstance(row.content, str) and not self._chat

    def _tools_of(self, row: Row) -> Tools:
        tools = row.get("tools")
        if isinstance(tools, str):  # As data sets often keep them.
            with suppress(ValueError):
                tools = json.loads(tools)
        are_schemas = isinstance(tools, list) and all(isinstance(tool, Mapping) for tool in tools)
        return (tools if are_schemas else None) or self._tools


def _joined(messages: Sequence[Message]) -> str:
    return "".join(message.get("content") or "" for message in messages)
