"""The keys of dicts and sets: Python's own hash of one, and whether two are the same."""

import operator
from typing import Any

from upswing.compiler.env_frontend.data.containers import item_at, known_items, length
from upswing.compiler.env_frontend.data.scalars import FLOAT, INT, as_number, converted
from upswing.compiler.env_frontend.data.texts import as_token
from upswing.compiler.env_frontend.emit import cells
from upswing.compiler.env_frontend.emit.flow import Join, branch, count, each, each_of, without
from upswing.compiler.env_frontend.emit.ir import (
    Bit,
    Int,
    Local,
    Reg,
    as_reg,
    code,
    equal,
    is_below,
    less,
    select,
    unsupported,
)
from upswing.compiler.env_frontend.emit.rules import call, is_unknown_text
from upswing.compiler.env_frontend.emit.values import (
    DTYPES,
    NONE,
    Const,
    Foreign,
    Number,
    Record,
    Ref,
    Union,
    Value,
    bit_of,
    boolean,
    integer,
    is_number,
    is_tuple,
    to_payload,
)
from upswing.compiler.env_frontend.state.kinds import MOST_NESTING, TEXT, ConstantKind, NumberKind, RecordKind, Text

MODULUS = 2**61 - 1  # A number's hash is its remainder by this.
PRIME_1, PRIME_2, PRIME_5 = map(to_payload, (11400714785074694791, 14029467366897019727, 2870177450012600261))
UNFIT = "a key that is unhashable, or a text that is made at run time"


def as_key(key: Value) -> Value:
    key = as_token(key)
    if isinstance(key, Union):
        return without(key, lambda kind: _is_unfit(kind.cls) or getattr(kind, "value", None) is TEXT, UNFIT)
    code.guard(not (_is_unfit(key.cls) or is_unknown_text(key)), UNFIT)
    return Record(tuple(map(as_key, key.items)), key.cls) if is_tuple(key) else key


def _is_unfit(cls: type) -> bool:
    return cls.__hash__ is None or cls in (Text, Foreign)


def can_hash(kind: Any, depth: int = 0) -> bool:
    """An object of the env's own cannot be: its hash comes from its address in Python, or from any code at all."""
    if not _is_plain_tuple(kind.cls):
        return isinstance(kind, NumberKind | ConstantKind)
    slots = kind.slots if isinstance(kind, RecordKind) else [kind.items]
    return depth < MOST_NESTING and all(can_hash(inner, depth + 1) for slot in slots for inner in slot.kinds())


def has_hash(key: Value) -> bool:
    if isinstance(key, Union | Ref):
        return all(map(can_hash, key.kinds if isinstance(key, Union) else [key.kind]))
    return (
        all(map(has_hash, key.items)) and _is_plain_tuple(key.cls) if is_tuple(key) else isinstance(key, Const | Number)
    )


def _is_plain_tuple(cls: Any) -> bool:
    return issubclass(cls, tuple) and cls.__hash__ is tuple.__hash__ and cls.__eq__ is tuple.__eq__


def hash_of(key: Value) -> Reg:
    if isinstance(key, Union) and not key.kinds:  # An item of a tuple that is always empty.
        return as_reg(0)
    found = each(key, lambda one: integer(_hash_of(one)))
    return as_reg(found.value if isinstance(found, Const) else found.reg)


def _hash_of(key: Value) -> Int:
    if is_number(key):
        _refuse_nan(key)
        return hash(key.value) if isinstance(key, Const) else _hash_of_number(key)
    if _is_plain_tuple(key.cls):
        return _hash_of_tuple(cells.as_record(key))
    if isinstance(key, Const):  # That of a text differs from process to process.
        return code.link(("hash", ConstantKind(key.value).family), lambda: hash(key.value))
    return unsupported(f"a {key.cls.__name__} among keys of other kinds")


def _hash_of_number(number: Number) -> Int:
    if DTYPES[number.cls].kind != "f":
        hashed = converted(number, INT)
        code.guard(is_below(hashed + (2**60), 2**61), "such a large key")
    else:  # Modulo 2**61 - 1, a power of two only turns the bits around.
        bits = code.convert("bitcast", converted(number, FLOAT), "i64")
        exponent, fraction = code.binary("lshr", bits, 52) & 0x7FF, bits & (2**52 - 1)
        code.guard(less(exponent, 0x7FF), "a key that is not finite")
        digits = select(less(0, exponent), fraction + 2**52, fraction * 2)
        turn = code.binary("urem", exponent + (-1075 % 61), 61)
        size = code.binary("shl", digits, turn) & MODULUS | code.binary("lshr", digits, 61 - turn)
        hashed = select(less(bits, 0), 0 - size, size)
    return select(equal(hashed, -1), -2, hashed)


def _hash_of_tuple(key: Value) -> Int:
    total = Local(first=PRIME_5)

    def add(item: Value) -> None:
        mixed = total.get() + hash_of(item) * PRIME_2
        total.set(code.call("i64", "llvm.fshl.i64", mixed, mixed, 31) * PRIME_1)

    if (items := known_items(key)) is None:
        count(lambda: length(key), lambda k: add(item_at(key, k)))
    for item in items or ():
        add(item)
    hashed = total.get() + code.binary("xor", as_reg(length(key)), PRIME_5 ^ 3527539)
    return select(equal(hashed, -1), 1546275796, hashed)


def same_key(a: Value, b: Value) -> Bit:
    """Whether they are equal and have one hash, as 1 and 1.0 do, but 0.1 and `np.float32(0.1)` do not."""
    if any(isinstance(each, Union) and not each.kinds for each in (a, b)):
        return False
    bit = cells.same_token(a, b)
    return bit_of(each_of([a, b], _same_key)) if bit is None else bit


def _same_key(a: Value, b: Value) -> Value:
    if isinstance(a, Const) and isinstance(b, Const):
        _refuse_nan(a)
        return Const(a.value in {b.value})
    if _is_plain_tuple(a.cls) and _is_plain_tuple(b.cls):
        return _same_items(cells.as_record(a), cells.as_record(b))
    if (x := as_number(a)) and (y := as_number(b)):
        _refuse_nan(x)
        return call(operator.eq, _in_python(x), _in_python(y))
    if as_number(a) or as_number(b) or _is_plain_tuple(a.cls) or _is_plain_tuple(b.cls):
        return Const(False)
    return call(bool, call(operator.eq, a, b))


def _same_items(a: Value, b: Value) -> Value:
    result, known = Join(), known_items(a) or known_items(b)

    def require(bit: Bit) -> None:
        branch(bit, lambda: NONE, lambda: result.jump(Const(False)))

    def compare(k: Int) -> None:
        require(same_key(item_at(a, k), item_at(b, k)))

    def compare_all() -> Value:
        require(equal(length(a), length(b)))
        if known is None:
            count(lambda: length(a), compare)
        for k in range(len(known or ())):
            compare(k)
        return boolean(True)

    result.follow(compare_all)
    return result.enter()


def _in_python(number: Value) -> Value:
    return call(float if DTYPES[number.cls].kind == "f" else int, number)


def _refuse_nan(number: Value) -> None:
    """Python finds one by its identity, which compiled code does not keep."""
    if is_number(number) and DTYPES[number.cls].kind == "f":
        code.guard(bit_of(call(operator.eq, _in_python(number), _in_python(number))), "a key that is not a number")
