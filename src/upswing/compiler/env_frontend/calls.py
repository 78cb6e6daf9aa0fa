"""Calls: a constant worked out, a rule applied, or a function's source compiled in place."""

import ast
import functools
import linecache
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from upswing.compiler.env_frontend import cells, effects, objects
from upswing.compiler.env_frontend.attributes import (
    as_object_array,
    class_of,
    is_fixed,
    is_object,
    method_of,
    outside,
    refuse_use,
)
from upswing.compiler.env_frontend.containers import known_items
from upswing.compiler.env_frontend.dicts import new_dict
from upswing.compiler.env_frontend.flow import Join, each, each_of
from upswing.compiler.env_frontend.folding import fold, is_pure
from upswing.compiler.env_frontend.interpreter import run_body
from upswing.compiler.env_frontend.ir import UnreachableError, unsupported
from upswing.compiler.env_frontend.kinds import CannotCompileError
from upswing.compiler.env_frontend.object_arrays import JOINS, ObjectArray
from upswing.compiler.env_frontend.rules import FAMILIES, RULES, WRITTEN, call
from upswing.compiler.env_frontend.source import definition_of, is_generator, local_names
from upswing.compiler.env_frontend.values import Closure, Const, Foreign, Generator, Record, Union, Value
from upswing.compiler.env_frontend.walk import Frame, walk

Keywords = Mapping[str, Value]
MOST_RECURSION = 12  # Of calls that are written out. `recursion` sees to those whose depth varies.
PLAIN_MODULES = {  # Those of the standard library whose Python is compiled as a user's is.
    *("abc", "builtins", "collections", "_collections_abc", "colorsys", "contextlib", "enum", "functools"),
    *("logging", "random", "statistics", "types", "typing"),
}


def call_value(function: Value, arguments: Sequence[Value], keywords: Keywords) -> Value:
    if isinstance(function, Union):
        return each(function, lambda one: call_value(one, arguments, keywords))
    function = cells.as_record(function)
    if isinstance(function, Record) and function.cls is MethodType:
        return call_value(function.items[0], [function.items[1], *arguments], keywords)
    if isinstance(function, Closure):
        frame = Frame(function.frame.function, walk.path(id(function.node)), local_names(function.node), function.frame)
        return _inline(function.node, frame, _bind(function.node, function.defaults, arguments, keywords), arguments)
    if is_object(function) and function.cls is FunctionType:
        return _call_source(function.kind.function, arguments, keywords, closure=function)
    if isinstance(function, Const) and function.cls is not Foreign:
        return _attempt(lambda: _call_constant(function.value, arguments, keywords), function.value, arguments)
    return call(_call_method(function) or refuse_use(function), function, *arguments, **keywords)


def _call_method(instance: Value) -> Any:
    built_in = next((cls.__call__ for cls in (type, functools.partial) if issubclass(instance.cls, cls)), None)
    return method_of(instance, "__call__") or built_in


def _attempt(compile_call: Callable[[], Value], function: Any, arguments: Sequence[Value]) -> Value:
    try:
        return compile_call()
    except (UnreachableError, CannotCompileError):
        raise
    except Exception as error:  # No rule covers these arguments, or Python raises for them too.
        walk.note(error)
        classes = " and ".join(class_of(each).__name__ for each in arguments if not isinstance(each, Union))
        unsupported(f"this use of {name_of(function)}" + (f" on {classes}" if classes else ""))


