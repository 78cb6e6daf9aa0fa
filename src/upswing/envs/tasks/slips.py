"""Short errors for slips in a task's functions, each with the user's own line."""

import dis
import inspect
import linecache
import re
import traceback
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from upswing.base.errors import EnvError, UpswingWarning

Function = Callable[..., Any]
FLAG = (bool, np.bool_)
FILLED = ("state", "obs", "reward", "present", "left", "legal", "position")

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
    """Refuse a function that takes other arguments, and warn of one that drops an array which it should fill."""
    if not inspect.isfunction(function := plain(function)):
        return  # It may still serve the uncompiled form.
    code, names = function.__code__, form.arguments.split(", ")
    try:
        inspect.signature(function, follow_wrapped=False).bind(*names)
    except TypeError:
        where = _place(code.co_filename, code.co_firstlineno)
        raise EnvError(f"The task's {role} must take ({form.arguments}), but it is defined at {where}") from None
    for name, meaning in zip(code.co_varnames[: code.co_argcount], names, strict=False):
        uses = (use for use in dis.get_instructions(code) if name in _variables(use))
        first = next(uses, None) if meaning in FILLED else None
        if first and first.opname in ("STORE_FAST", "STORE_DEREF") and first.positions:
            warnings.warn(
                f"The task's {role} replaces `{name}`, so nothing reaches the array that it was given. Write "
                f"`{name}[:] = ...` at {_place(code.co_filename, first.positions.lineno)}",
                UpswingWarning,
                stacklevel=5,
            )


def pair(result: Any, function: Function, form: Form) -> tuple[Any, Any]:
    """`result`, if it is the two values that a step returns."""
    if not (isinstance(result, tuple) and len(result) == 2 and getattr(result[0], "ndim", 0) == 0):
        raise wrong_result(function, "step", form, f"{result!r:.80}")
    if isinstance(result[0], FLAG):
        check_order([True, isinstance(result[1], FLAG)], function, form)
    return result


def check_order(are_flags: list[bool], function: Function, form: Form) -> None:
    """Warn of a step that returns a flag and then a number, where it should be the other way round."""
    if are_flags == [True, False] and str(form.returns).endswith("terminated)"):
        message = f"The task's step must return {form.returns}, but seems to have them the other way round"
        warnings.warn(message + _returns(function), UpswingWarning, stacklevel=2)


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
