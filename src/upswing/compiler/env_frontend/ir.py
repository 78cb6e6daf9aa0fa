"""The text of one LLVM function. Addresses are i64, and arithmetic on them is done at once where it can be."""

import itertools
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn


class UnreachableError(Exception):
    """Control does not get past this point: it has jumped elsewhere, or has been handed to Python."""


class Reg:
    """A number that is known only at run time. The operators are for i64, and `&`, `|` and `~` for i1."""

    __slots__ = "name", "type"

    def __init__(self, type: str, name: str) -> None:
        self.type, self.name = type, name

    def __str__(self) -> str:
        return self.name

    def __add__(self, other: "Int") -> "Reg":
        return self if is_exactly(other, 0) else code.binary("add", self, other)

    def __sub__(self, other: "Int") -> "Reg":
        return self if is_exactly(other, 0) else code.binary("sub", self, other)

    def __rsub__(self, other: int) -> "Reg":
        return code.value("i64", f"sub i64 {other}, {self}")

    def __mul__(self, other: "Int") -> "Int":
        if isinstance(other, int) and other in (0, 1):
            return self if other else 0
        return code.binary("mul", self, other)

    def __floordiv__(self, other: "Int") -> "Reg":
        """For numbers that are not negative."""
        return self if is_exactly(other, 1) else code.binary("sdiv", self, other)

    def __rfloordiv__(self, other: int) -> "Reg":
        return code.value("i64", f"sdiv i64 {other}, {self}")

    def __and__(self, other: "Bit") -> "Bit":
        if isinstance(other, bool):
            return other and self
        return code.binary("and", self, other)

    def __or__(self, other: "Bit") -> "Bit":
        if isinstance(other, bool):
            return other or self
        return code.binary("or", self, other)

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__


Int = Any  # An int, or a Reg of i64.
Bit = Any  # A bool, or a Reg of i1.
PREDICATES = {"eq": int.__eq__, "ne": int.__ne__, "slt": int.__lt__, "sle": int.__le__}


def is_exactly(number: Int, wanted: int) -> bool:
    return isinstance(number, int) and number == wanted


def compare(predicate: str, a: Int, b: Int) -> Bit:
    if isinstance(a, int) and isinstance(b, int):
        return PREDICATES[predicate](a, b)
    if a is b:
        return PREDICATES[predicate](0, 0)
    return code.value("i1", f"icmp {predicate} i64 {a}, {b}")


def equal(a: Int, b: Int) -> Bit:
    return compare("eq", a, b)


def less(a: Int, b: Int) -> Bit:
    return compare("slt", a, b)


def negated(bit: Bit) -> Bit:
    return not bit if isinstance(bit, bool) else code.value("i1", f"xor i1 {bit}, true")


def select(bit: Bit, then: Any, otherwise: Any) -> Any:
    if isinstance(bit, bool):
        return then if bit else otherwise
    kind = then.type if isinstance(then, Reg) else "i64"
    return code.value(kind, f"select i1 {bit}, {kind} {then}, {kind} {otherwise}")


def clamp(number: Int, least: Int, most: Int) -> Int:
    number = select(less(number, least), least, number)
    return select(less(most, number), most, number)


def literal(kind: str, number: Any) -> Reg:
    if kind in ("float", "double"):
        return Reg(kind, f"0x{struct.pack('>d', float(number)).hex()}")
    return Reg(kind, str(bool(number)).lower() if kind == "i1" else str(int(number)))


def as_reg(number: Any) -> Reg:
    return number if isinstance(number, Reg) else literal("i1" if isinstance(number, bool) else "i64", number)


class Block:
    """Instructions that run in a row. Without an `end`, Python takes over after them."""

    __slots__ = "end", "lines", "name"

    def __init__(self, name: str) -> None:
        self.name, self.lines, self.end = name, list[str](), ""


class Local:
    """A variable on the stack, which LLVM turns into registers."""

    def __init__(self, kind: str = "i64", first: Any = None, *, count: int = 1) -> None:
        self.kind, self.pointer = kind, code.fresh()
        code.entry.lines.append(f"{self.pointer} = alloca {kind}, i64 {count}")
        if first is not None:
            self.set(first)

    def get(self) -> Reg:
        return code.value(self.kind, f"load {self.kind}, ptr {self.pointer}")

    def set(self, value: Any) -> None:
        code.emit(f"store {self.kind} {as_reg(value)}, ptr {self.pointer}")

    @property
    def address(self) -> Reg:
        return code.value("i64", f"ptrtoint ptr {self.pointer} to i64")