def _call_constant(function: Any, arguments: Sequence[Value], keywords: Keywords) -> Value:
    owner = function.__self__ if isinstance(function, BuiltinFunctionType) else None
    if not isinstance(owner, ModuleType | type | np.ufunc | None):
        return call(getattr(type(owner), function.__name__), Const(owner), *arguments, **keywords)
    can_fold = is_pure(function)
    if can_fold and (folded := fold(function, arguments, keywords)):
        return folded
    if arguments and getattr(arguments[0], "cls", None) in objects.GENERATORS:
        effects.note("drawing a random number")
    if arguments and (heir := _heir_to(function, arguments[0])):
        named = new_dict([(Const(name), value) for name, value in keywords.items()])
        parts = Const(function), Const((heir.cls,)), Record(tuple(arguments)), named
        return call(heir.cls.__array_function__, heir, *parts)
    for key in _keys_of(function):
        if key in RULES:
            return _apply(function, key, arguments, keywords)
        if key in WRITTEN:
            return _call_written(function, key, arguments, keywords)
    if can_fold and any(isinstance(each, Union) for each in arguments):
        return each_of(arguments, lambda *split: call(function, *split, **keywords))
    if apply := _family_of(function):
        return apply(function, *arguments, **keywords)
    if isinstance(function, FunctionType) and not _is_of_library(function):
        return _call_source(function, arguments, keywords)
    if method := _call_method(Const(function)):
        return call(method, Const(function), *arguments, **keywords)
    return unsupported(f"a call of {name_of(function)}")


def _heir_to(function: Any, first: Value) -> Value | None:
    """The argument, or its first item, if that takes over this function of NumPy's."""
    if type(function) is not type(np.sum) and function is not np.array and function is not np.asarray:
        return None
    first = (known_items(first) or [first])[0] if function in JOINS and not isinstance(first, Union) else first
    is_heir = not isinstance(first, Union) and method_of(first := as_object_array(first), "__array_function__")
    return first if is_heir and (type(function) is type(np.sum) or first.cls is ObjectArray) else None


def _keys_of(function: Any) -> list[Hashable]:
    """Under which its rule may be."""
    if isinstance(function, np.ufunc):
        return [function, np.ufunc]
    is_wrapper = type(function) is FunctionType and function.__code__.co_qualname != function.__qualname__
    return [*([function] if isinstance(function, Hashable) else []), *([] if is_wrapper else [_path_of(function)])]


def _family_of(function: Any) -> Any:
    if isinstance(function, FunctionType):
        return FAMILIES.get(function.__code__.co_qualname)
    return FAMILIES.get(type(function)) or FAMILIES.get(_path_of(type(function)))


def _path_of(function: Any) -> str:
    return f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', '')}"


def _is_of_library(function: Any) -> bool:
    """Whether its source would lead only deeper into what cannot be compiled."""
    packages = {str(name).partition(".")[0] for name in (function.__module__, function.__globals__.get("__name__"))}
    return any(each in objects.LIBRARIES or each in sys.stdlib_module_names for each in packages - PLAIN_MODULES)


def name_of(function: Any) -> str:
    """As a user would write it."""
    named = function if hasattr(function, "__name__") else type(function)
    package = str(getattr(named, "__module__", None) or "builtins").partition("._")[0]
    name = getattr(named, "__qualname__", named.__name__).rpartition("<locals>.")[2]
    if "." in name and not name.startswith("_"):
        return str(name)
    is_bare = package in ("builtins", "__main__", "io", "_io") or package.startswith("upswing.")
    return named.__name__ if is_bare else f"{package.lstrip('_').replace('posix', 'os')}.{named.__name__}"


def _apply(function: Any, key: Hashable, arguments: Sequence[Value], keywords: Keywords) -> Value:
    """The rule, for each kind of the arguments that it wants split. Some of those kinds may be constants."""
    apply, splits = RULES[key]
    given, number = [*arguments, *keywords.values()], len(arguments)
    may_fold = any(isinstance(each, Union) for each in given[:splits]) and is_pure(function)

    def case(*split: Value) -> Value:
        parts = [*split, *given[len(split) :]]
        own, named = parts[:number], dict(zip(keywords, parts[number:], strict=True))
        if may_fold and (folded := fold(function, own, named)):
            return folded
        own = [Const(function), *own] if key is np.ufunc else own
        return _attempt(lambda: apply(*own, **named), function, parts)

    return each_of(given[:splits], case)


