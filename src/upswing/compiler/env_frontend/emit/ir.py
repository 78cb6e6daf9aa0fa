"""The text of a step in LLVM. Addresses are i64, and arithmetic on them is done at once where it can be."""

import itertools
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

REGISTER, LABEL = re.compile(r"%v\d+"), re.compile(r"label %(\w+)")


class UnreachableError(Exception):
    """Control does not get past this point: it has jumped elsewhere, or has been handed to Python."""


class Reg:
    """A number that is known only at run time. The operators are for i64, and `&`, `|` and `~` for i1."""

    __slots__ = "block", "name", "pointer", "type"

    def __init__(self, type: str, name: str, block: "Block | None" = None) -> None:
        self.type, self.name, self.block = type, name, block
        self.pointer: Reg | None = None

    def __str__(self) -> str:
        return self.name

    def __add__(self, other: "Int") -> "Reg":
        if isinstance(other, int):
            return _Offset(self, other) if other else self
        return code.binary("add", self, other)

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

    def __and__(self, other: "Bit | Int") -> "Bit | Int":
        if isinstance(other, bool):
            return other and self
        return code.binary("and", self, other)

    def __or__(self, other: "Bit") -> "Bit":
        if isinstance(other, bool):
            return other or self
        return code.binary("or", self, other)

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__


class _Offset(Reg):
    """A sum that is written only where it is used. As an address, it lets LLVM tell the fields of a block apart."""

    __slots__ = "base", "offset"
    base: Reg
    offset: int

    def __init__(self, base: Reg, offset: int) -> None:
        self.type, self.name = base.type, ""
        self.base, self.offset = (base.base, base.offset + offset) if isinstance(base, _Offset) else (base, offset)

    def __str__(self) -> str:
        return code.binary("add", self.base, self.offset).name


Int = Any  # An int, or a Reg of i64.
Bit = Any  # A bool, or a Reg of i1.
PREDICATES = {"eq": int.__eq__, "ne": int.__ne__, "slt": int.__lt__, "sle": int.__le__, "ult": lambda a, b: 0 <= a < b}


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


def is_below(a: Int, b: Int) -> Bit:
    """`0 <= a < b`, for a `b` that is not negative."""
    return compare("ult", a, b)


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
    """Instructions that run in a row. Without an `end`, Python takes over after them.

    Every path to it goes through its `parent`, whose number is lower.
    """

    __slots__ = "end", "lines", "name", "number", "parent"

    def __init__(self, number: int, parent: Any) -> None:
        self.number, self.name, self.parent, self.lines, self.end = number, f"b{number}", parent, list[str](), ""

    def common_parent(self, other: "Block") -> "Block":
        while self is not other:
            self, other = (self.parent, other) if self.number > other.number else (self, other.parent)
        return self


