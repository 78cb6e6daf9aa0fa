"""Short errors for slips in a task's functions, each with the user's own line."""

import dis
import inspect
import linecache
import numbers
import random
import re
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from upswing.base.errors import EnvError

Function = Callable[..., Any]
FLAG = (bool, np.bool_)
FILLED = ("state", "obs", "reward", "present", "left", "legal", "position")
VIEWS = {"reshape", "ravel", "view", "T"}

# What Numba says, and what to try about it. The first that matches is taken.
ADVICE = (
    (r"setitem\((readonly|(Uni)?Tuple)|'append'", "Globals are constants there. Keep whatever changes in `state`."),
    (r"[gs]etitem\([\w ]+\([^()]*\), (\w*Tuple\([^()]*)?float", "An index must be an integer: wrap it in int()."),
    (r"range.*\(float", "range takes integers: wrap the number in int()."),
    (r"Can(no|')t unify", "Give a name, and each `return`, the same kind of value on every path."),
    (r"no (int|float)\(array", "That is an array, as `action` always is. Take an entry, as in `action[0]`."),
    (r"attribute .* of type Module", "It can read your objects' values, but call no method. Make that a function."),
    (r"OverloadSelector.*Generator", "Draw from the `rng` that the function is given."),
    (r"NameError", "Check its spelling, and that it is defined before the Trainer is made."),
    (r"", "Keep to numbers, tuples, NumPy arrays, `math` and functions that do the same."),
)


class Form(NamedTuple):
    """How one of a task's functions is called, and what it must return, if anything."""

    arguments: str
    returns: str | None = None


def plain(function: Any) -> Any:
    """The function itself, if it is under @numba.njit."""
    return getattr(function, "py_func", function)


def check_definition(function: Function, role: str, form: Form) -> None:
    """Refuse a function that takes other arguments, or whose results would not reach the arrays that it is to fill."""
    if not inspect.isfunction(function := plain(function)):
        return  # It may still serve the uncompiled form.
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


def check_helper(function: Any) -> None:
    """Refuse any function of a task that drops an array unread, or draws from `random` or `np.random`."""
    code = function.__code__
    for name in set(code.co_varnames[: code.co_argcount]).intersection(FILLED):
        first = next((use for use in dis.get_instructions(code) if name in _variables(use)), None)
        if first and _stores(first, name):
            raise _replaced(function.__name__, name, code, first)
    captured = (cell.cell_contents for cell in function.__closure__ or ())
    _check_draws(code, function.__globals__ | dict(zip(code.co_freevars, captured, strict=True)))


def pair(result: Any, function: Function, form: Form) -> tuple[Any, Any]:
    """`result`, if it is the two values that a step returns."""
    if not (isinstance(result, tuple) and len(result) == 2 and getattr(result[0], "ndim", 0) == 0):
        raise wrong_result(function, "step", form, f"{result!r:.80}")
    check_order([isinstance(value, FLAG) for value in result], function, form)
    if isinstance(result[1], numbers.Real) and result[1] not in (0, 1):
        raise wrong_result(function, "step", form, f"({result[0]}, {result[1]}), whose second is not True or False")
    return result


def check_order(are_flags: list[bool], function: Function, form: Form) -> None:
    """Refuse a step that returns a flag and then a number, where it should be the other way round."""
    if are_flags == [True, False] and str(form.returns).endswith("terminated)"):
        message = f"The task's step must return {form.returns}, but has them the other way round"
        raise EnvError(f"{message}{_returns(function)}\nIf they are right, give the second as a bool().")


def changed(name: str, role: str, codes: Collection[CodeType]) -> EnvError:
    """For a value from outside that is no longer the one that was compiled."""
    key = name.partition("[")[0].rpartition(".")[2]
    reads = (
        (code.co_filename, use.positions.lineno)
        for code in sorted(codes, key=lambda code: code.co_firstlineno)
        for use in dis.get_instructions(code)
        if use.opname.startswith("LOAD") and use.argval == key and use.positions
    )
    where = next((f", at {_place(*read)}" for read in reads), ".")
    return EnvError(
        f"`{name}` has changed since the task was compiled, and its {role} has the old value{where}\n"
        "Make a new Trainer; or keep the value in `state`, and set it with the task's `schedule`."
    )


