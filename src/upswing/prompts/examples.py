"""A solved example, which is also a question with its answer."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass

from upswing.base.errors import ConfigError
from upswing.config.fields import checked


@dataclass(frozen=True)
class Example:
    """An input and its right output.

    `solution` is the working that a template may show, and `choices` are a multiple-choice question's
    options. A question's `candidates` are the positions in the pool of the examples that it may be shown;
    None means all.
    """

    input: str
    output: str
    _: KW_ONLY
    solution: str = ""
    choices: tuple[str, ...] = ()
    candidates: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        for name in ("input", "output", "solution"):
            checked(f"Example.{name}", getattr(self, name), str)
        object.__setattr__(self, "choices", checked("Example.choices", self.choices, tuple[str, ...]))
        object.__setattr__(self, "candidates", positions("Example.candidates", self.candidates))


def positions(name: str, candidates: Iterable[int] | None) -> tuple[int, ...] | None:
    if candidates is None:
        return None
    listed = tuple(candidates) if isinstance(candidates, Iterable) else candidates
    return tuple(checked(name, listed, tuple[int, ...], at_least=0))


def example_list(name: str, examples: Iterable[Example]) -> list[Example]:
    """The argument `name` as a list with at least one example, and nothing else."""
    listed = list(examples) if isinstance(examples, Iterable) and not isinstance(examples, str) else [examples]
    if not listed:
        raise ConfigError(f"{name} is empty. Give at least one Example.")
    for item in listed:
        if not isinstance(item, Example):
            raise ConfigError(
                f"{name} must hold Example(input, output) objects, not {item!r}. read_examples reads a file."
            )
    return [item for item in listed if isinstance(item, Example)]


def folded(text: str) -> str:
    """`text` without differences of case and spacing."""
    return " ".join(text.casefold().split())


def excerpt(text: str, length: int = 80) -> str:
    """The start of `text`, quoted for a message."""
    return repr(text if len(text) <= length else text[: length - 3] + "...")
