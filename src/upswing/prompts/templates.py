"""How examples and a question become a prompt."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from upswing.base.errors import ConfigError
from upswing.config.fields import validate
from upswing.prompts.examples import Example
from upswing.prompts.models.protocol import Prompt

FIELD = re.compile(r"\{(input|output|solution)\}")
ANSWER_FIELD = re.compile(r"\{(?:output|solution)\}")


@dataclass(frozen=True)
class Template:
    """`example` lays out one example with `{input}`, `{output}` and, if wanted, `{solution}`.

    The question is laid out the same way, up to where its answer would begin. Any other brace is text, and so
    is everything in the examples and the instruction. `separator` parts examples, and so also ends an answer.
    """

    example: str = "Input: {input}\nOutput: {output}"
    _: KW_ONLY
    instruction: str = ""
    separator: str = "\n\n"

    def __post_init__(self) -> None:
        validate(self)
        if "{output}" not in self.example or "{input}" not in self._question:
            raise ConfigError(
                f"A template needs {{input}} and then {{output}}, such as 'Q: {{input}}\\nA: {{output}}'. "
                f"This one is {self.example!r}."
            )

    def render(self, question: Example | str, shots: Sequence[Example]) -> str:
        """The prompt for a question, or for its text."""
        return self.prompt(question, shots).text

    def prompt(self, question: Example | str, shots: Sequence[Example]) -> Prompt:
        parts = [self.instruction] if self.instruction else []
        opening = "".join(part + self.separator for part in [*parts, *map(self.shot, shots)])
        text = question if isinstance(question, str) else question.input
        # Models spell a word together with the space before it, so a prompt must not end in one.
        asked = self._question.rstrip(" ").replace("{input}", text)
        return Prompt(opening + asked, len(opening) + self._question.index("{input}"))

    def shot(self, example: Example) -> str:
        return FIELD.sub(lambda field: getattr(example, field[1]), self.example)

    def answer_in(self, reply: str) -> str:
        """`reply` without the template's own words around the output, which models often repeat."""
        cue = self._question.rpartition("{input}")[2].strip().rpartition("\n")[2]
        ending = FIELD.split(self.example)[-1].strip()
        return reply.strip().removeprefix(cue).removesuffix(ending).strip()

    @property
    def gap(self) -> str:
        """The spaces between a prompt and its answer."""
        return self._question[len(self._question.rstrip(" ")) :]

    @property
    def _question(self) -> str:
        return ANSWER_FIELD.split(self.example)[0]
