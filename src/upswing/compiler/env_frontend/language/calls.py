"""Calls: a constant worked out, a rule applied, or a function's source compiled in place."""

import linecache
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from upswing.compiler.env_frontend.data.array_protocol import take_over
from upswing.compiler.env_frontend.data.dicts import new_dict
from upswing.compiler.env_frontend.emit import cells
from upswing.compiler.env_frontend.emit.flow import Join, each, each_of
from upswing.compiler.env_frontend.emit.ir import UnreachableError, unsupported
from upswing.compiler.env_frontend.emit.rules import RULES, WRITTEN, call
from upswing.compiler.env_frontend.emit.values import Closure, Const, Foreign, Generator, Record, Union, Value
from upswing.compiler.env_frontend.emit.walk import Frame, walk
from upswing.compiler.env_frontend.language import effects
from upswing.compiler.env_frontend.language.callees import Callee
from upswing.compiler.env_frontend.language.fields import (
    class_of,
    is_fixed,
    method_of,
    outside,
    read_field,
    refuse_use,
)
from upswing.compiler.env_frontend.language.folding import fold
from upswing.compiler.env_frontend.language.interpreter import run_body
from upswing.compiler.env_frontend.language.source import definition_of, is_generator, local_names
from upswing.compiler.env_frontend.state import objects
from upswing.compiler.env_frontend.state.kinds import CannotCompileError

Keywords = Mapping[str, Value]
MOST_RECURSION = 12  # Of calls that are written out. `recursion` sees to those whose depth varies.


def call_value(function: Value, arguments: Sequence[Value], keywords: Keywords) -> Value:
    if isinstance(function, Const) and function.cls is not MethodType and function.cls is not Foreign:
        callee = Callee.of(function.value)
        return _attempt(partial(_call_constant, callee, arguments, keywords), callee, arguments)
    if isinstance(function, Union):
        return each(function, lambda one: call_value(one, arguments, keywords))
    if function.cls is MethodType:
        plain, instance = cells.as_record(function).items
        return call_value(plain, [instance, *arguments], keywords)
    if isinstance(function, Closure):
        frame = Frame(function.frame.function, walk.path(id(function.node)), local_names(function.node), function.frame)
        bound = _bind(function.node, function.defaults, arguments, keywords, "an inner function")
        return _inline(function.node, frame, bound, arguments)
    if function.cls is FunctionType:
        return _call_source(Callee.of(function.kind.function), arguments, keywords, closure=function)
    return call(_call_method(function) or refuse_use(function), function, *arguments, **keywords)


def _call_method(instance: Value) -> Any:
    built_in = next((cls.__call__ for cls in (type, partial) if issubclass(instance.cls, cls)), None)
    return method_of(instance, "__call__") or built_in


def _attempt(compile_call: Callable[[], Value], callee: Callee, arguments: Sequence[Value]) -> Value:
    try:
        return compile_call()
    except (UnreachableError, CannotCompileError):
        raise
    except Exception as error:  # No rule covers these arguments, or Python raises for them too.
        walk.note(error)
        if callee.name.startswith("_"):  # A user knows only the function that this is a part of.
            unsupported(walk.unhandled())
        classes = " and ".join(class_of(each).__name__ for each in arguments if not isinstance(each, Union))
        unsupported(f"this use of {callee.name}" + (f" on {classes}" if classes else ""))


def _call_constant(callee: Callee, arguments: Sequence[Value], keywords: Keywords) -> Value:
    function = callee.function
    if callee.owner is not None:
        return call(getattr(type(callee.owner), function.__name__), Const(callee.owner), *arguments, **keywords)
    if callee.is_pure and (folded := fold(function, arguments, keywords)):
        return folded
    if effects.is_watching() and arguments and getattr(arguments[0], "cls", None) in objects.GENERATORS:
        effects.note("drawing a random number")
    if callee.can_be_taken_over and arguments and (result := take_over(function, arguments, keywords)):
        return result
    if callee.key in RULES:
        return _apply(callee, arguments, keywords)
    if union := next((one for one in arguments if isinstance(one, Union) and _is_worth_splitting(one, callee)), None):
        return each(union, lambda one: call(function, *(one if old is union else old for old in arguments), **keywords))
    if callee.key in WRITTEN:
        return _call_source(callee, arguments, keywords)
    if callee.family:
        return callee.family(function, *arguments, **keywords)
    if callee.is_worth_reading:
        return _call_source(callee, arguments, keywords)
    if method := _call_method(Const(function)):
        return call(method, Const(function), *arguments, **keywords)
    return unsupported(f"a call of {callee.name}")


