"""Python's operators, by the classes of their operands."""

import dataclasses
import operator
from collections import deque
from functools import partial
from types import MethodType
from typing import Any

import numpy as np

from upswing.compiler.env_frontend import arrays, containers, dicts, frames
from upswing.compiler.env_frontend.cells import as_record
from upswing.compiler.env_frontend.containers import is_sequence, length
from upswing.compiler.env_frontend.flow import each
from upswing.compiler.env_frontend.ir import Bit, code, equal, less, negated, unsupported
from upswing.compiler.env_frontend.kinds import TEXT
from upswing.compiler.env_frontend.objects import DICTS, SETS, is_frame, is_plain
from upswing.compiler.env_frontend.rules import call, is_unknown_text, rule, text_from
from upswing.compiler.env_frontend.scalars import as_number, in_python, is_nonzero
from upswing.compiler.env_frontend.values import (
    Array,
    Const,
    Foreign,
    Generator,
    Literal,
    Number,
    Ref,
    Value,
    boolean,
    integer,
    is_none,
)
from upswing.compiler.env_frontend.walk import walk

ARITHMETIC: dict[str, Any] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "floordiv": np.floor_divide},
    **{"mod": np.remainder, "pow": np.power, "lshift": np.left_shift, "rshift": np.right_shift, "matmul": np.matmul},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
}
OTHERS: dict[str, Any] = {
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater},
    **{"ge": np.greater_equal, "neg": np.negative, "pos": np.positive, "invert": np.invert, "abs": np.absolute},
}
MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}
ON_SETS = {"or": set.union, "and": set.intersection, "sub": set.difference, "le": set.issubset}


def truth(value: Value) -> Bit:
    result = call(bool, value)
    return result.value if isinstance(result, Const) else result.reg


def method_of(value: Value, name: str) -> Any:
    """The special method that a class of the user's has, or None."""
    found = getattr(value.cls, name, None) if is_plain(value.cls) else None
    return found if hasattr(found, "__code__") else None


def _require_known(*values: Value) -> None:
    for value in values:
        if is_unknown_text(value):
            unsupported(f"using {TEXT}")
        if value.cls is Foreign:
            unsupported(f"using a {value.value.cls.__name__}")


def _apply(name: str, ufunc: Any, *operands: Value) -> Value:
    numbers = [None if operand.cls is np.ndarray else as_number(operand) for operand in operands]
    if all(numbers) and all(number.cls in (bool, int, float) for number in numbers):
        return in_python(ufunc.__name__, *numbers)
    is_numeric = all(
        number or is_sequence(each) or each.cls is np.ndarray for number, each in zip(numbers, operands, strict=True)
    )
    is_repeating = name == "mul" and any(map(is_sequence, operands)) and any(numbers)
    if is_numeric and not is_repeating and any(issubclass(each.cls, np.ndarray | np.generic) for each in operands):
        return call(ufunc, *operands)
    a, b = operands[0], operands[-1]
    if name in ("add", "mod") and (a.cls is str or is_unknown_text(a)):
        return text_from(getattr(operator, name), a, b)
    _require_known(*operands)
    if name == "ne" and not method_of(a, "__ne__") and np.ndarray not in (a.cls, b.cls):
        return boolean(negated(truth(call(operator.eq, a, b))))
    if name == "eq" and a.cls is b.cls and dataclasses.is_dataclass(a.cls) and _is_generated(a.cls.__eq__):
        return call(_equal_fields, a, b, Const(tuple(each.name for each in dataclasses.fields(a.cls) if each.compare)))
    if method := method_of(a, f"__{name}__"):
        return _answer(call(method, *operands))
    if method := method_of(b, f"__{MIRRORED.get(name, f'r{name}')}__"):
        return _answer(call(method, b, a))
    return _on_containers(name, a, b)


def _is_generated(method: Any) -> bool:
    return hasattr(method, "__code__") and method.__code__.co_filename.startswith("<")


def _answer(result: Value) -> Value:
    def checked(one: Value) -> Value:
        return unsupported("NotImplemented") if isinstance(one, Const) and one.value is NotImplemented else one

    return each(result, checked)


