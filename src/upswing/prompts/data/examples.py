"""A solved example, which is also a question with its answer."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from upswing.base.errors import ConfigError
from upswing.base.settings import checked

INPUT_NAMES, OUTPUT_NAMES = (
    ("input", "question", "text", "prompt"),
    ("output", "answer", "label", "completion", "response"),
)


@dataclass(frozen=True)
class Example:
    """An input and its right output. An output that is a list or a dict is kept as JSON, which `value` reads back.

    `fields` are further named parts of the input, and `answers` further outputs that count as right. `metadata` is
    any JSON, for a scorer to read. `solution` is the working that a template may show, and `choices` are a
    multiple-choice question's options. A question's `candidates` are the positions in the pool of the examples that
    it may be shown; None means all.
    """

    input: str
    output: str
    _: KW_ONLY
    solution: str = ""
    choices: tuple[str, ...] = ()
    candidates: tuple[int, ...] | None = None
    fields: Mapping[str, str] = field(default_factory=dict, hash=False)
    answers: tuple[str, ...] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        checked("Example.input", self.input, str)
        checked("Example.solution", self.solution, str)
        vars(self).update(output=_as_text("Example.output", self.output))
        rest = self.choices, self.fields, self.answers, self.metadata
        if self.candidates is None and all(type(each) in (tuple, dict) for each in rest) and rest == ((), {}, (), {}):
            vars(self).update(fields={}, metadata={})
            return
        fields = checked("Example.fields", self.fields, Mapping)
        answers = checked("Example.answers", self.answers, tuple | list)
        vars(self).update(
            choices=checked("Example.choices", self.choices, tuple[str, ...]),
            candidates=positions("Example.candidates", self.candidates),
            fields={
                checked("A field's name", name, str): _as_text(f"The field {name}", fields[name]) for name in fields
            },
            answers=tuple(_as_text("Each of Example.answers", answer) for answer in answers),
            metadata=json.loads(_as_text("Example.metadata", checked("Example.metadata", self.metadata, Mapping))),
        )

    @property
    def text(self) -> str:
        """The input and the fields as one text. Short ones come first, because an encoder cuts off the end."""
        return "\n".join(sorted({self.input, *self.fields.values()} - {""}, key=lambda part: (len(part), part)))

    @property
    def value(self) -> Any:
        """The output as a list or a dict if it is one, and otherwise as text."""
        try:
            value = json.loads(self.output)
        except (ValueError, RecursionError):
            return self.output
        return value if isinstance(value, list | dict) else self.output

    @property
    def right_answers(self) -> tuple[str, ...]:
        return (self.output, *self.answers)


Question = str | Mapping[str, Any] | Example
"""A question's text, or its input and fields by name."""


def as_example(question: Question, needed: Iterable[str]) -> Example:
    """`question` with its input and just the `needed` fields, among which `input` may be. The rest is passed over."""
    names = list(needed)
    fields = [name for name in names if name != "input"]
    if isinstance(question, Example):
        if question.fields.keys() == set(fields):
            return question
        question = {**question.fields, "input": question.input}
    given = question if isinstance(question, Mapping) else {"input": checked("text", question, str)}
    text = next((given[name] for name in INPUT_NAMES if name in given), None)
    missing = [name for name in fields if name not in given]
    if text is None and "input" in names:
        missing.append("input")
    if missing:
        form = json.dumps(dict.fromkeys(names, "..."), ensure_ascii=False)
        raise ConfigError(f"The question has no {missing[0]!r}. Give its parts by name, as a dict or --fields: {form}")
    return Example("" if text is None else text, "", fields={name: given[name] for name in fields})


def part_names(examples: Sequence[Example]) -> list[str]:
    """The fields that all examples have, and `input` unless those stand in its place."""
    names = [name for name in examples[0].fields if all(name in example.fields for example in examples)]
    has_input = not names or any(each.input not in ("", *each.fields.values()) for each in examples)
    return [*names, "input"] if has_input else names


def positions(name: str, candidates: Iterable[int] | None) -> tuple[int, ...] | None:
    if candidates is None:
        return None
    listed = tuple(candidates) if isinstance(candidates, Iterable) else candidates
    return tuple(checked(name, listed, tuple[int, ...], at_least=0))


def example_list(name: str, examples: Iterable[Example]) -> list[Example]:
    """The argument `name` as a list with at least one example, and nothing else."""
    listed: list[Any] = (
        list(examples) if isinstance(examples, Iterable) and not isinstance(examples, str) else [examples]
    )
    if not listed:
        raise ConfigError(f"{name} is empty. Give at least one Example.")
    for item in listed:
        if not isinstance(item, Example):
            raise ConfigError(
                f"{name} must hold Example(input, output) objects, not {item!r}. read_examples reads a file."
            )
    return listed


def normalize_text(text: str) -> str:
    """`text` without differences of case and spacing."""
    return " ".join(text.casefold().split())


def excerpt(text: str, length: int = 80) -> str:
    """The start of `text`, quoted for a message."""
    return repr(text if len(text) <= length else text[: length - 3] + "...")


def _as_text(name: str, value: Any) -> str:
    if not isinstance(value, list | tuple | Mapping):
        return str(checked(name, value, str))
    try:
        return json.dumps(dict(value) if isinstance(value, Mapping) else value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{name} is saved as JSON, and cannot be: {error}.") from None
