"""Expressions and names. Each node has a method with its name, which turns it into calls and branches."""

import ast
import builtins
import itertools
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from upswing.compiler.env_frontend.data import containers, dicts, sets
from upswing.compiler.env_frontend.emit.cells import constants_in
from upswing.compiler.env_frontend.emit.exceptions import TO_PYTHON, handled_by
from upswing.compiler.env_frontend.emit.flow import branch, read
from upswing.compiler.env_frontend.emit.ir import Bit, code, negated, unsupported
from upswing.compiler.env_frontend.emit.rules import call, tuple_of
from upswing.compiler.env_frontend.emit.values import NONE, Closure, Const, Generator, Record, Value, boolean
from upswing.compiler.env_frontend.emit.walk import Frame, walk
from upswing.compiler.env_frontend.language import attributes, fields
from upswing.compiler.env_frontend.language.operators import truth
from upswing.compiler.env_frontend.state import objects
from upswing.compiler.env_frontend.state.kinds import MISSING

OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod"},
    **{ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift", ast.RShift: "rshift", ast.BitAnd: "and"},
    **{ast.BitOr: "or", ast.BitXor: "xor", ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert", ast.Eq: "eq"},
    **{ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
}
MOST_NAMES = 64
FIRST = ".0"  # The variable with the first iterable of a comprehension, as Python names it.


def operator_of(node: ast.AST, prefix: str = "") -> Any:
    return getattr(operator, f"__{prefix}{OPERATORS[type(node)]}__")


@lru_cache(maxsize=4096)
def _makes_text(node: ast.AST) -> bool:
    match node:
        case ast.Raise() | ast.Assert():
            return False
        case (
            ast.JoinedStr()
            | ast.BinOp(left=ast.Constant(value=str()))
            | ast.Attribute(attr="format")
            | ast.Name(id="str")
        ):
            return True
    return any(map(_makes_text, ast.iter_child_nodes(node)))


def _on_all(function: Value, node: ast.Call) -> Any:
    """For `zip(*rows)` and the like, a function that takes `rows` whole, whose number then need not be known."""
    is_one_star = len(node.args) == 1 and isinstance(node.args[0], ast.Starred)
    if is_one_star and isinstance(function, Const) and function.value is zip:
        return _transposed
    is_chain = is_one_star and isinstance(function, Const) and function.value is itertools.chain
    return itertools.chain.from_iterable if is_chain else None


def _transposed(rows: Any, strict: bool = False) -> Any:
    if containers.has_known_length(rows := rows if isinstance(rows, tuple) else list(rows)):
        return zip(*rows, *(), strict=strict)  # With a second star, this does not lead back here.
    rows = [list(row) for row in rows]
    assert not strict or all(len(row) == len(rows[0]) for row in rows)
    return (tuple([row[k] for row in rows]) for k in range(min([len(row) for row in rows], default=0)))


class Evaluator:
    def __init__(self, frame: Frame) -> None:
        self.frame, self._handlers = frame, walk.handlers

    def value(self, node: Any) -> Value:
        self.frame.node = node
        if not (method := getattr(self, type(node).__name__, None)):
            unsupported(f"this use of `{type(node).__name__.lower()}`")
        return method(node)

    def call(self, node: ast.AST, function: Any, *arguments: Value) -> Value:
        self.frame.node = node
        return call(function, *arguments)

    def holds(self, node: Any) -> Bit:
        """A condition. Its `and` and `or` need no value of their own."""
        if isinstance(node, ast.BoolOp):
            return truth(self._short_circuit(node, node.values, is_condition=True))
        value, self.frame.node = self.value(node), node
        return truth(value)

    def iterable(self, node: ast.expr, loop: ast.AST) -> Value:
        """A loop that makes names from its numbers, such as `f"agent_{k}"`, is written out so that those are known."""
        value = self.value(node)
        if isinstance(value, Const) and value.cls is range and len(value.value) <= MOST_NAMES and _makes_text(loop):
            return Record(tuple(map(Const, value.value)))
        return value

    # Names

    def Name(self, node: ast.Name) -> Value:
        return self.look_up(node.id)

    def look_up(self, name: str) -> Value:
        frame, function = self._frame_of(name), self.frame.function
        if name in frame.names:  # An exception's name is unset here but not in Python, so nothing is thrown.
            code.guard(not fields.is_unset(found := read((frame, name))), f"the name {name}, which is not set")
            return fields.where_set(found, f"the name {name}")
        if name in function.__code__.co_freevars and frame.closure is not None:
            found = fields.read_field(frame.closure, name)
        elif name in function.__code__.co_freevars:
            found = fields.outside((id(function), name), lambda: objects.field_of(function, name))
        else:
            namespace = function.__globals__

            def get() -> Any:
                return namespace[name] if name in namespace else getattr(builtins, name, MISSING)

            is_fixed = fields.is_fixed(namespace.get("__name__"))
            found = Const(get()) if is_fixed else fields.outside((id(namespace), name), get)
        return fields.required(found, f"the name {name}")

    def _frame_of(self, name: str) -> Frame:
        frame = self.frame
        while name not in frame.names and frame.outer:
            frame = frame.outer
        return frame

    def assign(self, target: Any, value: Value) -> None:
        if isinstance(target, ast.Name):
            self._set(target.id, value)
        elif isinstance(target, ast.Attribute):
            self.call(target, setattr, self.value(target.value), self._attribute_name(target), value)
        elif isinstance(target, ast.Subscript):
            self.call(target, operator.setitem, self.value(target.value), self.value(target.slice), value)
        elif stars := [k for k, each in enumerate(target.elts) if isinstance(each, ast.Starred)]:
            items, star, after = self.call(target, list, value), stars[0], len(target.elts) - stars[0] - 1
            keys = [*range(star), slice(star, -after or None), *range(-after, 0)]
            code.guard(truth(call(operator.ge, call(len, items), Const(star + after))), "too few values to unpack")
            for each, key in zip(target.elts, keys, strict=True):
                self.assign(each.value if isinstance(key, slice) else each, call(operator.getitem, items, Const(key)))
        else:
            self.frame.node = target
            for each, item in zip(target.elts, containers.unpacked(value, len(target.elts)), strict=True):
                self.assign(each, item)

    def _set(self, name: str, value: Value) -> None:
        frame = self._frame_of(name)
        if name in frame.names:
            walk.variables[frame, name] = value
        elif frame.closure is not None and name in frame.function.__code__.co_freevars:
            fields.write_field(frame.closure, name, value)
        else:
            unsupported(f"setting {name}, which is shared with the world outside the env")

    def _attribute_name(self, node: ast.Attribute) -> Const:
        """A private one begins with the name of the class around."""
        path = self.frame.function.__code__.co_qualname.split(".")
        classes = [outer for outer, inner in itertools.pairwise(path) if "<locals>" not in (outer, inner)]
        is_private = node.attr.startswith("__") and not node.attr.endswith("__") and classes
        return Const(f"_{classes[-1].lstrip('_')}{node.attr}" if is_private else node.attr)

    # Expressions

    def Lambda(self, node: Any) -> Value:
        declared = node.args
        pairs = [*zip(reversed(declared.posonlyargs + declared.args), reversed(declared.defaults), strict=False)]
        pairs += zip(declared.kwonlyargs, declared.kw_defaults, strict=True)
        self._capture()
        return Closure(node, self.frame, {each.arg: self.value(default) for each, default in pairs if default})

    def _capture(self) -> None:
        frame: Frame | None = self.frame
        while frame:
            frame.is_captured, frame = True, frame.outer

    def Constant(self, node: ast.Constant) -> Value:
        return Const(node.value)

    def JoinedStr(self, node: ast.JoinedStr) -> Value:
        parts = [self.value(each) for each in node.values]
        return self.call(node, str.format, Const("{}" * len(parts)), *parts)

    def FormattedValue(self, node: ast.FormattedValue) -> Value:
        value = self.value(node.value)
        if node.conversion > 0:
            value = self.call(node, {"s": str, "r": repr, "a": ascii}[chr(node.conversion)], value)
        return self.call(node, format, value, self.value(node.format_spec) if node.format_spec else Const(""))

    def NamedExpr(self, node: ast.NamedExpr) -> Value:
        self._set(node.target.id, value := self.value(node.value))
        return value

    def Attribute(self, node: ast.Attribute) -> Value:
        return self.call(node, getattr, self.value(node.value), self._attribute_name(node))

    def Subscript(self, node: ast.Subscript) -> Value:
        return self.call(node, operator.getitem, self.value(node.value), self.value(node.slice))

    def Slice(self, node: ast.Slice) -> Value:
        return Record(tuple(self.value(part) if part else NONE for part in (node.lower, node.upper, node.step)), slice)

    def BinOp(self, node: ast.BinOp) -> Value:
        return self.call(node, operator_of(node.op), self.value(node.left), self.value(node.right))

    def UnaryOp(self, node: ast.UnaryOp) -> Value:
        if isinstance(node.op, ast.Not):
            return boolean(negated(self.holds(node.operand)))
        return self.call(node, operator_of(node.op), self.value(node.operand))

    def BoolOp(self, node: ast.BoolOp) -> Value:
        return self._short_circuit(node, node.values, is_condition=False)

    def _short_circuit(self, node: ast.BoolOp, operands: Sequence[ast.expr], *, is_condition: bool) -> Value:
        first = boolean(self.holds(operands[0])) if is_condition else self.value(operands[0])
        if len(operands) == 1:
            return first
        self.frame.node, is_and = operands[0], isinstance(node.op, ast.And)
        rest = partial(self._short_circuit, node, operands[1:], is_condition=is_condition)
        paths: list[Callable[[], Value]] = [rest, lambda: Const(not is_and) if is_condition else first]
        return branch(truth(first), *(paths if is_and else paths[::-1]))

    def IfExp(self, node: ast.IfExp) -> Value:
        bit, self.frame.node = self.holds(node.test), node
        return branch(bit, lambda: self.value(node.body), lambda: self.value(node.orelse))

    def Compare(self, node: ast.Compare) -> Value:
        def chain(left: Value, k: int) -> Value:
            kind, other = node.ops[k], node.comparators[k]
            is_member, is_last = isinstance(kind, ast.In | ast.NotIn), k + 1 == len(node.ops)
            right = (
                self._set_of(other, is_read_once=True)
                if is_member and is_last and isinstance(other, ast.Set)
                else self.value(other)
            )
            if is_member:
                result = self.call(node, operator.contains, right, left)
            else:
                result = self.call(
                    node, operator.is_ if isinstance(kind, ast.Is | ast.IsNot) else operator_of(kind), left, right
                )
            if isinstance(kind, ast.NotIn | ast.IsNot):
                result = boolean(negated(truth(result)))
            return result if is_last else branch(truth(result), lambda: chain(right, k + 1), lambda: result)

        return chain(self.value(node.left), 0)

    def Call(self, node: Any) -> Value:
        function = self.value(node.func)
        if isinstance(function, Const) and function.value is super and not node.args:
            return Record((self.look_up("__class__"), self._frame_of("__class__").first_argument), attributes.Super)
        if (on_all := _on_all(function, node)) is None:
            arguments = self._spread(node.args)
        else:
            function, arguments = Const(on_all), [self.value(node.args[0].value)]
        keywords: dict[str, Value] = {}
        for keyword in node.keywords:
            value = self.value(keyword.value)
            keywords |= {keyword.arg: value} if keyword.arg else dicts.keywords_in(value)
        self.frame.node = node
        return walk.call(function, arguments, keywords)

    def _spread(self, nodes: Sequence[ast.expr]) -> list[Value]:
        values: list[Value] = []
        for node in nodes:
            values += containers.spread(self.value(node.value)) if isinstance(node, ast.Starred) else [self.value(node)]
        return values

    def Tuple(self, node: ast.Tuple) -> Value:
        if any(isinstance(each, ast.Starred) for each in node.elts):
            return self.call(node, containers.sealed, self.List(node))
        return tuple_of(self._spread(node.elts))

    def List(self, node: ast.List | ast.Tuple) -> Value:
        if any(isinstance(each, ast.Starred) for each in node.elts):
            made = self._filled(containers.new_list(is_draft=True), node.elts, list.append, list.extend)
            return self.call(node, dicts.finished, made)
        items, self.frame.node = self._spread(node.elts), node
        return containers.new_list(items)

    def Set(self, node: ast.Set) -> Value:
        return self._set_of(node)

    def _set_of(self, node: ast.Set, *, is_read_once: bool = False) -> Value:
        """Python makes a set of constants from a frozenset in the function's code, whose order it then has."""
        with suppress(ValueError):
            members = ast.literal_eval(node)
            for each in constants_in(self.frame.function.__code__) if is_read_once or len(node.elts) > 2 else ():
                if type(each) is frozenset and {*map(repr, each)} == {*map(repr, members)}:
                    return Const(each) if is_read_once else self.call(node, set, Const(each))
        if is_read_once and not any(isinstance(each, ast.Starred) for each in node.elts):
            items = tuple_of(self._spread(node.elts))
            return Const(frozenset(items.value)) if isinstance(items, Const) else self.call(node, set, items)
        return self._filled(self.call(node, set), node.elts, set.add, sets.add_all)

    def _filled(self, made: Value, nodes: Sequence[ast.expr], add: Any, add_all: Any) -> Value:
        for node in nodes:
            if isinstance(node, ast.Starred):
                self.call(node, add_all, made, self.value(node.value))
            else:
                self.call(node, add, made, self.value(node))
        return made

    def Dict(self, node: ast.Dict) -> Value:
        made = dicts.new_dict(is_draft=True)
        for key, value in zip(node.keys, node.values, strict=True):
            entry = [self.value(key), self.value(value)] if key else [self.value(value)]
            self.call(value, dicts.put if key else dicts.update, made, *entry)
        return self.call(node, dicts.finished, made)

    def GeneratorExp(self, node: ast.GeneratorExp) -> Value:
        self._capture()
        return Generator(self._comprehension(node, [node.elt]), uses_only_variables=True)

    def ListComp(self, node: ast.ListComp) -> Value:
        return self._collected(node, [node.elt], containers.new_list(is_draft=True), containers.append)

    def SetComp(self, node: ast.SetComp) -> Value:
        return self._collected(node, [node.elt], self.call(node, set), dicts.put)

    def DictComp(self, node: ast.DictComp) -> Value:
        return self._collected(node, [node.key, node.value], dicts.new_dict(is_draft=True), dicts.put)

    def _collected(self, node: Any, parts: Sequence[ast.expr], made: Value, add: Callable[..., Value]) -> Value:
        self._comprehension(node, parts)(lambda *values: add(made, *values))
        return self.call(node, dicts.finished, made)

    def _comprehension(self, node: Any, parts: Sequence[ast.expr]) -> Callable[[Callable[..., Any]], None]:
        """What compiles its argument for each of the values of `parts`. Only the first iterable is taken at once."""
        first, self.frame.node = self.iterable(node.generators[0].iter, node), node
        targets = (each for clause in node.generators for each in ast.walk(clause.target))
        names = frozenset(each.id for each in targets if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store))
        inner = Evaluator(Frame(self.frame.function, walk.path("comprehension"), names | {FIRST}, self.frame))
        walk.variables[inner.frame, FIRST] = first

        def run(body: Callable[..., Any]) -> None:
            inner._generate(node.generators, inner.look_up(FIRST), lambda: body(*map(inner.value, parts)))
            walk.forget(inner.frame)

        return run

    def _generate(self, clauses: Sequence[ast.comprehension], iterable: Value, produce: Callable[[], None]) -> None:
        def filtered(conditions: Sequence[ast.expr]) -> Value:
            if conditions:
                return branch(self.holds(conditions[0]), lambda: filtered(conditions[1:]))
            if len(clauses) > 1:
                self._generate(clauses[1:], self.value(clauses[1].iter), produce)
            else:
                produce()
            return NONE

        def one(item: Value) -> None:
            with walk.inside(self.frame):
                self.assign(clauses[0].target, item)
                filtered(clauses[0].ifs)

        with walk.inside(self.frame):
            self.frame.node = clauses[0].iter
            containers.iterate(iterable, one)

    def Yield(self, node: ast.Yield) -> Value:
        self._yield(self.value(node.value) if node.value else NONE)
        return NONE

    def _yield(self, item: Value) -> None:
        """The code that takes the item is compiled right here, but is not within the generator's own `try`."""
        own = walk.handlers[: len(walk.handlers) - len(self._handlers)]
        code.guard(TO_PYTHON not in own, "a `yield` within `with` or `finally`")
        with handled_by(self._handlers):
            self.frame.on_yield(item)