def _on_containers(name: str, a: Value, b: Value) -> Value:
    are_alike = is_sequence(a) and (a.cls is b.cls or (issubclass(a.cls, tuple) and issubclass(b.cls, tuple)))
    if are_alike and name in MIRRORED:
        return call(_compare_items, a, b, Const(getattr(operator, name)))
    if are_alike and name == "add":
        return call(_joined, a, b)
    if name == "mul" and (is_sequence(a) or is_sequence(b)):
        return call(_repeated, *((a, b) if is_sequence(a) else (b, a)))
    if a.cls in SETS and b.cls in SETS and (name in ON_SETS or name == "eq"):
        return call(_equal_sets if name == "eq" else ON_SETS[name], a, b)
    if a.cls in DICTS and b.cls in DICTS and name in ("or", "eq"):
        return call(_merged if name == "or" else _equal_dicts, a, b)
    if name != "eq" or np.ndarray in (a.cls, b.cls) or any(isinstance(x, Const) and is_frame(x.value) for x in (a, b)):
        unsupported(f"the operator {name} on a {a.cls.__name__} and a {b.cls.__name__}")
    if isinstance(a, Const) and isinstance(b, Const):
        return Const(bool(a.value == b.value))
    return _is(a, b)


def _apply_in_place(name: str, ufunc: Any, target: Value, other: Value) -> Value:
    if target.cls is np.ndarray and name != "matmul":
        return arrays.in_place(ufunc, target, other)
    if target.cls in (list, deque) and name == "add":
        call(target.cls.extend, target, other)
        return target
    if name == "or" and target.cls in (*DICTS, set):
        call(target.cls.update, target, other)
        return target
    if method := method_of(target, f"__i{name}__"):
        return call(method, target, other)
    if hasattr(target.cls, f"__i{name}__"):
        unsupported(f"the operator {name} in place on a {target.cls.__name__}")
    return call(getattr(operator, f"__{name}__"), target, other)


for _name, _ufunc in (ARITHMETIC | OTHERS).items():
    rule(getattr(operator, f"__{_name}__"))(partial(_apply, _name, _ufunc))
for _name, _ufunc in ARITHMETIC.items():
    rule(getattr(operator, f"__i{_name}__"))(partial(_apply_in_place, _name, _ufunc))
rule(abs)(partial(_apply, "abs", np.absolute))
rule(pow)(partial(_apply, "pow", np.power))


@rule(operator.is_)
def _is(a: Value, b: Value) -> Value:
    if is_unknown_text(a) or is_unknown_text(b):
        return Const(False) if is_none(a) or is_none(b) else unsupported(f"using {TEXT}")
    if isinstance(a, Const) and isinstance(b, Const):
        if a.cls is b.cls is Foreign:
            _require_known(a)
        return Const(a.value is b.value)
    if a is b or a.cls is not b.cls:
        return Const(a is b)
    if a.cls in (bool, np.bool_):
        return boolean(truth(call(operator.eq, a, b)))
    if isinstance(a, Ref) and isinstance(b, Ref):
        return boolean(equal(a.address, b.address))
    if any(isinstance(each, Literal) or (isinstance(each, Ref) and each.kind.sources is None) for each in (a, b)):
        return Const(False)  # The other is a constant, or was made elsewhere.
    unsupported(f"`is` between two of {a.cls.__name__}")


@rule(bool, operator.truth)
def _bool(value: Value = Const(False)) -> Value:  # noqa: B008
    if number := as_number(value):
        return boolean(is_nonzero(number))
    _require_known(value)
    if value.cls is np.ndarray:
        array = arrays.as_array(value)
        code.guard(equal(array.size, 1), "an array as a condition")
        return boolean(is_nonzero(arrays.entry(array, [])))
    if method := method_of(value, "__bool__"):
        return call(bool, call(method, value))
    if method := method_of(value, "__len__"):
        return call(bool, call(method, value))
    if isinstance(value, Generator) and value.is_view:
        unsupported("a dict's view as a condition")
    return boolean(less(0, length(value))) if hasattr(value.cls, "__len__") else Const(True)


@rule(len)
def _len(value: Value) -> Value:
    _require_known(value)
    if method := method_of(value, "__len__"):
        return call(method, value)
    if isinstance(value, Generator) and value.is_view:
        return call(len, call(list, value))
    if isinstance(value, Number) or value.cls in (slice, MethodType):
        unsupported(f"the length of a {value.cls.__name__}")
    return integer(length(value))


