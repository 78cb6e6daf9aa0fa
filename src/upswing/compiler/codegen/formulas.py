"""What a nest computes at each point of its loops. A number stands for itself."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

FLOAT, FLOAT_BYTES = "f4", 4
LINE = 16  # Floats in a cache line.


class Lookup(NamedTuple):
    """Moves an address by `stride` times the number that `at` holds, which is kept below `limit`."""

    at: "Load"
    stride: int
    limit: int


class Load(NamedTuple):
    """An array with a stride in bytes for each of the nest's axes. It moves by `step` with each step of a program.

    A `steady` one changes only when the weights do, so that a copy in another order costs next to nothing.
    """

    address: int
    strides: tuple[int, ...]
    dtype: str = FLOAT
    step: int = 0
    lookups: tuple[Lookup, ...] = ()
    steady: bool = False


class Apply(NamedTuple):
    """One of `arithmetic.OPERATIONS`."""

    name: str
    operands: tuple["Formula", ...]


class Reduction(NamedTuple):
    """Folds `operand` with `add` or `maximum` over further axes, whose strides come last. A nest has at most one."""

    name: str
    operand: "Formula"
    sizes: tuple[int, ...]


Formula = Load | Apply | Reduction | float


def parts(formula: Formula) -> Iterator[Formula]:
    """The formula and all that is in it."""
    yield formula
    if isinstance(formula, Load):
        for lookup in formula.lookups:
            yield lookup.at
    elif isinstance(formula, Apply):
        for operand in formula.operands:
            yield from parts(operand)
    elif isinstance(formula, Reduction):
        yield from parts(formula.operand)


def moved(formula: Formula, move: Callable[[Load], Load]) -> Formula:
    """The same formula of `move(load)` for each of its loads."""
    if isinstance(formula, Load):
        return moved_load(formula, move)
    if isinstance(formula, Apply):
        return Apply(formula.name, tuple([moved(operand, move) for operand in formula.operands]))
    if isinstance(formula, Reduction):
        return Reduction(formula.name, moved(formula.operand, move), formula.sizes)
    return formula


def moved_load(load: Load, move: Callable[[Load], Load]) -> Load:
    if load.lookups:
        load = load._replace(lookups=tuple(each._replace(at=move(each.at)) for each in load.lookups))
    return move(load)
