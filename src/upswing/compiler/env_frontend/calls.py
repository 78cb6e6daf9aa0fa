"""Calls: a rule applied, a constant worked out, an object made, or a function's source compiled in place."""

import ast
import dataclasses
import enum
import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from upswing.compiler.env_frontend import arrays, cells, objects
from upswing.compiler.env_frontend.attributes import is_fixed, is_object, write_field
from upswing.compiler.env_frontend.containers import new_list
from upswing.compiler.env_frontend.dicts import new_dict
from upswing.compiler.env_frontend.flow import Join, each, each_of
from upswing.compiler.env_frontend.interpreter import run_body
from upswing.compiler.env_frontend.ir import UnreachableError, code, unsupported
from upswing.compiler.env_frontend.kinds import CELL, MISSING, CannotCompileError, ConstantKind, ObjectKind
from upswing.compiler.env_frontend.rules import RULES, WRITTEN, NotConstantError, call, constant, is_pure, tuple_of
from upswing.compiler.env_frontend.source import definition_of, is_generator, local_names
from upswing.compiler.env_frontend.values import Closure, Const, Generator, Record, Ref, Union, Value
from upswing.compiler.env_frontend.walk import Frame, walk

Keywords = Mapping[str, Value]
MOST_RECURSION, MOST_FOLDED_ITEMS = 4, 64
ACCESSORS = operator.getitem, dict.get, max, min  # What they give is a part of an argument, and no new object.


def call_value(function: Value, arguments: Sequence[Value], keywords: Keywords) -> Value:
    if isinstance(function, Union):
        return each(function, lambda one: call_value(one, arguments, keywords))
    function = cells.as_record(function)
    if isinstance(function, Record) and function.cls is MethodType:
        return call_value(function.items[0], [function.items[1], *arguments], keywords)
    if isinstance(function, Closure):
        frame = Frame(function.frame.function, walk.path(id(function.node)), local_names(function.node), function.frame)
        return _inline(function.node, frame, function.defaults, arguments, keywords)
    if is_object(function) and function.cls is FunctionType:
        return _call_function(function.kind.function, arguments, keywords, function)
    if objects.is_plain(function.cls) and not issubclass(function.cls, type):
        return call(function.cls.__call__, function, *arguments, **keywords)
    if not isinstance(function, Const):
        unsupported(f"calling a {function.cls.__name__}")
    try:
        return _call_constant(function.value, arguments, keywords)
    except (UnreachableError, CannotCompileError):
        raise
    except Exception as error:  # No rule covers these arguments, or Python raises for them too.
        walk.note(error)
        unsupported(f"this use of {_name_of(function.value)}")


def _call_constant(function: Any, arguments: Sequence[Value], keywords: Keywords) -> Value:
    if isinstance(function, BuiltinFunctionType) and not isinstance(
        function.__self__, ModuleType | type | np.ufunc | None
    ):
        return call(
            getattr(type(function.__self__), function.__name__), Const(function.__self__), *arguments, **keywords
        )
    if isinstance(function, functools.partial):
        given = {name: Const(value) for name, value in function.keywords.items()}
        return call(function.func, *map(Const, function.args), *arguments, **given | dict(keywords))
    if (folded := _fold(function, arguments, keywords)) is not None:
        return folded
    if function in RULES or isinstance(function, np.ufunc):
        apply, splits = RULES.get(function) or RULES[np.ufunc]
        given = [*([] if function in RULES else [Const(function)]), *arguments]  # type: ignore[assignment]
        return _apply(apply, splits, list(given), keywords)
    if function in WRITTEN:
        return _call_function(WRITTEN[function], arguments, keywords)
    if any(isinstance(each, Union) for each in arguments) and is_pure(function, ()):
        return each_of(arguments, lambda *split: call(function, *split, **keywords))
    if isinstance(function, type):
        return _construct(function, arguments, keywords)
    module = str(getattr(function, "__module__", None)).partition(".")[0]
    if isinstance(function, FunctionType) and module not in objects.LIBRARIES:
        return _call_function(function, arguments, keywords)
    if hasattr(function, "cache_info") or hasattr(function, "py_func"):  # Under lru_cache, or compiled by Numba.
        return call(getattr(function, "py_func", None) or function.__wrapped__, *arguments, **keywords)
    unsupported(f"a call of {_name_of(function)}")