def wrong_result(function: Function, role: str, form: Form, found: str) -> EnvError:
    advice = "\nA number is wanted, not an array: take an entry, as in `action[0]`." if "array" in found else ""
    return EnvError(f"The task's {role} must return {form.returns}, but returns {found}{_returns(function)}{advice}")


def raised(error: Exception, function: Function, role: str, when: str) -> EnvError:
    """For an exception from a task's function in plain Python."""
    frames = traceback.extract_tb(error.__traceback__)
    last = [frame for frame in frames if frame.filename == plain(function).__code__.co_filename] or frames
    where = _place(last[-1].filename, last[-1].lineno)
    return EnvError(f"The task's {role} raised {type(error).__name__} {when}: {error}. That was at {where}")


def uncompilable(error: Exception, codes: Collection[CodeType]) -> EnvError | None:
    """For one of Numba's errors, if it points into any of `codes`."""
    text, files = re.sub(r"\x1b\[\d+m", "", str(error)), {Path(code.co_filename).resolve(): code for code in codes}
    pointers = re.findall(r'File "(.+)", line (\d+)|(?: at|Raised from) (.+) \((\d+)\)', text)
    for file, line in (filter(None, pointer) for pointer in pointers):
        if code := files.get(Path(file).resolve()):
            return _refusal(text, f"at {_place(code.co_filename, int(line))}")
    for code in codes:
        for use in dis.get_instructions(code):
            if use.opname == "LOAD_GLOBAL" and use.positions and f"name '{use.argval}' is not defined" in text:
                return _refusal(text, f"at {_place(code.co_filename, use.positions.lineno)}")
    return None


def uncompilable_somewhere(error: Exception, function: Function) -> EnvError:
    """For one that points nowhere."""
    return _refusal(str(error), f"in {_place(function.__code__.co_filename, function.__code__.co_firstlineno)}")


def _check_draws(code: CodeType, scope: Mapping[str, Any]) -> None:
    """Compiled, those are streams of Numba's own, which neither Python's seeds nor a checkpoint reach."""
    name, value = "", None
    for use in dis.get_instructions(code):
        if use.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            name, value = use.argval, scope.get(use.argval)
        elif use.opname in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(value, ModuleType):
            name, value = f"{name}.{use.argval}", getattr(value, use.argval, None)
        else:
            value = None
        if isinstance(getattr(value, "__self__", None), random.Random | np.random.RandomState) and use.positions:
            raise EnvError(
                f"The task calls `{name}`, which no seed or checkpoint reaches, at "
                f"{_place(code.co_filename, use.positions.lineno)}\nDraw from the `rng` that reset and step are given."
            )
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            _check_draws(inner, scope)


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
    if not inspect.isfunction(function := plain(function)):
        return "."
    code = function.__code__
    lines = {use.positions.lineno for use in dis.get_instructions(code) if use.positions and "RETURN" in use.opname}
    return ", at " + "\nor ".join(_place(code.co_filename, line) for line in sorted(filter(None, lines)))


def _refusal(text: str, where: str) -> EnvError:
    cause = _cause(text)
    advice = next(advice for pattern, advice in ADVICE if re.search(pattern, cause))
    return EnvError(f"Numba cannot compile the task {where}\n{cause}\n{advice}")


def _cause(text: str) -> str:
    """The one line that matters of Numba's pages."""
    if call := re.search(r">>> (.+)", text):
        return f"It has no {call[1]:.200}."
    lines = map(str.strip, text.splitlines())
    return next(f"{line:.200}" for line in lines if line and not line.startswith(("Failed in", "- Resolution fail")))


def _variables(use: dis.Instruction) -> tuple[Any, ...]:
    if not ("_FAST" in use.opname or "_DEREF" in use.opname or use.opname == "LOAD_CLOSURE"):
        return ()
    return use.argval if isinstance(use.argval, tuple) else (use.argval,)


def _place(file: str, line: int | None) -> str:
    source = linecache.getline(file, line or 0).strip()
    return f"{Path(file).name}, line {line}" + (f":\n    {source}" if source else ".")
