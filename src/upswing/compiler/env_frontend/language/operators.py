"""Python's operators, by the classes of their operands."""

import operator
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, KeysView, Sequence, ValuesView
from functools import partial
from typing import Any

import numpy as np

from upswing.compiler.env_frontend.data import arrays, containers
from upswing.compiler.env_frontend.data.array_protocol import as_object_array
from upswing.compiler.env_frontend.data.containers import is_sequence
from upswing.compiler.env_frontend.data.scalars import as_number, in_python, is_nonzero
from upswing.compiler.env_frontend.data.texts import as_token, text_from
from upswing.compiler.env_frontend.emit.cells import same_token
from upswing.compiler.env_frontend.emit.flow import each, each_of
from upswing.compiler.env_frontend.emit.ir import Bit, code, equal, negated, unsupported
from upswing.compiler.env_frontend.emit.rules import call, is_unknown_text, primitive, rule, written_as
from upswing.compiler.env_frontend.emit.values import Const, Foreign, Literal, Ref, Union, Value, boolean, is_none
from upswing.compiler.env_frontend.language.fields import class_of, is_stand_in, method_of, refuse_use
from upswing.compiler.env_frontend.state.kinds import TEXT
from upswing.compiler.env_frontend.state.objects import CONTAINERS, DICTS, SETS, is_immutable, is_plain

ARITHMETIC: dict[str, Any] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "floordiv": np.floor_divide},
    **{"mod": np.remainder, "pow": np.power, "lshift": np.left_shift, "rshift": np.right_shift, "matmul": np.matmul},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
}
OTHERS: dict[str, Any] = {
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater},
    **{"ge": np.greater_equal, "neg": np.negative, "pos": np.positive, "invert": np.invert, "abs": np.absolute},
}
SIGNS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "eq": "==", "ne": "!="}
SIGNS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}
MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}


def truth(value: Value) -> Bit:
    result = call(bool, value)
    return result.value if isinstance(result, Const) else result.reg


def _operator(name: str) -> Any:
    return getattr(operator, f"__{name}__")


def _binary(name: str, ufunc: Any, a: Value, b: Value) -> Value:
    a, b = as_object_array(a), as_object_array(b)
    if issubclass(a.cls, np.number | np.bool_) and is_plain(b.cls) and not hasattr(b.cls, "__len__"):
        a = call(np.ndarray.item, a)  # As NumPy does before it asks the other.
    if name == "ne" and not method_of(a, "__ne__") and (method_of(a, "__eq__") or method_of(b, "__eq__")):
        return _differ(a, b)
    ways = [(method_of(a, f"__{name}__"), a, b)]
    if not issubclass(a.cls, np.ndarray | np.number | np.bool_) and (a.cls is not b.cls or name in MIRRORED):
        goes_first = a.cls is not b.cls and issubclass(b.cls, a.cls)
        mirror = f"__{MIRRORED.get(name, f'r{name}')}__"
        goes_first &= name in MIRRORED or method_of(b, mirror) is not method_of(a, mirror)
        ways.insert(0 if goes_first else 1, (method_of(b, mirror), b, a))
    return _first_answer([way for way in ways if way[0]], lambda: _built_in(name, ufunc, a, b))


def _equality(name: str, a: Value, b: Value) -> Value:
    """Tokens are compared without a case for each pair of them."""
    if (bit := same_token(a, b)) is not None:
        return boolean(bit if name == "eq" else negated(bit))
    if isinstance(a, Union) or isinstance(b, Union):
        return each_of([a, b], partial(call, _operator(name)))
    return _binary(name, OTHERS[name], a, b)


def _unary(name: str, ufunc: Any, operand: Value) -> Value:
    method = method_of(operand, f"__{name}__")
    return call(method, operand) if method else _on_numbers(name, ufunc, operand) or refuse_use(operand)


def _first_answer(calls: Sequence[tuple[Any, Value, Value]], otherwise: Callable[[], Value]) -> Value:
    """Of the first method that does not give `NotImplemented`."""

    def checked(answer: Value) -> Value:
        is_passed_on = isinstance(answer, Const) and answer.value is NotImplemented
        return _first_answer(calls[1:], otherwise) if is_passed_on else answer

    return each(call(*calls[0]), checked) if calls else otherwise()


def _differ(a: Value, b: Value) -> Value:
    return boolean(negated(truth(call(operator.eq, a, b))))