class Local:
    """A variable on the stack, which LLVM turns into registers."""

    def __init__(self, kind: str = "i64", first: Any = None, *, count: int = 1) -> None:
        self.kind, self.pointer = kind, code.on_stack(kind, count)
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
    """Writes `void f(ptr words, i64 step)`. To leave a step to Python, that puts a reason's number in `words[0]`."""

    block: Block

    def begin(self, where: Callable[[], str]) -> None:
        """`where` gives the user's line that is being compiled."""
        self._where, self._numbers, self._declared = where, itertools.count(), dict[str, str]()
        self.blocks: list[Block] = []
        self.reasons = {"something that cannot be compiled": 1}
        self.dead_ends: list[str] = []  # The reasons that a path meets for sure, in order.
        # Words that differ between processes or rollouts, and so are kept out of the text.
        self.links: list[Callable[[], int]] = []
        self._linked: dict[Any, Reg] = {}
        self._types: dict[str, str] = {}
        self._stack: dict[str, str] = {}  # What makes each `Local`.
        self._functions: list[Block] = []  # Where each inner function starts, from the innermost out.
        self._parameters: dict[str, list[str]] = defaultdict(list)
        self.entry = self.block = Block(next(self._numbers), None)
        self.blocks.append(self.entry)
        self.words = self.value("i64", "ptrtoint ptr %words to i64")
        self._link_table = self.load(self.words + 8)
        self.goto(self.new_block())

    @property
    def size(self) -> int:
        return len(self._types)

    def on_stack(self, kind: str, count: int) -> str:
        name = f"%v{next(self._numbers)}"
        self._types[name], self._stack[name] = "ptr", f"{name} = alloca {kind}, i64 {count}"
        return name

    def emit(self, line: str) -> None:
        self.block.lines.append(line)

    def value(self, kind: str, text: str) -> Reg:
        self._types[name := f"%v{next(self._numbers)}"] = kind
        self.block.lines.append(f"{name} = {text}")
        return Reg(kind, name, self.block)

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
            with self.writing_to(self.entry):
                self._linked[key] = self.load(self._link_table + 8 * len(self.links))
            self.links.append(read)
        return self._linked[key]

    def new_block(self, parent: Block | None = None) -> Block:
        self.blocks.append(block := Block(next(self._numbers), parent or self.block))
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
            self._exit_unless(bit, f"exit{self._number(reason)}")

    def leave(self, reason: str) -> None:
        self.block.end = f"br label %exit{self._number(reason)}"
        self.dead_ends.append(f"{reason} ({self._where()})")

    @contextmanager
    def writing_to(self, block: Block) -> Iterator[None]:
        here, self.block = self.block, block
        try:
            yield
        finally:
            self.block = here

    @contextmanager
    def when(self, bit: Bit) -> Iterator[None]:
        self.block, after = self.fork(as_reg(bit))
        yield
        self.goto(after)

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Bit], None]]:
        """A loop whose body changes no variable of the user's. What it gives ends it unless a bit holds."""
        self.goto(head := self.new_block())
        after = self.new_block()
        yield lambda bit: self._exit_unless(bit, after.name)
        self.block.end, self.block = f"br label %{head.name}", after

    @contextmanager
    def count_to(self, stop: Int) -> Iterator[Int]:
        if is_exactly(stop, 1):
            yield 0
            return
        counter = Local(first=0)
        with self.repeat() as go_on_if:
            go_on_if(less(index := counter.get(), stop))
            yield index
            counter.set(index + 1)

    @contextmanager
    def function(self, start: Block) -> Iterator[None]:
        """The code inside is a function of its own, which is given whatever it uses of the code around it."""
        try:
            with self.writing_to(start):
                self.goto(self.new_block())
                yield
                self.block.end = "ret void"
        finally:
            self._functions.append(start)

    def parameter(self, start: Block, kind: str) -> Reg:
        self._types[name := f"%v{next(self._numbers)}"] = kind
        self._parameters[start.name].append(name)
        return Reg(kind, name, start)

    def call_function(self, start: Block, *arguments: Reg) -> None:
        self.emit(f"call void @{start.name}(...{''.join(f', {each.type} {each}' for each in arguments)})")
        self._exit_unless(equal(self.load(self.words), 0), "exit")

    def text(self, name: str) -> str:
        blocks = {block.name: block for block in self.blocks}
        bodies = {start.name: _body_from(start, blocks) for start in (*self._functions, self.entry)}
        # A variable lies on the stack of the outermost function that uses it.
        homes = {used: start for start, body in bodies.items() for used in REGISTER.findall(body)}
        parts = [*self._declared.values()]
        for start in bodies:
            own = "".join(f"{line}\n" for local, line in self._stack.items() if homes.get(local) == start)
            head = f"void @{name}(ptr %words, i64 %step)"
            if start != self.entry.name:
                made = {*re.findall(r"(%v\d+) =", own + bodies[start]), *self._parameters[start]}
                call = f"@{start}(ptr %words{self._listed(sorted({*REGISTER.findall(bodies[start])} - made))}"
                bodies.update({key: body.replace(f"@{start}(...", call) for key, body in bodies.items()})
                head = f"internal void {call}{self._listed(self._parameters[start])})"
            parts.append(f"define {head} nounwind {{\n{own}{bodies[start]}}}")
        return "\n".join(parts)

    def _listed(self, names: list[str]) -> str:
        return "".join(f", {self._types[name]} {name}" for name in names)

    def _exit_unless(self, bit: Bit, label: str) -> None:
        then = self.new_block()
        self.block.end, self.block = f"br i1 {as_reg(bit)}, label %{then.name}, label %{label}", then

    def _pointer(self, address: Int) -> Reg:
        if isinstance(address, _Offset):
            return self.value("ptr", f"getelementptr i8, ptr {self._pointer(address.base)}, i64 {address.offset}")
        if not (isinstance(address, Reg) and address.block):
            return self.value("ptr", f"inttoptr i64 {address} to ptr")
        if address.pointer is None:  # Where the address is made, so that it serves every use.
            with self.writing_to(address.block):
                address.pointer = self.value("ptr", f"inttoptr i64 {address} to ptr")
        return address.pointer

    def _number(self, reason: str) -> int:
        return self.reasons.setdefault(f"{reason} ({self._where()})", len(self.reasons) + 1)


def _body_from(start: Block, blocks: dict[str, Block]) -> str:
    """The blocks that can be reached. At the label `exit` a reason has been given already."""
    names, seen, lines = [start.name], {start.name}, [f"br label %{start.name}"]
    for name in names:
        if name in blocks:
            lines += [f"{name}:", *blocks[name].lines, blocks[name].end or "br label %exit1"]
            names += (new := [each for each in dict.fromkeys(LABEL.findall(lines[-1])) if each not in seen])
            seen.update(new)
        else:
            reason = name.removeprefix("exit")
            lines += [f"{name}:", f"store i64 {reason}, ptr %words" if reason else "", "ret void"]
    return "\n".join([*lines, ""])


code = Builder()  # The function that is being written. `compiling.py` lets one thread use it at a time.


def unsupported(reason: str) -> NoReturn:
    """Leave this path to Python, which also raises whatever it should."""
    code.leave(reason)
    raise UnreachableError
