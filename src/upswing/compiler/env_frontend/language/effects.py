"""Some code is not run when Python would run it, as under a cache. That is the same only if it has no effects."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from upswing.compiler.env_frontend.emit.ir import unsupported
from upswing.compiler.env_frontend.emit.values import Value


@dataclass
class _Ban:
    within: str
    covers_reading: bool
    made: list[Value] = field(default_factory=list)  # The objects that the code itself has made.


_bans: list[_Ban] = []


@contextmanager
def banned(within: str, *, covers_reading: bool = False) -> Iterator[None]:
    _bans.append(_Ban(within, covers_reading))
    try:
        yield
    finally:
        _bans.pop()


def is_watching() -> bool:
    return bool(_bans)


def note_made(made: Value) -> None:
    for ban in _bans:
        ban.made.append(made)


def note(effect: str, owner: Value = None, *, is_reading: bool = False) -> None:
    for ban in _bans:
        if owner not in ban.made and (ban.covers_reading or not is_reading):
            unsupported(f"{effect} in {ban.within}")
