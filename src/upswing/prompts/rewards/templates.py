"""How examples and a question become a prompt."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property

from upswing.base.errors import ConfigError
from upswing.base.settings import checked, validate
from upswing.prompts.data.examples import Example, Question, as_example, excerpt
from upswing.prompts.models.protocol import Prompt
from upswing.prompts.rewards.answers import AnswerForm, Layout, first_answer, opening_of

ANSWER_FIELDS = "output", "solution"
BRACED = re.compile(r"\{([^{}]+)\}")


@dataclass(frozen=True)
class Template:
    """`example` lays out one example with `{input}`, `{output}` and, if wanted, `{solution}` and any of `fields`.

    The question is laid out the same way, up to where its answer would begin. Any other brace is text, and so
    is everything in the examples, the `instruction` and the `system` prompt. `separator` parts examples, and so also
    ends an answer. With `chat`, each example is a turn of the user's and one of the model's. Given a list of
    instructions, a run chooses among them, and its selector's template has that one alone.
    """

    example: str = "Input: {input}\nOutput: {output}"
    _: KW_ONLY
    instruction: str | tuple[str, ...] = ""
    separator: str = "\n\n"
    fields: tuple[str, ...] = ()
    system: str = ""
    chat: bool = False

    def __post_init__(self) -> None:
        validate(self)
        vars(self).update(fields=checked("Template.fields", self.fields, tuple[str, ...]))
        given = checked("Template.instruction", self.instruction, str | tuple[str, ...] | None) or ("",)
        distinct = (given,) if isinstance(given, str) else tuple(dict.fromkeys(given))
        vars(self).update(instruction=distinct if len(distinct) > 1 else distinct[0])
        if taken := [name for name in self.fields if name in ANSWER_FIELDS]:
            raise ConfigError(f"A field cannot be named {taken[0]!r}: {{{taken[0]}}} is a part of the answer.")
        if "{output}" not in self.example or len(self._question_pieces) == 1:
            raise ConfigError(
                f"A template needs {{input}} and then {{output}}, such as 'Q: {{input}}\\nA: {{output}}'. "
                f"This one is {self.example!r}. Another name may stand for the input once it is declared as a field."
            )

    @property
    def instructions(self) -> tuple[str, ...]:
        return (self.instruction,) if isinstance(self.instruction, str) else self.instruction

    def with_instruction(self, place: int) -> "Template":
        return dataclasses.replace(self, instruction=self.instructions[place])

    def render(self, question: Question, shots: Sequence[Example]) -> str:
        """The prompt for a question, as one text."""
        return self.prompt(question, shots).text

    def messages(self, question: Question, shots: Sequence[Example]) -> list[dict[str, str]]:
        """The prompt for a question, as a chat endpoint gets it."""
        return self.prompt(question, shots).messages

    def prompt(self, question: Question, shots: Sequence[Example], place: int = 0) -> Prompt:
        """Under the instruction at this `place`."""
        question, instruction = as_example(question, self._question_pieces[1::2]), self.instructions[place]
        opening = "".join(part + self.separator for part in [*filter(None, [instruction]), *map(self.shot, shots)])
        # Models spell a word together with the space before it, so a prompt must not end in one.
        text = opening + _filled([*self._question_pieces[:-1], self._question_pieces[-1].rstrip(" ")], question)
        turns = []
        if self.chat:
            turns = self._turns(question, shots, instruction)
        elif self.system:
            turns = [("user", text)]
        if self.system:
            turns, text = [("system", self.system), *turns], self.system + self.separator + text
            opening = self.system + self.separator + opening
        return Prompt(text, len(opening) + len(self._question_pieces[0]), tuple(turns), self.chat)

    def shot(self, example: Example) -> str:
        return _filled(self._pieces, example)

    def answer_in(self, reply: str, question: Question | None = None, labels: Sequence[str] = ()) -> str:
        """The first answer in `reply`, without the template's own words around it, which models often repeat.

        The `question`, and the `labels` that may answer it, help to tell an invented question from reasoning.
        """
        return self._form.answer_in(self.first_answer(reply, question, labels))

    def first_answer(self, reply: str, question: Question | None = None, labels: Sequence[str] = ()) -> str:
        """`reply` up to where it runs on into a question of its own making."""
        layout = Layout(self._question_pieces[0], self._question_pieces[-1], self.separator)
        if question is None:
            return first_answer(reply, Example("", ""), "", layout, labels)
        shown = as_example(question, self._question_pieces[1::2])
        asked = _filled(self._question_pieces[:-1], shown)
        return first_answer(reply, question if isinstance(question, Example) else shown, asked, layout, labels)

    def undeclared(self) -> list[str]:
        """What stands in braces and is yet text."""
        return [name for text in self._pieces[::2] for name in BRACED.findall(text)]

    def shows(self, name: str) -> bool:
        return name in self._pieces[1::2]

    @property
    def gap(self) -> str:
        """The spaces between a prompt and its answer."""
        return self._question_pieces[-1][len(self._question_pieces[-1].rstrip(" ")) :]

    def _turns(self, question: Example, shots: Sequence[Example], instruction: str) -> list[tuple[str, str]]:
        cue = self._question_pieces[-1]
        opening = opening_of(cue) if "\n" in cue else ""
        question_pieces = [*self._question_pieces[:-1], cue.removesuffix(opening).rstrip()]
        answer_pieces = [opening, *self._pieces[len(self._question_pieces) :]]
        turns = []
        for shot in shots:
            turns += [("user", _filled(question_pieces, shot)), ("assistant", _filled(answer_pieces, shot))]
        turns.append(("user", _filled(question_pieces, question)))
        if instruction:
            turns[0] = "user", instruction + self.separator + turns[0][1]
        return turns

    @cached_property
    def _pieces(self) -> list[str]:
        """Text and names in turn, beginning and ending with text."""
        names = "|".join(map(re.escape, ("input", *ANSWER_FIELDS, *self.fields)))
        return re.split(rf"\{{({names})\}}", self.example)

    @cached_property
    def _question_pieces(self) -> list[str]:
        """The pieces before the answer."""
        names = self._pieces[1::2]
        return self._pieces[: 2 * min(names.index(name) for name in ANSWER_FIELDS if name in names) + 1]

    @cached_property
    def _form(self) -> AnswerForm:
        return AnswerForm(self._pieces[len(self._question_pieces) - 1 :])


def _filled(pieces: Sequence[str], example: Example) -> str:
    values = {**example.fields, "input": example.input, "output": example.output, "solution": example.solution}
    if missing := [name for name in pieces[1::2] if name not in values]:
        raise ConfigError(f"The template shows {{{missing[0]}}}, and {excerpt(example.text)} has no such field.")
    return "".join(values[piece] if place % 2 else piece for place, piece in enumerate(pieces))