def _is_worth_splitting(argument: Union, callee: Callee) -> bool:
    """What is written for NumPy must know an array's axes and dtype. What has no rule may yet be worked out now."""
    if callee.key is None:
        return callee.is_pure
    return callee.is_numpys and any(kind.cls is np.ndarray for kind in argument.kinds)


def _apply(callee: Callee, arguments: Sequence[Value], keywords: Keywords) -> Value:
    """The rule, for each kind of the arguments that it wants split. Some of those kinds may be constants."""
    apply, splits = RULES[callee.key]
    apply = partial(apply, Const(callee.function)) if callee.key is np.ufunc else apply
    given, number = [*arguments, *keywords.values()], len(arguments)
    if Union not in map(type, given[:splits]):
        return apply(*arguments, **keywords)

    def case(*split: Value) -> Value:
        parts = [*split, *given[len(split) :]]
        own, named = parts[:number], dict(zip(keywords, parts[number:], strict=True))
        folded = callee.is_pure and fold(callee.function, own, named)
        return folded or _attempt(partial(apply, *own, **named), callee, parts)

    return each_of(given[:splits], case)


def _call_source(callee: Callee, arguments: Sequence[Value], keywords: Keywords, closure: Value = None) -> Value:
    """`closure` is the function's place in the heap, if each env has its own."""
    function = WRITTEN.get(callee.key, callee.function)
    if not is_fixed(function.__globals__.get("__name__")):  # A notebook's autoreload changes a function in place.
        outside((id(function), "__code__"), lambda: function.__code__)
    if (node := definition_of(function)) is None:
        has_file = linecache.getline(function.__code__.co_filename, 1)
        why = "has been edited since it was loaded" if has_file else "is in no file: put it in one"
        unsupported(f"a call of {function.__qualname__}, whose source {why}")
    receiver = getattr(arguments[0], "_kind", None) if arguments else None
    callers = {frame for frame in walk.frames if frame.function is function and frame.outer is None}
    if sum(getattr(frame.first_argument, "_kind", None) is receiver for frame in callers) >= MOST_RECURSION:
        unsupported(f"{callee.name} calling itself over {MOST_RECURSION} deep")
    defaults = {name: _default(name, value, closure) for name, value in objects.defaults_of(function).items()}
    bound = _bind(node, defaults, arguments, keywords, callee.name)
    frame = Frame(function, walk.path(function.__code__), local_names(node), closure=closure)
    frame.shown = "" if function is callee.function else callee.name
    return _inline(node, frame, bound, arguments)


def _default(name: str, value: Any, closure: Value) -> Value:
    """Functions that are made from one source may differ in these, as `lambda k=k:` does in a loop."""
    if closure:
        return read_field(closure, name + objects.DEFAULT)
    walk.constants.watch(value)
    return Const(value)


def _inline(node: Any, frame: Frame, bound: Keywords, arguments: Sequence[Value]) -> Value:
    frame.first_argument = arguments[0] if arguments else None
    walk.variables.update({(frame, name): value for name, value in bound.items()})

    def run(on_yield: Any = None) -> Value:
        frame.returns, frame.on_yield = Join(), on_yield
        with walk.inside(frame):
            frame.returns.follow(lambda: run_body(node, frame))
        result = frame.returns.enter()
        walk.forget(frame)
        return result

    return Generator(run, uses_only_variables=True) if is_generator(node) else run()


def _bind(node: Any, defaults: Keywords, arguments: Sequence[Value], keywords: Keywords, shown: str) -> Keywords:
    declared = node.args
    positional = [each.arg for each in (*declared.posonlyargs, *declared.args)]
    by_name = [each.arg for each in (*declared.args, *declared.kwonlyargs)]
    bound, extra = dict(zip(positional, arguments, strict=False)), arguments[len(positional) :]
    named = {name: value for name, value in keywords.items() if name in by_name}
    others = [(Const(name), value) for name, value in keywords.items() if name not in by_name]
    is_twice, bound = bound.keys() & named.keys(), {**defaults, **bound, **named}
    if others and not declared.kwarg:
        unsupported(f"the argument {others[0][0].value} of {shown}")
    if is_twice or not bound.keys() >= {*positional, *by_name} or (extra and not declared.vararg):
        unsupported(f"these arguments of {shown}")
    if declared.vararg:
        bound[declared.vararg.arg] = Record(tuple(extra))
    if declared.kwarg:
        bound[declared.kwarg.arg] = new_dict(others)
    return bound


walk.call = call_value
