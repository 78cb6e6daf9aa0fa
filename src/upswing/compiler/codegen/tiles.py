"""Writes the function that computes a nest one tile at a time, with the tile in registers.

A tile is some `rows` by some `lanes`, and the lanes lie side by side in vectors. A `Tile` holds only what shapes the
code. Addresses, and the loops' lengths and strides, are the call's words, so that one function serves many sizes:

    for each operand:   its address, and how far that moves with each step of the program
    for each loop:      its length, and each operand's stride; the loops around the tile, then the reduction's
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from upswing.compiler.codegen.arithmetic import OPERATIONS, FunctionBody, Lanes, bf16_dot
from upswing.compiler.codegen.formulas import FLOAT, FLOAT_BYTES, LINE
from upswing.compiler.kernels.processor import WIDTH

KINDS = {"f4": "float", "f8": "double", "b1": "i8", "u1": "i8", "i4": "i32", "i8": "i64"}
CONVERSIONS = {"f8": "fptrunc", "b1": "uitofp", "u1": "uitofp", "i4": "sitofp", "i8": "sitofp"}
NEUTRAL = {"add": 0.0, "maximum": -math.inf}
REDUCE = "reduce"
ROW, LANE, DEPTH = range(3)

# An int stands for that operand, and a tuple for an operation's name and its terms. A number is spelt out as text,
# since as a key 1.0 would equal operand 1.
Term = Any
Point = tuple[int, int, int]  # A row, a lane and a depth.


class Operand(NamedTuple):
    """`strides` are in bytes, by row, lane and depth. A lookup is its index's operand, its stride and its limit."""

    dtype: str
    strides: Point
    lookups: tuple[tuple[int, int, int], ...]
    moves: bool  # In the loops around the tile.
    is_reduced: bool
    steps: bool  # With each step of the program.


class Tile(NamedTuple):
    """Operand 0 is the target. A reduction has `depth_loops`, and within them goes through `depth` with no loop.

    With `dot`, the reduction's vectors run along its innermost axis: the last loop takes a vector at a time, and
    `depth` is what is left over after it.
    """

    term: Term
    operands: tuple[Operand, ...]
    accumulates: bool
    rows: int
    lanes: int
    loops: int
    depth_loops: int
    depth: int
    dot: bool
    has_whole_vectors: bool
    fetches: int | None  # Asks the cache early for what is used outside the reduction, so many steps ahead.


def source(tile: Tile, name: str) -> str:
    code = _Writer(tile).code
    head = f"define void @{name}(i64 %words, i64 %step) nounwind {{"
    return "\n".join([head, "entry:", *code.lines, "ret void", "}", *code.declarations])