def _on_numbers(name: str, ufunc: Any, *operands: Value) -> Value | None:
    given = [None if operand.cls is np.ndarray else as_number(operand) for operand in operands]
    if all(number and number.cls in (bool, int, float) for number in given):
        return in_python(ufunc.__name__, *given)
    others = [operand for number, operand in zip(given, operands, strict=True) if not number]
    is_numeric = all(is_sequence(other) or other.cls is np.ndarray for other in others)
    is_repeating = name == "mul" and any(given) and any(map(is_sequence, others))
    has_numpy = any(issubclass(operand.cls, np.ndarray | np.generic) for operand in operands)
    return call(ufunc, *operands) if is_numeric and has_numpy and not is_repeating else None


def _built_in(name: str, ufunc: Any, a: Value, b: Value) -> Value:
    if result := _on_numbers(name, ufunc, a, b):
        return result
    code.guard(a.cls is not int or b.cls is not int, "a whole number past 64 bits")
    if result := _on_texts(name, a, b):
        return result
    for operand in (a, b):
        if operand.cls is Foreign or is_stand_in(operand.cls) or is_unknown_text(operand):
            refuse_use(operand)
    if name == "ne" and np.ndarray not in (a.cls, b.cls):
        return _differ(a, b)
    if result := _on_containers(name, a, b):
        return result
    if name == "eq" and _equals_only_itself(a, b) and _equals_only_itself(b, a):
        is_numpys = any(as_number(one) and issubclass(one.cls, np.generic) for one in (a, b))
        return Const(np.False_) if is_numpys and any(issubclass(one.cls, str | bytes) for one in (a, b)) else _is(a, b)
    return unsupported(f"`{SIGNS.get(name, name)}` between {class_of(a).__name__} and {class_of(b).__name__}")


def _on_texts(name: str, a: Value, b: Value) -> Value | None:
    is_first, is_second = (issubclass(class_of(operand), str) for operand in (a, b))
    if is_first and name in ("add", "mod", "mul"):
        return text_from(_operator(name), a, b)
    if name == "ne" and (is_first or is_second) and np.ndarray not in (a.cls, b.cls):
        return _differ(a, b)
    if name == "eq" and is_first and is_second:
        return call(str.__eq__, a, b)
    if name in MIRRORED and (tokens := [as_token(a), as_token(b)]) != [a, b]:
        return call(_operator(name), *tokens)
    return Const(False) if name == "eq" and (is_first or is_second) and (is_none(a) or is_none(b)) else None


def _equals_only_itself(value: Value, other: Value) -> bool:
    """As far as `other` goes, and once their classes' own methods have passed."""
    if value.cls is np.ndarray or class_of(value) is ValuesView:
        return False
    if value.cls.__eq__ is object.__eq__ or method_of(value, "__eq__"):
        return True
    if isinstance(value, Const) and callable(value.value) and is_immutable(value.value):
        return True
    is_ordinary = as_number(value) or issubclass(value.cls, str | bytes | tuple | range) or value.cls in CONTAINERS
    return bool(is_ordinary or is_none(value)) and value.cls is not other.cls


def _on_containers(name: str, a: Value, b: Value) -> Value | None:
    a, b = (call(set, each) if class_of(each) is KeysView else each for each in (a, b))
    first, second = (tuple if issubclass(each.cls, tuple) else each.cls for each in (a, b))
    if first is second and first in (tuple, list, deque) and name in MIRRORED:
        return call(_compare_items, a, b, Const(_operator(name)))
    if first is second and first in (tuple, list) and name == "add":
        return call(_joined, a, b)
    if name == "mul" and {first, second} & {tuple, list}:
        return call(_repeated, *((a, b) if first in (tuple, list) else (b, a)))
    if (first in SETS and second in SETS) or first is second is Counter:
        return call(getattr(first, f"__{name}__"), a, b)
    if first in DICTS and second in DICTS and name in ("or", "eq"):
        return call(_merged if name == "or" else _equal_dicts, a, b)
    return None


