"""A tokenizer's chat template, and what its markup is."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Any] | None  # JSON schemas, or functions from which transformers makes them.
MARKER = "\ue000"  # A private character, which stands for a message's content.


class ChatError(ValueError):
    """A template cannot render some messages."""


class ChatTemplate:
    """A template is a program, so its markup is found by rendering messages whose content is `MARKER`."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._shown = tokenizer, set[tuple[str, ...]]()

    def apply(self, messages: Messages, **options: Any) -> str:
        try:
            return str(self._tokenizer.apply_chat_template(list(messages), tokenize=False, **options))
        except Exception as error:  # A template raises what it likes.
            raise ChatError(str(error)) from error

    def render(self, messages: Messages, tools: Tools = None) -> str:
        """The text up to the model's reply. A last message of the assistant's is continued."""
        goes_on = messages[-1]["role"] == "assistant"
        return self._render(messages, tools, add_generation_prompt=not goes_on, continue_final_message=goes_on)

    def render_finished(self, messages: Messages, tools: Tools = None) -> str:
        """The text of a conversation that is over."""
        return self._render(messages, tools)

    def require_all_shown(self, roles: tuple[str, ...]) -> None:
        if roles not in self._shown and self.render(_marked(roles)).count(MARKER) < len(roles):
            raise ChatError("it leaves a message out")
        self._shown.add(roles)

    @cached_property
    def cue(self) -> str:
        """What stands between the user's last message and the reply."""
        return self._sample("user")[-1]

    @cached_property
    def lead(self) -> str:
        """What the template puts between the cue and a reply, such as an empty block of thoughts."""
        *_, before, _ = ["", *self._sample("user", "assistant", is_finished=True)]
        return before.removeprefix(self.cue) if self.cue and before.startswith(self.cue) else ""

    @property
    def gap(self) -> str:
        """That, if it is white space."""
        return self.lead if self.lead.isspace() else ""

    @cached_property
    def reply_ending(self) -> str:
        """What follows the assistant's last message."""
        parts = self._sample("user", "assistant", is_finished=True)
        return parts[-1] if len(parts) > 2 else ""

    @cached_property
    def next_turn(self) -> str:
        """What stands between a reply and the user's next message."""
        parts = self._sample("user", "assistant", "user")
        return parts[-2] if len(parts) > 3 else ""

    @cached_property
    def markup(self) -> str:
        """All that frames the turns. A system message is given, lest a default one be taken for markup."""
        return " ".join([*self._sample("system", "user", "assistant", "user"), self.cue, self.reply_ending])

    @cached_property
    def _shows_system(self) -> bool:
        try:
            return self.apply(_marked(["system", "user"])).count(MARKER) >= 2
        except ChatError:
            return False

    @cached_property
    def _shows_tools(self) -> bool:
        tool = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}}
        messages = _marked(["user"])
        return self.apply(messages, tools=[{"type": "function", "function": tool}]) != self.apply(messages)

    def _render(self, messages: Messages, tools: Tools, **options: bool) -> str:
        if tools and not self._shows_tools:
            raise ChatError("it shows no tools. Leave them out, and describe them in the prompt")
        return self.apply(self._fitted(messages), tools=list(tools) if tools else None, **options)

    def _fitted(self, messages: Messages) -> Messages:
        """Where the template refuses or drops a system message, that goes at the top of the user's first."""
        if [message["role"] for message in messages[:2]] != ["system", "user"] or self._shows_system:
            return messages
        system, user, *others = messages
        if not (isinstance(system["content"], str) and isinstance(user["content"], str)):
            return messages
        return [{**user, "content": f"{system['content']}\n\n{user['content']}"}, *others]

    def _sample(self, *roles: str, is_finished: bool = False) -> list[str]:
        """The texts before, between and after messages with these roles, or one empty text if they are refused."""
        try:
            return (self.render_finished if is_finished else self.render)(_marked(roles)).split(MARKER)
        except ChatError:
            return [""]


def _marked(roles: Sequence[str]) -> Messages:
    return [{"role": role, "content": MARKER} for role in roles]