class Builder:
    """Writes `void f(ptr words, i64 step)`. Where it leaves a step to Python, it puts a reason's number in `words[0]`."""

    def begin(self, where: Callable[[], str]) -> None:
        """`where` gives the user's line that is being compiled."""
        self._where, self._numbers, self._declared = where, itertools.count(), dict[str, str]()
        self.blocks: list[Block] = []
        self.reasons = {"something that cannot be compiled": 1}
        self.dead_ends: list[str] = []  # The reasons that a path meets for sure, in order.
        self.links: list[
            Callable[[], int]
        ] = []  # Words that differ between processes or rollouts, kept out of the text.
        self._linked: dict[Any, Reg] = {}
        self.entry = self.block = self.new_block()
        self.words = self.value("i64", "ptrtoint ptr %words to i64")
        self._link_table = self.load(self.words + 8)
        self.goto(self.new_block())

    def fresh(self) -> str:
        return f"%v{next(self._numbers)}"

    def emit(self, line: str) -> None:
        self.block.lines.append(line)

    def value(self, kind: str, text: str) -> Reg:
        self.emit(f"{(name := self.fresh())} = {text}")
        return Reg(kind, name)

    def binary(self, operation: str, a: Reg, b: Any) -> Reg:
        return self.value(a.type, f"{operation} {a.type} {a}, {b}")

    def convert(self, operation: str, a: Reg, kind: str) -> Reg:
        return a if a.type == kind else self.value(kind, f"{operation} {a.type} {a} to {kind}")

    def load(self, address: Int, kind: str = "i64") -> Reg:
        if kind == "i1":
            return self.value("i1", f"icmp ne i8 {self.load(address, 'i8')}, 0")
        return self.value(kind, f"load {kind}, ptr {self._pointer(address)}, align 1")

    def store(self, address: Int, value: Any) -> None:
        value = as_reg(value)
        value = self.convert("zext", value, "i8") if value.type == "i1" else value
        self.emit(f"store {value.type} {value}, ptr {self._pointer(address)}, align 1")

    def call(self, kind: str, function: str | Reg, *arguments: Any) -> Reg:
        """Call one of LLVM's or libm's functions by its name, or any by its address."""
        given = [as_reg(each) for each in arguments]
        if isinstance(function, str):
            self._declared[function] = f"declare {kind} @{function}({', '.join(each.type for each in given)})"
        callee = f"@{function}" if isinstance(function, str) else self._pointer(function)
        text = f"call {kind} {callee}({', '.join(f'{each.type} {each}' for each in given)})"
        if kind != "void":
            return self.value(kind, text)
        self.emit(text)
        return Reg(kind, "")

    def move(self, target: Int, source: Int, size: Int) -> None:
        self.call("void", "llvm.memmove.p0.p0.i64", self._pointer(target), self._pointer(source), size, False)

    def clear(self, target: Int, size: Int) -> None:
        self.call("void", "llvm.memset.p0.i64", self._pointer(target), literal("i8", 0), size, False)

    def link(self, key: Any, read: Callable[[], int]) -> Reg:
        if key not in self._linked:
            here, self.block = self.block, self.entry
            self._linked[key], self.block = self.load(self._link_table + 8 * len(self.links)), here
            self.links.append(read)
        return self._linked[key]

    def new_block(self) -> Block:
        self.blocks.append(block := Block(f"b{next(self._numbers)}"))
        return block

    def goto(self, block: Block) -> None:
        self.block.end, self.block = f"br label %{block.name}", block

    def fork(self, bit: Reg) -> tuple[Block, Block]:
        then, otherwise = self.new_block(), self.new_block()
        self.block.end = f"br i1 {bit}, label %{then.name}, label %{otherwise.name}"
        return then, otherwise

    def guard(self, bit: Bit, reason: str) -> None:
        """Go on if `bit` holds, and otherwise leave the step to Python."""
        if bit is False:
            unsupported(reason)
        if bit is not True:
            then = self.new_block()
            self.block.end, self.block = f"br i1 {bit}, label %{then.name}, label %exit{self._number(reason)}", then

    def leave(self, reason: str) -> None:
        self.block.end = f"br label %exit{self._number(reason)}"
        self.dead_ends.append(f"{reason} ({self._where()})")

    @contextmanager
    def when(self, bit: Bit) -> Iterator[None]:
        self.block, after = self.fork(as_reg(bit))
        yield
        self.goto(after)

    @contextmanager
    def count_to(self, stop: Int) -> Iterator[Int]:
        """A loop whose body changes no variable of the user's."""
        if is_exactly(stop, 1):
            yield 0
            return
        counter = Local(first=0)
        self.goto(head := self.new_block())
        index = counter.get()
        self.block, after = self.fork(less(index, stop))
        yield index
        counter.set(index + 1)
        self.block.end, self.block = f"br label %{head.name}", after

    def text(self, name: str) -> str:
        lines = [*self._declared.values(), f"define void @{name}(ptr %words, i64 %step) nounwind {{"]
        for block in self.blocks:
            lines += [f"{block.name}:", *block.lines, block.end or "br label %exit1"]
        for number in self.reasons.values():
            lines += [f"exit{number}:", f"store i64 {number}, ptr %words", "ret void"]
        return "\n".join([*lines, "}"])

    def _pointer(self, address: Int) -> Reg:
        return self.value("ptr", f"inttoptr i64 {address} to ptr")

    def _number(self, reason: str) -> int:
        return self.reasons.setdefault(f"{reason} ({self._where()})", len(self.reasons) + 1)


code = Builder()  # The function that is being written. `compiling.py` lets one thread use it at a time.


def unsupported(reason: str) -> NoReturn:
    """Leave this path to Python, which also raises whatever it should."""
    code.leave(reason)
    raise UnreachableError