def _in_place(name: str, ufunc: Any, target: Value, other: Value) -> Value:
    special = f"__i{name}__"
    if target.cls is np.ndarray and name != "matmul":
        return call(ufunc, target, other, out=target)
    if target.cls in (list, deque) and name == "add":
        call(target.cls.extend, target, other)
        return target
    if target.cls in DICTS and target.cls is not Counter and name == "or":
        call(target.cls.update, target, other)
        return target
    ways = [(getattr(target.cls, special), target, other)] if hasattr(target.cls, special) else []
    return _first_answer(ways, partial(call, _operator(name), target, other))


for _name, _ufunc in (ARITHMETIC | OTHERS).items():
    rule(_operator(_name))(partial(_unary if _ufunc.nin == 1 else _binary, _name, _ufunc))
for _name, _ufunc in ARITHMETIC.items():
    rule(_operator(f"i{_name}"))(partial(_in_place, _name, _ufunc))
for _name in ("eq", "ne"):
    rule(_operator(_name), splits=0)(partial(_equality, _name))
rule(abs)(partial(_unary, "abs", np.absolute))
written_as(pow)(lambda base, exp, mod=None: base**exp if mod is None else base**exp % mod)


@rule(operator.is_)
def _is(a: Value, b: Value) -> Value:
    if is_unknown_text(a) or is_unknown_text(b):
        return Const(False) if is_none(a) or is_none(b) else unsupported(f"using {TEXT}")
    if isinstance(a, Const) and isinstance(b, Const):
        are_copies = a.cls is b.cls and a.sources and b.sources and a.sources != b.sources and not is_immutable(a.value)
        code.guard(not (a.cls is b.cls is Foreign or are_copies), f"`is` between two of {class_of(a).__name__}")
        return Const(a.value is b.value)
    if a is b or a.cls is not b.cls:
        return Const(a is b)
    if a.cls in (bool, np.bool_):
        return boolean(truth(call(operator.eq, a, b)))
    if isinstance(a, Ref) and isinstance(b, Ref):
        return boolean(equal(a.address, b.address))
    if any(isinstance(each, Literal) or (isinstance(each, Ref) and each.kind.sources is None) for each in (a, b)):
        return Const(False)  # The other is a constant, or was made elsewhere.
    return unsupported(f"`is` between two of {a.cls.__name__}")


@rule(bool, operator.truth)
def _bool(value: Value) -> Value:
    if method := method_of(value, "__bool__"):
        return call(bool, call(method, value))
    if number := as_number(value):
        return boolean(is_nonzero(number))
    if value.cls is np.ndarray:
        array = arrays.as_array(value)
        code.guard(equal(array.size, 1), "an array as a condition")
        return boolean(is_nonzero(arrays.entry(array, [])))
    if hasattr(cls := class_of(value), "__len__") and not is_stand_in(cls):
        return call(bool, call(len, value))
    return refuse_use(value) if hasattr(cls, "__bool__") or is_stand_in(cls) else Const(True)


# Containers, in plain Python


@primitive(splits=0)
def are_alike(a: Value, b: Value) -> Value:
    """As a container compares its items. It asks first whether they are one object, which decides for two NaNs."""
    if all(any(issubclass(one.cls, float | np.floating) for one in getattr(side, "kinds", [side])) for side in (a, b)):
        call(_refuse_two_nans, a, b)
    return call(bool, call(operator.eq, a, b))


def _refuse_two_nans(a: Any, b: Any) -> None:
    assert not (isinstance(a, float | np.floating) and isinstance(b, float | np.floating) and a != a and b != b)


def _compare_items(a: Any, b: Any, holds: Any) -> Any:
    if holds is operator.eq and len(a) != len(b):
        return False
    for one, other in zip(a, b, strict=False):
        if not are_alike(one, other):
            return holds is not operator.eq and holds(one, other)
    return holds(len(a), len(b))


def _equal_dicts(a: Any, b: Any) -> bool:
    if isinstance(a, OrderedDict) and isinstance(b, OrderedDict):
        return list(a.items()) == list(b.items())
    return len(a) == len(b) and all(key in b and are_alike(b[key], value) for key, value in a.items())


def _merged(a: Any, b: Any) -> Any:
    assert type(b) in (dict, type(a)) and type(a) is not Counter
    made = a.copy()
    made.update(b)
    return made


def _joined(a: Any, b: Any) -> Any:
    return [*a, *b] if isinstance(a, list) else (*a, *b)


def _repeated(sequence: Any, times: int) -> Any:
    items = [item for _ in range(times) for item in sequence]
    return items if isinstance(sequence, list) else containers.sealed(items)