def _name_of(function: Any) -> str:
    return str(getattr(function, "__qualname__", None) or getattr(function, "__name__", type(function).__name__))


def _apply(apply: Callable[..., Value], splits: int | None, arguments: list[Value], keywords: Keywords) -> Value:
    count = len(arguments) if splits is None else splits
    names = list(keywords) if splits is None else []

    def split(*parts: Value) -> Value:
        named = dict(keywords) | dict(zip(names, parts[len(parts) - len(names) :], strict=True))
        try:
            return apply(*parts[: len(parts) - len(names)], *arguments[count:], **named)
        except (UnreachableError, CannotCompileError):
            raise
        except Exception as error:  # The other kinds of these arguments may still compile.
            walk.note(error)
            unsupported("an operation on " + " and ".join(f"a {part.cls.__name__}" for part in parts))

    return each_of([*arguments[:count], *(keywords[name] for name in names)], split)


def _fold(function: Any, arguments: Sequence[Value], keywords: Keywords) -> Value | None:
    """The result of a call that can be made now. What is mutable is made anew each time, unless it is an argument's."""
    sources: set[Any] = set()
    try:
        given = [constant(each, sources) for each in arguments]
        named = {name: constant(each, sources) for name, each in keywords.items()}
    except NotConstantError:
        return None
    is_frame = any(map(objects.is_frame, given))
    if not is_pure(function, given) or named.keys() & {"out", "inplace"}:
        return None
    if function in ACCESSORS and not all(isinstance(each, Const) for each in arguments[:1]):
        return None  # A list that is made here may yet be changed through its item.
    if function is operator.getitem and hasattr(given[0], "default_factory"):
        return None
    with np.errstate(all="ignore"):
        result = function(*given, **named)
    arrays_given = [objects.base_of(each) for each in given if type(each) is np.ndarray]
    if (
        type(result) is np.ndarray
        and not is_frame
        and not any(objects.base_of(result) is each for each in arrays_given)
    ):
        is_item = function in ACCESSORS and not arrays_given
        return Const(result, frozenset(sources)) if is_item else arrays.copy_of(cells.constant_array(Const(result)))
    is_part = function in ACCESSORS and not isinstance(given[-1], slice)
    if (
        objects.is_immutable(result)
        or is_part
        or is_frame
        or isinstance(result, np.ndarray | np.finfo | np.iinfo | slice)
    ):
        return Const(result, frozenset(sources))
    if type(result) is list and len(result) <= MOST_FOLDED_ITEMS and objects.is_immutable(tuple(result)):
        return new_list([Const(item) for item in result])
    return None


def _construct(cls: Any, arguments: Sequence[Value], keywords: Keywords) -> Value:
    if issubclass(cls, enum.Enum):
        return call(_member_with_value, Const(cls), *arguments)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        given = {name: Const(value) for name, value in cls._field_defaults.items()}
        given |= dict(zip(cls._fields, arguments, strict=False)) | dict(keywords)
        return tuple_of([given[name] for name in cls._fields], cls)
    if not objects.is_plain(cls) or isinstance(cls.__new__, FunctionType) or issubclass(cls, BaseException):
        unsupported(f"making a {cls.__name__}")
    made = new_object(cls)
    if dataclasses.is_dataclass(cls) and cls.__init__.__code__.co_filename.startswith("<"):
        _fill_dataclass(made, arguments, keywords)
    elif isinstance(cls.__init__, FunctionType):
        call(cls.__init__, made, *arguments, **keywords)
    else:
        for name, value in keywords.items():
            write_field(made, name, value)
    return made