class _Writer:
    def __init__(self, tile: Tile) -> None:
        self.code, self._tile, self._block = FunctionBody(), tile, "entry"
        self._word_count = itertools.count()
        self._known: dict[Any, Any] = {}
        self._reduced: dict[Point, Lanes] = {}
        emit = self.code.emit
        firsts, self._steps = zip(*[(self._word(), self._word()) for _ in tile.operands], strict=True)
        pairs = zip(firsts, self._steps, strict=True)
        self._addresses = [emit(f"add i64 {first}, {emit(f'mul i64 {step}, %step')}") for first, step in pairs]
        loops = [self._loop_words() for _ in range(tile.loops + tile.depth_loops)]
        self._depth_loops = loops[tile.loops :]
        self._vectors = [
            ((row, lane, 0), min(WIDTH, tile.lanes - lane))
            for row in range(tile.rows)
            for lane in range(0, tile.lanes, WIDTH)
        ]
        self._nest(loops[: tile.loops], [each.moves for each in tile.operands], [], self._compute)

    def _word(self) -> str:
        return self._read("i64", "%words", 8 * next(self._word_count))

    def _loop_words(self) -> tuple[str, list[str]]:
        return self._word(), [self._word() for _ in self._tile.operands]

    def _compute(self, carried: list[Lanes]) -> list[Lanes]:
        tile = self._tile
        if tile.fetches is not None:
            for k, operand in enumerate(tile.operands):
                is_new = operand.steps if tile.fetches else operand.strides[ROW]
                if is_new and not operand.is_reduced and self._is_contiguous(k, LANE):
                    self._fetch(k)
        if reduction := _reduction_in(tile.term):
            _, name, term = reduction
            if isinstance(term, tuple) and term[0] == "multiply":
                term = "fused_multiply", *term[1:]
            results = (self._dots if tile.dot else self._columns)(name, term)
            self._reduced = {point: result for (point, _), result in zip(self._vectors, results, strict=True)}
        for point, width in self._vectors:
            self._store(self._value(tile.term, point, width, LANE), point)
        return carried

    def _fetch(self, k: int) -> None:
        emit, tile = self.code.emit, self._tile
        ahead = emit(f"mul i64 {self._steps[k]}, {tile.fetches}")
        for row, lane in itertools.product(range(tile.rows), range(0, tile.lanes, LINE)):
            address, offset = self._locate(k, (row, lane, 0))
            self.code.prefetch(self._pointer("i8", emit(f"add i64 {address}, {ahead}"), offset))

    def _columns(self, name: str, term: Term) -> list[Lanes]:
        """Each lane reduces for itself, as in a matrix product."""

        def take(sum: Lanes, point: Point) -> Lanes:
            if isinstance(term, tuple) and term[0] == "bf16_dot":
                a, b = (self._value(each, point, sum.width, LANE) for each in term[1:])
                return bf16_dot(a, b, sum)
            return OPERATIONS[name](sum, self._value(term, point, sum.width, LANE))

        def fold(sums: list[Lanes]) -> list[Lanes]:
            for depth in range(self._tile.depth):
                pairs = zip(sums, self._vectors, strict=True)
                sums = [take(sum, (row, lane, depth)) for sum, ((row, lane, _), _) in pairs]
            return sums

        sums = [self.code.constant(NEUTRAL[name], width) for _, width in self._vectors]
        return self._nest(self._depth_loops, self._reduced_operands(), sums, fold)

    def _dots(self, name: str, term: Term) -> list[Lanes]:
        """Each lane has a whole vector to reduce in. Pairs of those are then folded together until one is left."""
        tile, fold, neutral = self._tile, OPERATIONS[name], self.code.constant(NEUTRAL[name], WIDTH)

        def take(width: int, sums: list[Lanes]) -> list[Lanes]:
            values = [self._value(term, (0, lane, 0), width, DEPTH) for lane in range(tile.lanes)]
            if width < WIDTH:
                picks = [min(lane, width) for lane in range(WIDTH)]
                values = [value.shuffle(value.like(NEUTRAL[name]), picks) for value in values]
            return list(map(fold, sums, values))

        def along(sums: list[Lanes]) -> list[Lanes]:
            before = self._addresses
            if tile.has_whole_vectors:
                whole = functools.partial(take, WIDTH)
                sums = self._loop(*self._depth_loops[-1], self._reduced_operands(), sums, whole)
            sums = take(tile.depth, sums) if tile.depth else sums
            self._addresses = before
            return sums

        around = self._depth_loops[:-1] if tile.has_whole_vectors else self._depth_loops
        sums = self._nest(around, self._reduced_operands(), [neutral] * tile.lanes, along)
        for _ in range(WIDTH.bit_length() - 1):
            pairs = itertools.zip_longest(sums[::2], sums[1::2], fillvalue=sums[-1])
            sums = [fold(*(a.shuffle(b, range(first, 2 * WIDTH, 2)) for first in (0, 1))) for a, b in pairs]
        return [sums[0].shuffle(sums[0], range(tile.lanes))]

    def _reduced_operands(self) -> list[bool]:
        return [each.is_reduced for each in self._tile.operands]

    def _nest(
        self,
        loops: Sequence[tuple[str, list[str]]],
        moving: list[bool],
        carried: list[Lanes],
        body: Callable[[list[Lanes]], list[Lanes]],
    ) -> list[Lanes]:
        if not loops:
            return body(carried)
        before = self._addresses
        carried = self._loop(*loops[0], moving, carried, lambda inner: self._nest(loops[1:], moving, inner, body))
        self._addresses = before
        return carried

    def _loop(
        self,
        count: str,
        strides: list[str],
        moving: list[bool],
        carried: list[Lanes],
        body: Callable[[list[Lanes]], list[Lanes]],
    ) -> list[Lanes]:
        """Run `body` at least once. It leaves the addresses one stride past its last turn."""
        code, entered, label = self.code, self._block, f"loop{len(self.code.lines)}"
        movers = [k for k, moves in enumerate(moving) if moves]
        kinds = ["i64"] * (1 + len(movers)) + [each.kind for each in carried]
        firsts = [count, *(self._addresses[k] for k in movers), *(each.numbers for each in carried)]
        code.lines += [f"br label %{label}", f"{label}:"]
        top, self._block, self._known = len(code.lines), label, {}
        left, *names = (
            code.emit(f"phi {kind} [{first}, %{entered}]") for kind, first in zip(kinds, firsts, strict=True)
        )
        addresses = dict(enumerate(self._addresses)) | dict(zip(movers, names, strict=False))
        self._addresses = list(addresses.values())
        results = body(
            [Lanes(code, name, each.width) for name, each in zip(names[len(movers) :], carried, strict=True)]
        )

        addresses |= {k: code.emit(f"add i64 {addresses[k]}, {strides[k]}") for k in movers}
        nexts = [code.emit(f"add i64 {left}, -1"), *(addresses[k] for k in movers), *(each.numbers for each in results)]
        for line, following in enumerate(nexts, top):
            code.lines[line] += f", [{following}, %{self._block}]"
        code.lines += [
            f"br i1 {code.emit(f'icmp ne i64 {nexts[0]}, 0')}, label %{label}, label %{label}.end",
            f"{label}.end:",
        ]
        self._addresses, self._block, self._known = list(addresses.values()), f"{label}.end", {}
        return results

    def _value(self, term: Term, point: Point, width: int, along: int) -> Lanes:
        """`term` at `width` points, from `point` on along the lanes or the depth."""
        if isinstance(term, str):
            return self.code.constant(float(term), width)
        if isinstance(term, int):
            key: Any = term, width, along, *(at if self._varies(term, axis) else 0 for axis, at in enumerate(point))
        elif term[0] == REDUCE:
            return self._reduced[point]
        else:
            values = [self._value(each, point, width, along) for each in term[1:]]
            key = term[0], *values
        if key not in self._known:
            self._known[key] = (
                self._load(term, point, width, along) if isinstance(term, int) else OPERATIONS[term[0]](*values)
            )
        return self._known[key]

    def _varies(self, k: int, axis: int) -> bool:
        return bool(self._tile.operands[k].strides[axis]) or self._jumps(k, axis)

    def _jumps(self, k: int, axis: int) -> bool:
        return any(self._varies(index, axis) for index, _, _ in self._tile.operands[k].lookups)

    def _is_contiguous(self, k: int, axis: int) -> bool:
        operand = self._tile.operands[k]
        return operand.strides[axis] == int(operand.dtype[1]) and not self._jumps(k, axis)

    def _load(self, k: int, point: Point, width: int, along: int) -> Lanes:
        code, dtype = self.code, self._tile.operands[k].dtype
        is_square = self._tile.rows == width == WIDTH and not self._tile.operands[k].is_reduced
        if is_square and along == LANE and self._varies(k, LANE) and self._is_contiguous(k, ROW):
            return self._transposed(k, point[LANE])[point[ROW]]
        element = KINDS[dtype]
        kind = f"<{width} x {element}>"
        if self._is_contiguous(k, along):
            vector = self._read(kind, *self._locate(k, point))
        else:
            vector, varies = "undef", self._varies(k, along)
            for lane in range(width if varies else 1):
                one = self._read(element, *self._locate(k, _further(point, along, lane)))
                vector = code.emit(f"insertelement {kind} {vector}, {element} {one}, i32 {lane}")
            if not varies:
                vector = code.emit(f"shufflevector {kind} {vector}, {kind} undef, <{width} x i32> zeroinitializer")
        if dtype != FLOAT:
            vector = code.emit(f"{CONVERSIONS[dtype]} {kind} {vector} to <{width} x float>")
        return Lanes(code, vector, width)

    def _transposed(self, k: int, first: int) -> list[Lanes]:
        """The rows of a square whose columns are contiguous. Each round interleaves one half with the other."""
        if (key := ("square", k, first)) not in self._known:
            vectors, half = [self._load(k, (0, first + lane, 0), WIDTH, ROW) for lane in range(WIDTH)], WIDTH // 2
            for _ in range(half.bit_length()):
                vectors = [
                    a.shuffle(b, [low + lane // 2 + lane % 2 * WIDTH for lane in range(WIDTH)])
                    for a, b in zip(vectors[:half], vectors[half:], strict=True)
                    for low in (0, half)
                ]
            self._known[key] = vectors
        return self._known[key]

    def _store(self, value: Lanes, point: Point) -> None:
        if value.width > 1 and not self._is_contiguous(0, LANE):
            for lane in range(value.width):
                self._store(value.shuffle(value, [lane]), _further(point, LANE, lane))
            return
        pointer = self._pointer(value.kind, *self._locate(0, point))
        if self._tile.accumulates:
            value += value.make(f"load {value.kind}, {value.kind}* {pointer}, align {FLOAT_BYTES}")
        self.code.lines.append(f"store {value.kind} {value.numbers}, {value.kind}* {pointer}, align {FLOAT_BYTES}")

    def _locate(self, k: int, point: Point) -> tuple[str, int]:
        """An address, and a fixed offset from it."""
        emit, operand, address = self.code.emit, self._tile.operands[k], self._addresses[k]
        for source, stride, limit in operand.lookups:
            kind = KINDS[self._tile.operands[source].dtype]
            index = self._read(kind, *self._locate(source, point))
            if kind == "float":
                index = emit(f"freeze i64 {emit(f'fptosi float {index} to i64')}")
            elif kind != "i64":
                index = emit(f"zext {kind} {index} to i64")
            index = emit(f"select i1 {emit(f'icmp ult i64 {index}, {limit - 1}')}, i64 {index}, i64 {limit - 1}")
            address = emit(f"add i64 {address}, {emit(f'mul i64 {index}, {stride}')}")
        return address, sum(at * stride for at, stride in zip(point, operand.strides, strict=True))

    def _pointer(self, kind: str, address: str, offset: int) -> str:
        emit = self.code.emit
        byte = emit(f"getelementptr i8, i8* {emit(f'inttoptr i64 {address} to i8*')}, i64 {offset}")
        return emit(f"bitcast i8* {byte} to {kind}*")

    def _read(self, kind: str, address: str, offset: int) -> str:
        return self.code.emit(f"load {kind}, {kind}* {self._pointer(kind, address, offset)}, align 1")


def _further(point: Point, axis: int, distance: int) -> Point:
    row, lane, depth = (at + distance if k == axis else at for k, at in enumerate(point))
    return row, lane, depth


def _reduction_in(term: Term) -> Term:
    if not isinstance(term, tuple):
        return None
    return term if term[0] == REDUCE else next(filter(None, map(_reduction_in, term[1:])), None)
