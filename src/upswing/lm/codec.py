"""From texts and conversations to the ids that transformers would give a model, and from its ids back to text."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import count, groupby
from typing import Any

from upswing.lm.chat import MARKER, ChatError, ChatTemplate, Messages, Tools

ROLES = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")


class Codec:
    """A tokenizer does not split a joined text as it splits the parts, so each prompt is tokenised whole.

    Control tokens are those with a role, such as the end of a text, and those that frame a chat's turns. Their names
    in a user's text stay text. Any other special token, such as `<answer>`, is read and written like a word.
    """

    def __init__(self, tokenizer: Any, *, causal: bool = True) -> None:
        self.tokenizer, self._causal = tokenizer, causal
        self.template = ChatTemplate(tokenizer) if tokenizer.chat_template else None
        added = tokenizer.added_tokens_decoder
        self.special: dict[int, str] = {index: token.content for index, token in added.items() if token.special}
        with_roles = {getattr(tokenizer, f"{role}_token_id") for role in ROLES} - {None}
        self.unwritten: set[int] = with_roles | set(getattr(tokenizer, "lang_code_to_id", {}).values())

    def encode(self, text: str, *, markup: bool = False) -> list[int]:
        """A prompt that is no chat, in the tokens that the tokenizer puts around a text.

        With `markup`, control tokens are read as such. An empty prompt is the token that starts a text, if any does.
        """
        opening, closing = self._frame
        ids = self.spell(text, markup=markup)
        if ids[: len(opening)] != opening:
            ids = opening + ids
        # An end token after a causal model's prompt would tell it that the text is over.
        if not self._causal:
            ids += closing
        starts = (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id)
        return ids or [token for token in starts if token is not None][:1]

    def encode_chat(self, messages: Messages, tools: Tools = None) -> list[int]:
        """The ids of `apply_chat_template`, up to the model's reply."""
        assert self.template is not None
        texts = "".join(_texts_in(messages))
        if not self._control.search(texts):
            return self._ids(self.template.render(messages, tools))
        # A mark inside each name tells the user's from the template's.
        mark = next(mark for mark in map(chr, count(ord(MARKER))) if mark not in texts)
        pieces = self._control.split(self.template.render(self._with_mark(messages, mark), tools))
        ids: list[int] = []
        for is_marked, run in groupby(pieces, lambda piece: mark in piece):
            ids += self._ids("".join(run).replace(mark, ""), as_text=is_marked)
        return ids

    def encode_reply(self, messages: Messages, reply: Mapping[str, Any], tools: Tools = None) -> list[int]:
        """The ids that follow `encode_chat`'s where the model gives `reply`, up to the token that ends its turn."""
        template, ends = self.template, self._turn_ends
        assert template is not None
        text, end = "".join(_texts_in(reply.get("content"))), sorted(ends)[:1] or self.text_end
        if messages[-1]["role"] == "assistant":
            return self.spell(text, after=str(messages[-1]["content"])) + end
        opening, whole = template.render(messages, tools), template.render_finished([*messages, reply], tools)
        if not whole.startswith(opening) or self._control.search("".join(_texts_in(reply))):
            if reply.get("tool_calls"):
                raise ChatError("its tool calls cannot be told from the prompt. Give them as the reply's text")
            return self.spell(template.gap + text, after=f"a{template.cue}") + end
        written = whole[len(opening) :].removesuffix(template.reply_ending)
        if reply.get("tool_calls") and written.strip() == text.strip():
            raise ChatError("it shows no tool calls. Give them as the reply's text")
        ids = self.spell(written, after=f"a{template.cue}", markup=True)
        ends = ends | set(self.text_end)
        return next((ids[: place + 1] for place, token in enumerate(ids) if token in ends), ids + end)

    @property
    def lead(self) -> str:
        """Markup with which the template begins every reply. A model that has learnt from it writes that too."""
        return self.template.lead if self.template and not self.template.gap else ""

    @property
    def text_end(self) -> list[int]:
        """The token that ends a text, if there is one."""
        return [token for token in [self.tokenizer.eos_token_id] if token is not None]

    def spell(self, text: str, *, after: str = "", markup: bool = False) -> list[int]:
        """The tokens of `text` alone. A word's depend on what precedes it, which `after` gives."""
        as_text = not markup and bool(self._control.search(text))
        alone = self._ids(text, as_text=as_text)
        # Where the text would merge with what precedes it, the model can only begin a new token.
        for before in (after, "a\n") if after else ():
            start, ids = self._ids(before, as_text=as_text), self._ids(before + text, as_text=as_text)
            own = ids[len(start) :]
            if own and ids[: len(start)] == start and self.decode(own).strip() == self.decode(alone).strip():
                return own
        return alone

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode([token for token in ids if token not in self.unwritten]))

    def ends(self, generation_config: Any) -> set[int]:
        """The tokens that end a reply: the model's, the tokenizer's, and the one that closes a turn in a chat."""
        named = getattr(generation_config, "eos_token_id", None)
        ends = {*(named if isinstance(named, list | tuple) else [named]), self.tokenizer.eos_token_id}
        return (ends - {None}) | self._turn_ends

    @cached_property
    def _turn_ends(self) -> set[int]:
        if self.template is None:
            return set()
        # Where nothing closes a reply, the user's next turn does.
        ending = self.template.reply_ending.lstrip() or self.template.next_turn.lstrip()
        added = self.tokenizer.added_tokens_decoder
        return {index for index, token in added.items() if ending.startswith(token.content)}

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer adds before a text, and after it."""
        framed = self.tokenizer("a", return_special_tokens_mask=True)
        ids, is_added = framed["input_ids"], framed["special_tokens_mask"]
        own = [place for place, added in enumerate(is_added) if not added]
        return (ids[: own[0]], ids[own[-1] + 1 :]) if own else (ids, [])

    @cached_property
    def _control(self) -> re.Pattern[str]:
        markup = self.template.markup if self.template else ""
        names = [name for token, name in self.special.items() if token in self.unwritten or name in markup]
        return re.compile(f"({'|'.join(map(re.escape, sorted(names, key=len, reverse=True))) or '(?!)'})")

    def _with_mark(self, value: Any, mark: str) -> Any:
        if isinstance(value, str):
            return self._control.sub(lambda name: name[0][0] + mark + name[0][1:], value)
        if isinstance(value, list | tuple):
            return [self._with_mark(each, mark) for each in value]
        return {key: self._with_mark(each, mark) for key, each in value.items()} if isinstance(value, dict) else value

    def _ids(self, text: str, *, as_text: bool = False) -> list[int]:
        options = {"split_special_tokens": True} if as_text else {}
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False, **options)["input_ids"])


def _texts_in(value: Any) -> list[str]:
    """Every string in some messages. Their content may be a list of parts."""
    if isinstance(value, str):
        return [value]
    inner = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return [text for each in inner for text in _texts_in(each)]
