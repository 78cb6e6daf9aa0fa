"""What a call of one of Python's or NumPy's own functions means. Syntax counts as calls too: `a[i]` is `getitem`.

A `rule` takes values and writes instructions. A function that is `written_as` another is plain Python, which is compiled
as a user's is, and can be tested as it stands. A call whose arguments are all constant is made at once.
"""

import enum
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from upswing.compiler.env_frontend import objects
from upswing.compiler.env_frontend.flow import read
from upswing.compiler.env_frontend.kinds import SHARED, TEXT, Marker, NumberKind, Text
from upswing.compiler.env_frontend.values import Const, Foreign, Literal, Number, Record, Union, Value, is_tuple
from upswing.compiler.env_frontend.walk import walk

Function = TypeVar("Function", bound=Callable[..., Any])
RULES: dict[Any, tuple[Callable[..., Value], int | None]] = {}
WRITTEN: dict[Any, Callable[..., Any]] = {}

PURE = {
    *(abs, all, any, bool, dict, divmod, float, int, len, list, max, min, pow, range, round, slice, sorted, str, sum),
    *(tuple, issubclass, frozenset, ord, chr, repr, format, np.dtype, np.finfo, np.iinfo),
    *(each for each in vars(math).values() if callable(each)),
    *(
        getattr(operator, name)
        for name in [
            "add",
            "sub",
            "mul",
            "truediv",
            "floordiv",
            "mod",
            "pow",
            "matmul",
            "lshift",
            "rshift",
            "and_",
            "or_",
        ]
    ),
    *(
        getattr(operator, name)
        for name in ["xor", "neg", "pos", "invert", "eq", "ne", "lt", "le", "gt", "ge", "contains", "getitem", "index"]
    ),
}
WITH_EFFECTS = {
    *[
        "append",
        "appendleft",
        "extend",
        "extendleft",
        "insert",
        "pop",
        "popleft",
        "popitem",
        "remove",
        "discard",
        "add",
        "clear",
        "update",
    ],
    *[
        "setdefault",
        "sort",
        "reverse",
        "rotate",
        "move_to_end",
        "fill",
        "resize",
        "partition",
        "setflags",
        "tofile",
        "dump",
        "sample",
        "plot",
    ],
    *[
        "copyto",
        "put",
        "put_along_axis",
        "putmask",
        "place",
        "fill_diagonal",
        "seterr",
        "set_printoptions",
        "errstate",
        "at",
    ],
    *[
        "save",
        "savez",
        "savez_compressed",
        "savetxt",
        "load",
        "loadtxt",
        "genfromtxt",
        "fromfile",
        "memmap",
        "to_csv",
        "to_pickle",
    ],
    *["difference_update", "intersection_update", "symmetric_difference_update", "__setitem__", "__delitem__"],
}
ALLOCATING = {"zeros", "ones", "empty", "full", "items", "keys", "values"}  # Quicker made than copied, or only views.


def rule(*functions: Any, splits: int | None = None) -> Callable[[Function], Function]:
    """The first `splits` arguments, by default all, are no `Union`: the rule is applied to each kind of those."""

    def register(apply: Function) -> Function:
        RULES.update(dict.fromkeys(functions, (apply, splits)))
        return apply

    return register


def written_as(*functions: Any) -> Callable[[Function], Function]:
    def register(plain: Function) -> Function:
        WRITTEN.update(dict.fromkeys(functions, plain))
        return plain

    return register


def primitive(splits: int | None = None) -> Callable[[Callable[..., Value]], Any]:
    """A rule that only the functions written here call."""

    def register(apply: Callable[..., Value]) -> Any:
        return rule(apply, splits=splits)(apply)

    return register


def call(function: Any, *arguments: Value, **keywords: Value) -> Value:
    """Compile a call of a Python object."""
    return walk.call(Const(function), arguments, keywords)


def is_pure(function: Any, arguments: Sequence[Any]) -> bool:
    name, owner = getattr(function, "__name__", ""), getattr(function, "__objclass__", None)
    if function in PURE or isinstance(function, np.ufunc | enum.EnumType):
        return True
    if name in WITH_EFFECTS or name in ALLOCATING:
        return False
    module = getattr(owner or function, "__module__", None) or ""
    is_numpy = module.partition(".")[0] == "numpy" and not module.startswith("numpy.random")
    return (
        is_numpy or module.startswith("pandas") or (owner is not None and bool(arguments) and _is_inert(arguments[0]))
    )


class NotConstantError(Exception):
    pass


def constant(value: Value, sources: set[Any] | None = None) -> Any:
    """The Python object that a value is, if it is known now and nothing runs when it is used."""
    if isinstance(value, Const) and _is_inert(value.value):
        (set() if sources is None else sources).update(value.sources)
        return value.value
    if isinstance(value, Record) and (is_tuple(value) or value.cls in (slice, range)):
        return objects.record_from([constant(item, sources) for item in value.items], value.cls)
    if isinstance(value, Literal) and value.cls is dict:
        return {key: constant(item, sources) for key, item in read(value).items()}
    if isinstance(value, Literal):
        return [constant(item, sources) for item in read(value)]
    raise NotConstantError


def tuple_of(items: Sequence[Value], cls: type = tuple) -> Value:
    if all(isinstance(item, Const) and objects.is_immutable(item.value) for item in items):
        return Const(objects.record_from([item.value for item in items], cls), SHARED)
    return Record(tuple(items), cls)


def text_from(function: Callable[..., str], *parts: Value) -> Value:
    """A text is never made in compiled code. One that is kept, as for rendering, is made when Python takes over."""
    return Record((Const(function), *parts), Text) if all(map(_is_fixed_part, parts)) else Const(TEXT)


def is_unknown_text(value: Value) -> bool:
    return value.cls is Text or (isinstance(value, Const) and value.value is TEXT)


def _is_fixed_part(part: Value) -> bool:
    if isinstance(part, Union):
        return all(isinstance(kind, NumberKind) or kind.cls in (str, type(None), Text) for kind in part.kinds)
    if isinstance(part, Const):
        return part.value is not TEXT and objects.is_immutable(part.value)
    return isinstance(part, Number) or part.cls is Text


def _is_inert(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.nbytes <= objects.SMALL_BYTES
    if isinstance(value, Marker | Foreign) or (
        callable(value) and not isinstance(value, type) and not objects.is_frame(value)
    ):
        return False
    is_container = type(value) in objects.CONTAINERS or isinstance(value, tuple | slice | np.finfo | np.iinfo)
    return is_container or objects.is_immutable(value) or objects.is_frame(value)