@rule(operator.getitem)
def _get_item(container: Value, key: Value) -> Value:
    _require_known(container)
    if isinstance(container, Const) and container.cls is np.ndarray and container.value.dtype.kind in "SU":
        return _letter_of(container, key)
    if container.cls is np.ndarray:
        return arrays.item_of(container, key)
    if is_sequence(container):
        return containers.item_of(container, key)
    if container.cls in DICTS:
        return call(dicts.look_up, container, key)
    if container.cls is frames.Row or (isinstance(container, Const) and is_frame(container.value)):
        return frames.item_of(container, key)
    if container.cls is str:
        return containers.item_of(Const(tuple(container.value)), key) if as_number(key) else Const(TEXT)
    return call(container.cls.__getitem__, container, key)


def _letter_of(letters: Const, key: Value) -> Value:
    """An array of texts, such as a map, is read as nested tuples."""

    def nested(array: Any) -> Any:
        return tuple(map(nested, array)) if array.ndim else array

    found = Const(walk.inference.at(("letters", id(letters.value)), lambda: (nested(letters.value), letters.value))[0])
    indexes = as_record(key).items if issubclass(key.cls, tuple) else [key]
    code.guard(len(indexes) == letters.value.ndim, "a part of an array of texts")
    for index in indexes:
        found = call(operator.getitem, found, call(operator.index, index))
    return found


@rule(operator.setitem, splits=2)
def _set_item(container: Value, key: Value, value: Value) -> Value:
    _require_known(container)
    if container.cls is np.ndarray:
        return arrays.set_item(container, key, value)
    if container.cls in (list, deque):
        return (
            call(_set_slice, container, key, value) if key.cls is slice else containers.set_item(container, key, value)
        )
    return call(dicts.put if container.cls in DICTS else container.cls.__setitem__, container, key, value)


@rule(operator.delitem)
def _delete_item(container: Value, key: Value) -> Value:
    if container.cls in (list, deque):
        return containers.delete_item(container, key)
    return call(dicts.delete if container.cls in DICTS else container.cls.__delitem__, container, key)


@rule(operator.contains, splits=1)
def _contains(container: Value, item: Value) -> Value:
    _require_known(container)
    if method := method_of(container, "__contains__"):
        return call(bool, call(method, container, item))
    if container.cls in DICTS or container.cls in SETS:
        return call(dicts.has, container, item)
    if container.cls is str:
        return each(item, lambda one: Const(one.value in container.value))
    return call(_in_array if isinstance(container, Array) or container.cls is np.ndarray else _among, container, item)


def _among(items: Any, wanted: Any) -> bool:
    for item in items:  # noqa: SIM110
        if item == wanted:
            return True
    return False


def _in_array(array: Any, wanted: Any) -> bool:
    return bool((array == wanted).any())


def _compare_items(a: Any, b: Any, holds: Any) -> Any:
    if holds is operator.eq and len(a) != len(b):
        return False
    for one, other in zip(a, b, strict=False):
        if one != other:
            return holds is not operator.eq and holds(one, other)
    return holds(len(a), len(b))


def _equal_fields(a: Any, b: Any, names: Any) -> bool:
    return all(getattr(a, name) == getattr(b, name) for name in names)


def _equal_sets(a: Any, b: Any) -> bool:
    return len(a) == len(b) and set.issubset(a, b)


def _equal_dicts(a: Any, b: Any) -> bool:
    return len(a) == len(b) and all(key in b and b[key] == value for key, value in a.items())


def _merged(a: Any, b: Any) -> Any:
    return {**a, **b}


def _joined(a: Any, b: Any) -> Any:
    items = list(a)
    items.extend(b)
    return items if isinstance(a, list) else containers.sealed(items)


def _repeated(sequence: Any, times: int) -> Any:
    items = [item for _ in range(times) for item in sequence]
    return items if isinstance(sequence, list) else containers.sealed(items)


def _set_slice(items: Any, piece: Any, new: Any) -> None:
    if piece.step is not None:
        raise NotImplementedError
    head = [] if piece.start is None else items[: piece.start]
    tail = [] if piece.stop is None else items[piece.stop :]
    whole = head + list(new) + (tail if len(head) + len(tail) <= len(items) else items[len(head) :])
    del items[:]
    items.extend(whole)
