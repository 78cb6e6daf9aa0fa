"""Short errors for slips in a task's functions, each with the user's own line."""

import dis
import gc
import inspect
import linecache
import numbers
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from upswing.base.errors import EnvError

Function = Callable[..., Any]
FLAG = (bool, np.bool_)
FILLED = ("state", "obs", "reward", "present", "left", "legal", "position")
VIEWS = {"reshape", "ravel", "view", "T"}


class Form(NamedTuple):
    """How one of a task's functions is called, and what it must return, if anything."""

    arguments: str
    returns: str | None = None


def check_definition(function: Function, role: str, form: Form) -> None:
    """Refuse a function that takes other arguments, or whose results would not reach the arrays that it is to fill."""
    if not inspect.isfunction(function):
        return
    code, names = function.__code__, form.arguments.split(", ")
    try:
        inspect.signature(function, follow_wrapped=False).bind(*names)
    except TypeError:
        where = _place(code.co_filename, code.co_firstlineno)
        raise EnvError(f"The task's {role} must take ({form.arguments}), but it is defined at {where}") from None
    uses = list(dis.get_instructions(code))
    for name, meaning in zip(code.co_varnames[: code.co_argcount], names, strict=False):
        if meaning not in FILLED or (meaning == "state" and role not in ("reset", "step")):
            continue
        for at, use in enumerate(uses):
            if _stores(use, name) and not _keeps_the_array(uses[:at], name):
                raise _replaced(role, name, code, use)
        is_unused = not any(name in _variables(use) for use in uses)
        if is_unused and meaning != "state" and not form.returns and _returns_a_value(uses):
            message = f"The task's {role} must fill in `{name}`, as in `{name}[:] = ...`, but returns a value instead"
            raise EnvError(message + _returns(function))
    _check_helpers(function, {code})


def _check_helpers(function: Any, seen: set[CodeType]) -> None:
    """Refuse any function of the user's that `function` calls, and that drops one of the arrays unread."""
    code, cells = function.__code__, function.__closure__ or ()
    used = [function.__globals__.get(name) for name in code.co_names]
    used += gc.get_referents(*cells)
    for helper in used:
        if inspect.isfunction(helper) and helper.__module__ == function.__module__ and helper.__code__ not in seen:
            seen.add(inner := helper.__code__)
            for name in set(inner.co_varnames[: inner.co_argcount]).intersection(FILLED):
                first = next((use for use in dis.get_instructions(inner) if name in _variables(use)), None)
                if first and _stores(first, name):
                    raise _replaced(helper.__name__, name, inner, first)
            _check_helpers(helper, seen)


def pair(result: Any, function: Function, form: Form) -> tuple[Any, Any]:
    """`result`, if it is the two values that a step returns."""
    if not (isinstance(result, tuple) and len(result) == 2 and getattr(result[0], "ndim", 0) == 0):
        raise _wrong_result(function, form, f"{result!r:.80}")
    if isinstance(result[0], FLAG) and not isinstance(result[1], FLAG) and str(form.returns).endswith("terminated)"):
        message = f"The task's step must return {form.returns}, but has them the other way round"
        raise EnvError(f"{message}{_returns(function)}\nIf they are right, give the second as a bool().")
    if isinstance(result[1], numbers.Real) and result[1] not in (0, 1):
        raise _wrong_result(function, form, f"({result[0]}, {result[1]}), whose second is not True or False")
    return result


def _wrong_result(function: Function, form: Form, found: str) -> EnvError:
    advice = "\nA number is wanted, not an array: take an entry, as in `action[0]`." if "[" in found else ""
    return EnvError(f"The task's step must return {form.returns}, but returns {found}{_returns(function)}{advice}")


def _stores(use: dis.Instruction, name: str) -> bool:
    stored = _variables(use)[:1] if use.opname.endswith("LOAD_FAST") else _variables(use)
    return use.opname.startswith("STORE") and name in stored


def _keeps_the_array(before: Sequence[dis.Instruction], name: str) -> bool:
    """Whether the last of `before` gives `name`'s own memory, as `obs += 1`, `obs[0]` and `obs.reshape(2, 3)` do."""
    last = before[-1]
    if last.opname == "BINARY_OP" and last.argrepr.endswith("="):
        return True
    start = last.positions and (last.positions.lineno, last.positions.col_offset)
    chain = [use for use in before if use.positions and (use.positions.lineno, use.positions.col_offset) == start]
    steps = [use.argval for use in chain if use.opname in ("LOAD_ATTR", "LOAD_METHOD")]
    computes = any(use.opname in ("BINARY_OP", "COMPARE_OP") and use.argrepr != "[]" for use in chain)
    return bool(chain) and name in _variables(chain[0]) and set(steps) <= VIEWS and not computes


def _returns_a_value(uses: Sequence[dis.Instruction]) -> bool:
    returned = (use if use.opname == "RETURN_CONST" else last for last, use in pairwise(uses) if "RETURN" in use.opname)
    return any(not use.opname.endswith("_CONST") or use.argval is not None for use in returned)


def _replaced(role: str, name: str, code: CodeType, use: dis.Instruction) -> EnvError:
    where = _place(code.co_filename, use.positions.lineno if use.positions else None)
    return EnvError(
        f"The task's {role} replaces `{name}`, so nothing reaches the array that it was given. Write "
        f"`{name}[:] = ...`, or give the new value another name, at {where}"
    )


def _returns(function: Function) -> str:
    """The end of a sentence that shows where a function returns."""
    if not inspect.isfunction(function):
        return "."
    code = function.__code__
    lines = {use.positions.lineno for use in dis.get_instructions(code) if use.positions and "RETURN" in use.opname}
    return ", at " + "\nor ".join(_place(code.co_filename, line) for line in sorted(filter(None, lines)))


def _variables(use: dis.Instruction) -> tuple[Any, ...]:
    if not ("_FAST" in use.opname or "_DEREF" in use.opname or use.opname == "LOAD_CLOSURE"):
        return ()
    return use.argval if isinstance(use.argval, tuple) else (use.argval,)


def _place(file: str, line: int | None) -> str:
    source = linecache.getline(file, line or 0).strip()
    return f"{Path(file).name}, line {line}" + (f":\n    {source}" if source else ".")