def new_object(cls: type) -> Ref:
    kind = walk.inference.at(walk.site(cls), lambda: ObjectKind(walk.inference, cls)).find()
    kind.note_made()
    address = cells.allocate(CELL * len(kind.fields) + 8, len(kind.fields))
    code.store(address + CELL * len(kind.fields), kind.layout())
    for k in range(len(kind.fields)):
        code.store(address + CELL * k, walk.inference.tag(ConstantKind(MISSING)))
    return Ref(kind, address)


def _fill_dataclass(made: Ref, arguments: Sequence[Value], keywords: Keywords) -> None:
    cls: Any = made.cls
    given = inspect.signature(cls).bind(*arguments, **keywords).arguments
    for field in dataclasses.fields(cls):
        if field.name in given:
            write_field(made, field.name, given.pop(field.name))
        elif field.default_factory is not dataclasses.MISSING:
            write_field(made, field.name, call(field.default_factory))
        elif field.default is not dataclasses.MISSING:
            write_field(made, field.name, Const(field.default))
    if hasattr(cls, "__post_init__"):
        call(cls.__post_init__, made, *given.values())


def _member_with_value(kind: Any, value: Any) -> Any:
    for member in kind:
        if member.value == value or member is value:
            return member
    raise ValueError(value)


def _call_function(function: Any, arguments: Sequence[Value], keywords: Keywords, closure: Value = None) -> Value:
    node = definition_of(function)
    if node is None:
        unsupported(f"a call of {function.__qualname__}, whose source cannot be found: put it in a file")
    receiver = getattr(arguments[0], "_kind", None) if arguments else None
    callers = {frame for frame in walk.frames if frame.function is function and frame.outer is None}
    most = MOST_RECURSION * (3 if is_fixed(function.__module__) else 1)
    if sum(getattr(frame.first_argument, "_kind", None) is receiver for frame in callers) >= most:
        unsupported(f"{function.__qualname__} calling itself so deeply")
    names = [each.arg for each in (*node.args.posonlyargs, *node.args.args)]
    defaults = dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
    defaults |= function.__kwdefaults__ or {}
    for default in defaults.values():
        walk.constants.watch(default)
    frame = Frame(function, walk.path(function.__code__), local_names(node), closure=closure)
    return _inline(node, frame, {name: Const(value) for name, value in defaults.items()}, arguments, keywords)


def _inline(node: Any, frame: Frame, defaults: Keywords, arguments: Sequence[Value], keywords: Keywords) -> Value:
    bound = _bind(node.args, defaults, arguments, keywords)
    frame.first_argument = arguments[0] if arguments else None

    def run(on_yield: Any = None) -> Value:
        frame.returns, frame.on_yield = Join(), on_yield
        walk.variables.update({(frame, name): value for name, value in bound.items()})
        with walk.inside(frame):
            frame.returns.follow(lambda: run_body(node, frame))
        result = frame.returns.enter()
        walk.forget(frame)
        return result

    return Generator(run, walk.loop_depth) if is_generator(node) else run()


def _bind(
    declared: ast.arguments, defaults: Keywords, arguments: Sequence[Value], keywords: Keywords
) -> dict[str, Value]:
    positional = [each.arg for each in (*declared.posonlyargs, *declared.args)]
    by_name = [each.arg for each in (*declared.args, *declared.kwonlyargs)]
    bound = dict(zip(positional, arguments, strict=False))
    extra, unknown = (
        arguments[len(positional) :],
        {name: value for name, value in keywords.items() if name not in by_name},
    )
    is_twice = bound.keys() & (keywords.keys() - unknown.keys())
    bound = dict(defaults) | bound | {name: keywords[name] for name in keywords.keys() - unknown.keys()}
    is_short = any(name not in bound for name in (*positional, *by_name))
    if is_twice or is_short or (extra and not declared.vararg) or (unknown and not declared.kwarg):
        unsupported("a call with arguments that cannot be compiled")
    if declared.vararg:
        bound[declared.vararg.arg] = Record(tuple(extra))
    if declared.kwarg:
        bound[declared.kwarg.arg] = new_dict([(Const(name), value) for name, value in unknown.items()])
    return bound


walk.call = call_value
