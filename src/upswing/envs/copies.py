"""Envs in other processes have copies of this one's variables. This keeps the two from differing unnoticed."""

import functools
import importlib
import pickle
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import zip_longest
from typing import Any
from weakref import WeakSet

from upswing.base.errors import ConfigError
from upswing.envs.variables import Variable, Variables

# A look that takes more seconds than this, as through a large table, gets only that share of the time.
SLOW_LOOK, SHARE = 0.05, 0.05

_WATCHES: "WeakSet[Watch]" = WeakSet()


class Watch:
    """Notices a change in what `env` reads. That env is of this process and is never played; `where` its copies are."""

    def __init__(self, env: Any, where: str) -> None:
        self._env, self._where, self._due = env, where, 0.0
        self._changed: str | None = None
        self.begin()
        _WATCHES.add(self)

    def begin(self) -> None:
        self._variables = Variables(self._env)
        self._then = self._variables.fingerprints()

    def look(self) -> None:
        began = time.process_time()
        pairs = zip_longest(self._then, self._variables.fingerprints())
        self._changed = self._changed or next(((now or then)[0] for then, now in pairs if then != now), None)
        if (spent := time.process_time() - began) > SLOW_LOOK:
            self._due = time.monotonic() + spent / SHARE

    def require_unchanged(self) -> None:
        if time.monotonic() >= self._due:
            self.look()
        if self._changed:
            raise ConfigError(
                f"`{self._changed}` has changed, and the env reads it, but the envs are {self._where}, with copies "
                "that no change reaches. Train in one process (vector='sync', and no workers); or, for a pool, keep "
                "the value in a multiprocessing.Value."
            )


@contextmanager
def playing_here() -> Iterator[None]:
    """For envs that are played in this process meanwhile. What they change, such as a cache, is their own affair."""
    for watch in _WATCHES:
        watch.look()
    try:
        yield
    finally:
        for watch in _WATCHES:
            watch.begin()


def adopt(settings: Iterable[Variable]) -> None:
    """In a process that imports the env's modules afresh, give them the values that the trainer's have."""
    for _, value, (module, *path, name) in settings:
        with suppress(ImportError):  # What cannot be imported is sent whole, values and all.
            _assign(functools.reduce(getattr, path, importlib.import_module(module)), name, value)


def _assign(holder: Any, name: str, value: Any) -> None:
    if hasattr(holder, name) and _is_equal(getattr(holder, name), value):
        return
    if isinstance(holder, type):
        setattr(holder, name, value)
    else:
        object.__setattr__(holder, name, value)  # It may be a frozen dataclass.


def _is_equal(one: Any, other: Any) -> bool:
    return type(one) is type(other) and pickle.dumps(one) == pickle.dumps(other)