def _call_written(function: Any, key: Hashable, arguments: Sequence[Value], keywords: Keywords) -> Value:
    """Once for each kind of an argument that may be an array, so that its axes and its dtype are known."""
    union = next((one for one in arguments if any(kind.cls is np.ndarray for kind in getattr(one, "kinds", ()))), None)
    if union and "numpy" in str(getattr(function, "__objclass__", function).__module__):
        return each(union, lambda one: call(function, *(one if old is union else old for old in arguments), **keywords))
    return _call_source(WRITTEN[key], arguments, keywords, shown=function)


def _call_source(
    function: Any, arguments: Sequence[Value], keywords: Keywords, *, closure: Value = None, shown: Any = None
) -> Value:
    """`closure` is the function's place in the heap. `shown` is the one that it is written for."""
    if not is_fixed(function.__globals__.get("__name__")):  # A notebook's autoreload changes a function in place.
        outside((id(function), "__code__"), lambda: function.__code__)
    if (node := definition_of(function)) is None:
        has_file = linecache.getline(function.__code__.co_filename, 1)
        why = "has been edited since it was loaded" if has_file else "is in no file"
        unsupported(f"a call of {function.__qualname__}, whose source {why}")
    receiver = getattr(arguments[0], "_kind", None) if arguments else None
    callers = {frame for frame in walk.frames if frame.function is function and frame.outer is None}
    depth = sum(getattr(frame.first_argument, "_kind", None) is receiver for frame in callers)
    if depth >= MOST_RECURSION:
        unsupported(f"{name_of(shown or function)} calling itself over {depth} deep")
    bound = _bind(node, _defaults_of(function, node.args), arguments, keywords, shown or function)
    frame = Frame(function, walk.path(function.__code__), local_names(node), closure=closure)
    frame.shown = name_of(shown) if shown else ""
    return _inline(node, frame, bound, arguments)


def _defaults_of(function: Any, declared: ast.arguments) -> dict[str, Value]:
    names = [each.arg for each in (*declared.posonlyargs, *declared.args)]
    defaults = dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
    defaults |= function.__kwdefaults__ or {}
    for default in defaults.values():
        walk.constants.watch(default)
    return {name: Const(value) for name, value in defaults.items()}


def _inline(node: Any, frame: Frame, bound: Keywords, arguments: Sequence[Value]) -> Value:
    frame.first_argument = arguments[0] if arguments else None

    def run(on_yield: Any = None) -> Value:
        frame.returns, frame.on_yield = Join(), on_yield
        walk.variables.update({(frame, name): value for name, value in bound.items()})
        with walk.inside(frame):
            frame.returns.follow(lambda: run_body(node, frame))
        result = frame.returns.enter()
        walk.forget(frame)
        return result

    return Generator(run) if is_generator(node) else run()


def _bind(node: Any, defaults: Keywords, arguments: Sequence[Value], keywords: Keywords, shown: Any = None) -> Keywords:
    declared = node.args
    positional = [each.arg for each in (*declared.posonlyargs, *declared.args)]
    by_name = [each.arg for each in (*declared.args, *declared.kwonlyargs)]
    bound, extra = dict(zip(positional, arguments, strict=False)), arguments[len(positional) :]
    named = {name: value for name, value in keywords.items() if name in by_name}
    others = [(Const(name), value) for name, value in keywords.items() if name not in by_name]
    is_twice, bound = bound.keys() & named.keys(), {**defaults, **bound, **named}
    if others and not declared.kwarg:
        unsupported(f"the argument {others[0][0].value} of {name_of(shown) if shown else 'a function'}")
    if is_twice or not bound.keys() >= {*positional, *by_name} or (extra and not declared.vararg):
        unsupported(f"these arguments of {name_of(shown) if shown else 'a function'}")
    if declared.vararg:
        bound[declared.vararg.arg] = Record(tuple(extra))
    if declared.kwarg:
        bound[declared.kwarg.arg] = new_dict(others)
    return bound


walk.call = call_value
