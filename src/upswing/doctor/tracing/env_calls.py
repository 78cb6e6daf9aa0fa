"""Sees what envs are given and what they give, in whichever of their libraries the script has imported."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple

from upswing.base.sites import Site, caller_at, current_site

Kind = Literal["single", "vector", "parallel", "turns"]

BASES: dict[tuple[str, str], Kind] = {
    ("gymnasium.vector", "VectorEnv"): "vector",  # Before version 1.0 it is an `Env` too.
    ("gymnasium.experimental.vector", "VectorEnv"): "vector",
    ("gymnasium", "Env"): "single",
    ("gym.vector", "VectorEnv"): "vector",
    ("gym", "Env"): "single",
    ("pettingzoo.utils.env", "ParallelEnv"): "parallel",
    ("pettingzoo.utils.env", "AECEnv"): "turns",
}
METHODS = ("reset", "step", "observe")


class EnvCall(NamedTuple):
    """A call that the script itself made. What a wrapper then asks of the env inside it is not one."""

    env: Any
    kind: Kind
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    site: Site
    mover: Any  # where agents take turns, whose turn it was


class _Listening(threading.local):
    listener: Callable[[EnvCall], None] | None = None


_thread = _Listening()


@contextmanager
def listening_to_envs(listener: Callable[[EnvCall], bool]) -> Iterator[Callable[[], None]]:
    """Tell `listener` of this thread's calls to envs, until it returns False.

    Call what this gives to hook libraries that have been imported since.
    """
    done: set[tuple[str, str]] = set()

    def listen(call: EnvCall) -> None:
        if not listener(call):
            stack.close()

    def hook_libraries() -> None:
        for module, name in BASES.keys() - done:
            if (base := getattr(sys.modules.get(module), name, None)) is not None:
                done.add((module, name))
                _hook_classes(base, stack)

    with ExitStack() as stack:
        stack.callback(setattr, _thread, "listener", _thread.listener)
        _thread.listener = listen
        hook_libraries()
        yield hook_libraries


def _hook_classes(base: type, stack: ExitStack) -> None:
    """Hook a class, its subclasses, and those that are yet to be defined."""

    def hook(kind: type) -> None:
        for name in METHODS:
            method = vars(kind).get(name)
            if type(method) is type(hook) and not hasattr(method, "is_hook"):
                stack.callback(setattr, kind, name, method)
                setattr(kind, name, _hooked(method, name))
        subclass: type
        for subclass in type.__subclasses__(kind):
            hook(subclass)

    def hook_new(kind: type, **options: Any) -> None:
        super(base, kind).__init_subclass__(**options)  # type: ignore[arg-type]
        hook(kind)

    hook(base)
    if "__init_subclass__" not in vars(base):
        stack.callback(delattr, base, "__init_subclass__")
        base.__init_subclass__ = classmethod(hook_new)  # type: ignore[assignment]


def _hooked(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    # It holds nothing of the watch, so that an env's class can still be pickled for a subprocess.
    @functools.wraps(method)
    def hook(env: Any, *args: Any, **kwargs: Any) -> Any:
        return _call(method, name, env, args, kwargs)

    hook.is_hook = True  # type: ignore[attr-defined]
    return hook


def _call(method: Callable[..., Any], name: str, env: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    listener = _thread.listener
    if listener is None:
        return method(env, *args, **kwargs)
    family: type = type(env)
    kind, site = _kind(family), current_site(3)
    _thread.listener = None
    try:
        mover = getattr(env, "agent_selection", None) if kind == "turns" and name == "step" else None
        result = caller_at(site)(method, (env, *args), kwargs)
    finally:
        _thread.listener = listener
    listener(EnvCall(env, kind, name, args, kwargs, result, site, mover))
    return result


@functools.lru_cache(maxsize=64)
def _kind(env: type) -> Kind:
    bases = ((getattr(sys.modules.get(module), name, ()), kind) for (module, name), kind in BASES.items())
    return next((kind for base, kind in bases if issubclass(env, base)), "single")
