"""Statements and expressions. Each is a method with its node's name, which turns it into calls and branches."""

import ast
import builtins
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from upswing.compiler.env_frontend import attributes, containers, dicts, objects
from upswing.compiler.env_frontend.flow import Join, branch, loop, read
from upswing.compiler.env_frontend.ir import Bit, code, negated, unsupported
from upswing.compiler.env_frontend.kinds import MISSING
from upswing.compiler.env_frontend.operators import truth
from upswing.compiler.env_frontend.rules import call, tuple_of
from upswing.compiler.env_frontend.source import local_names
from upswing.compiler.env_frontend.values import NONE, UNSET, Closure, Const, Generator, Record, Value, boolean
from upswing.compiler.env_frontend.walk import Frame, walk

OPERATORS = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod"},
    **{ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift", ast.RShift: "rshift", ast.BitAnd: "and"},
    **{ast.BitOr: "or", ast.BitXor: "xor", ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert", ast.Eq: "eq"},
    **{ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
}
TRUE, FALSE = Const(True), Const(False)


def run_body(function: Any, frame: Frame) -> Value:
    interpreter = Interpreter(frame)
    return interpreter.value(function.body) if isinstance(function, ast.Lambda) else interpreter.block(function.body)


def _operator(node: ast.AST, prefix: str = "") -> Any:
    return getattr(operator, f"__{prefix}{OPERATORS[type(node)]}__")


class Interpreter:
    def __init__(self, frame: Frame) -> None:
        self.frame = frame

    def value(self, node: Any) -> Value:
        self.frame.node = node
        if not (method := getattr(self, type(node).__name__, None)):
            unsupported(f"a `{type(node).__name__.lower()}` statement")
        return method(node)

    def block(self, statements: Sequence[ast.stmt]) -> Value:
        for statement in statements:
            self.value(statement)
        return NONE

    def call(self, node: ast.AST, function: Any, *arguments: Value) -> Value:
        self.frame.node = node
        return call(function, *arguments)

    def holds(self, node: Any) -> Bit:
        """A condition. Its `and` and `or` need no value of their own."""
        if isinstance(node, ast.BoolOp):
            return truth(self._short_circuit(node, node.values, lambda each: boolean(self.holds(each))))
        value, self.frame.node = self.value(node), node
        return truth(value)

    # Names

    def Name(self, node: ast.Name) -> Value:
        return self.look_up(node.id)

    def look_up(self, name: str) -> Value:
        frame, function = self._frame_of(name), self.frame.function
        if name in frame.names:
            found = read((frame, name))
        elif name in function.__code__.co_freevars and frame.closure is not None:
            found = attributes.read_field(frame.closure, name)
        elif name in function.__code__.co_freevars:
            found = attributes.outside((id(function), name), lambda: objects.field_of(function, name))
        else:
            namespace = function.__globals__

            def get() -> Any:
                return namespace[name] if name in namespace else getattr(builtins, name, MISSING)

            is_fixed = attributes.is_fixed(namespace.get("__name__"))
            found = Const(get()) if is_fixed else attributes.outside((id(namespace), name), get)
        return attributes.required(found, f"the name {name}")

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
            attributes.write_field(frame.closure, name, value)
        else:
            unsupported(f"setting {name}, which is shared with the world outside the env")

    def _attribute_name(self, node: ast.Attribute) -> Const:
        name, path = node.attr, self.frame.function.__code__.co_qualname.split(".")
        is_private = name.startswith("__") and not name.endswith("__") and len(path) > 1
        return Const(f"_{path[-2].lstrip('_')}{name}" if is_private else name)

    # Statements

    def Expr(self, node: ast.Expr) -> None:
        self.value(node.value)

    def Pass(self, _: ast.stmt) -> None:
        pass

    Global = Nonlocal = Pass

    def Assign(self, node: ast.Assign) -> None:
        value = self.value(node.value)
        for target in node.targets:
            self.assign(target, value)

    def AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.assign(node.target, self.value(node.value))

    def AugAssign(self, node: Any) -> None:
        target, apply = node.target, _operator(node.op, "i")
        if isinstance(target, ast.Name):
            self._set(target.id, self.call(node, apply, self.look_up(target.id), self.value(node.value)))
            return
        is_attribute = isinstance(target, ast.Attribute)
        owner, key = (
            self.value(target.value),
            self._attribute_name(target) if is_attribute else self.value(target.slice),
        )
        before = self.call(target, getattr if is_attribute else operator.getitem, owner, key)
        after = self.call(node, apply, before, self.value(node.value))
        self.call(target, setattr if is_attribute else operator.setitem, owner, key, after)

    def Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if isinstance(target, ast.Subscript):
                self.call(target, operator.delitem, self.value(target.value), self.value(target.slice))
            elif isinstance(target, ast.Name):
                self._set(target.id, UNSET)
            else:
                unsupported("deleting an attribute")

    def Return(self, node: ast.Return) -> None:
        self.frame.returns.jump(self.value(node.value) if node.value else NONE)

    def Raise(self, _: ast.Raise) -> None:
        unsupported("an exception")

    def Assert(self, node: ast.Assert) -> None:
        is_ours = attributes.is_fixed(self.frame.function.__module__)  # Those guard what is compiled, also under -O.
        if __debug__ or is_ours:
            code.guard(
                self.holds(node.test), "a case that only Python handles" if is_ours else "an assertion that fails"
            )

    def If(self, node: ast.If) -> None:
        bit, self.frame.node = self.holds(node.test), node
        branch(bit, lambda: self.block(node.body), lambda: self.block(node.orelse))

    def Try(self, node: ast.Try) -> None:
        """Where anything is raised, Python plays the step, handlers and all."""
        if node.finalbody:
            unsupported("a `finally` clause")
        self.block([*node.body, *node.orelse])

    def With(self, node: Any) -> None:
        for item in node.items:
            manager = self.value(item.context_expr.func) if isinstance(item.context_expr, ast.Call) else NONE
            if not (isinstance(manager, Const) and manager.value is np.errstate):
                unsupported("a `with` statement")
        self.block(node.body)

    def Import(self, node: ast.Import) -> None:
        for alias in node.names:
            name = alias.name if alias.asname else alias.name.partition(".")[0]
            self._set(alias.asname or name, self._module(name))

    def ImportFrom(self, node: ast.ImportFrom) -> None:
        module = self._module("." * node.level + (node.module or ""))
        for alias in node.names:
            self._set(alias.asname or alias.name, call(getattr, module, Const(alias.name)))

    def _module(self, name: str) -> Const:
        return Const(sys.modules[name]) if name in sys.modules else unsupported(f"importing {name}")

    def For(self, node: ast.For) -> None:
        iterable = self.value(node.iter)

        def run(end: Join) -> None:
            self.frame.node = node
            containers.iterate(iterable, lambda item: self._pass(node, end, lambda: self.assign(node.target, item)))

        self._loop(node, run)

    def While(self, node: ast.While) -> None:
        def run(end: Join) -> None:
            def step(finished: Join) -> None:
                bit, self.frame.node = self.holds(node.test), node
                branch(bit, lambda: NONE, finished.jump)
                self._pass(node, end, lambda: None)

            loop(step)

        self._loop(node, run)

    def _loop(self, node: Any, run: Callable[[Join], None]) -> None:
        self.frame.node = node
        end = Join()
        end.follow(lambda: run(end) or self.block(node.orelse))  # type: ignore[func-returns-value]
        end.enter()

    def _pass(self, node: Any, end: Join, begin: Callable[[], None]) -> None:
        """One pass through a loop's body, which a generator's frames may lie above."""
        with walk.inside(self.frame):
            self.frame.node = node
            self.frame.loops.append((end, onward := Join()))
            onward.follow(lambda: begin() or self.block(node.body))  # type: ignore[func-returns-value]
            self.frame.loops.pop()
            self.frame.node = node
        onward.enter()

    def Break(self, _: ast.Break) -> None:
        self.frame.loops[-1][0].jump()

    def Continue(self, _: ast.Continue) -> None:
        self.frame.loops[-1][1].jump()

    def Match(self, node: ast.Match) -> None:
        subject = self.value(node.subject)

        def attempt(cases: Sequence[ast.match_case]) -> Value:
            if not cases:
                return NONE
            case, bit = cases[0], self._matches(cases[0].pattern, subject)
            if case.guard:
                bit = truth(branch(bit, lambda: boolean(self.holds(case.guard)), lambda: FALSE))
            self.frame.node = case.pattern
            return branch(bit, lambda: self.block(case.body), lambda: attempt(cases[1:]))

        attempt(node.cases)

    def _matches(self, pattern: Any, subject: Value) -> Bit:
        if isinstance(pattern, ast.MatchValue):
            return truth(self.call(pattern, operator.eq, subject, self.value(pattern.value)))
        if isinstance(pattern, ast.MatchSingleton):
            return truth(self.call(pattern, operator.is_, subject, Const(pattern.value)))
        if isinstance(pattern, ast.MatchOr):
            bits = [boolean(self._matches(each, subject)) for each in pattern.patterns]
            return truth(self.call(pattern, any, Record(tuple(bits))))
        if not isinstance(pattern, ast.MatchAs) or pattern.pattern:
            unsupported("a pattern that takes its subject apart")
        if pattern.name:
            self._set(pattern.name, subject)
        return True

    def FunctionDef(self, node: ast.FunctionDef) -> None:
        if node.decorator_list:
            unsupported("a decorator on an inner function")
        self._set(node.name, self.Lambda(node))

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
        return self.call(node, _operator(node.op), self.value(node.left), self.value(node.right))

    def UnaryOp(self, node: ast.UnaryOp) -> Value:
        if isinstance(node.op, ast.Not):
            return boolean(negated(self.holds(node.operand)))
        return self.call(node, _operator(node.op), self.value(node.operand))

    def BoolOp(self, node: ast.BoolOp) -> Value:
        return self._short_circuit(node, node.values, self.value)

    def _short_circuit(self, node: ast.BoolOp, operands: Sequence[ast.expr], value_of: Callable[[Any], Value]) -> Value:
        first = value_of(operands[0])
        if len(operands) == 1:
            return first
        self.frame.node = operands[0]
        paths = [lambda: self._short_circuit(node, operands[1:], value_of), lambda: first]
        return branch(truth(first), *(paths if isinstance(node.op, ast.And) else paths[::-1]))

    def IfExp(self, node: ast.IfExp) -> Value:
        bit, self.frame.node = self.holds(node.test), node
        return branch(bit, lambda: self.value(node.body), lambda: self.value(node.orelse))

    def Compare(self, node: ast.Compare) -> Value:
        def chain(left: Value, k: int) -> Value:
            kind, other = node.ops[k], node.comparators[k]
            right = self.Tuple(other) if isinstance(other, ast.Set) else self.value(other)
            if isinstance(kind, ast.In | ast.NotIn):
                result = self.call(node, operator.contains, right, left)
            else:
                result = self.call(
                    node, operator.is_ if isinstance(kind, ast.Is | ast.IsNot) else _operator(kind), left, right
                )
            if isinstance(kind, ast.NotIn | ast.IsNot):
                result = boolean(negated(truth(result)))
            return (
                result if k + 1 == len(node.ops) else branch(truth(result), lambda: chain(right, k + 1), lambda: result)
            )

        return chain(self.value(node.left), 0)

    def Call(self, node: ast.Call) -> Value:
        function = self.value(node.func)
        if isinstance(function, Const) and function.value is super and not node.args:
            return Record((self.look_up("__class__"), self._frame_of("__class__").first_argument), attributes.Super)
        arguments, keywords = self._spread(node.args), {}
        for keyword in node.keywords:
            value = self.value(keyword.value)
            keywords |= {keyword.arg: value} if keyword.arg else dicts.keywords_in(value)
        self.frame.node = node
        return walk.call(function, arguments, keywords)

    def _spread(self, nodes: Sequence[ast.expr]) -> list[Value]:
        values = []
        for node in nodes:
            values += containers.spread(self.value(node.value)) if isinstance(node, ast.Starred) else [self.value(node)]
        return values

    def Tuple(self, node: Any) -> Value:
        if any(isinstance(each, ast.Starred) for each in node.elts):
            return self.call(node, containers.sealed, self.List(node))
        return tuple_of(self._spread(node.elts))

    def List(self, node: Any) -> Value:
        if not any(isinstance(each, ast.Starred) for each in node.elts):
            items, self.frame.node = self._spread(node.elts), node
            return containers.new_list(items)
        made = containers.new_list()
        for each in node.elts:
            is_spread = isinstance(each, ast.Starred)
            self.call(
                each, list.extend if is_spread else list.append, made, self.value(each.value if is_spread else each)
            )
        return made

    def Set(self, node: ast.Set) -> Value:
        return self.call(node, set, self.Tuple(node))

    def Dict(self, node: ast.Dict) -> Value:
        made = dicts.new_dict()
        for key, value in zip(node.keys, node.values, strict=True):
            entry = [self.value(key), self.value(value)] if key else [self.value(value)]
            self.call(value, dicts.put if key else dicts.update, made, *entry)
        return made

    def GeneratorExp(self, node: Any) -> Value:
        first = self.value(node.generators[0].iter)
        self.frame.node = node
        self._capture()
        names = frozenset().union(*(local_names(each) for each in node.generators))
        inner = Interpreter(Frame(self.frame.function, walk.path("comprehension"), names, self.frame))
        parts = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]

        def run(body: Callable[[Value], None]) -> None:
            def produce() -> None:
                values = [inner.value(part) for part in parts]
                body(Record(tuple(values)) if len(values) > 1 else values[0])

            inner._generate(node.generators, first, produce)
            walk.forget(inner.frame)

        return Generator(run, walk.loop_depth)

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

    def ListComp(self, node: ast.ListComp) -> Value:
        return self.call(node, list, self.GeneratorExp(node))

    def SetComp(self, node: ast.SetComp) -> Value:
        return self.call(node, set, self.GeneratorExp(node))

    def DictComp(self, node: ast.DictComp) -> Value:
        return self.call(node, dict, self.GeneratorExp(node))

    def Yield(self, node: ast.Yield) -> Value:
        self.frame.on_yield(self.value(node.value) if node.value else NONE)
        return NONE

    def YieldFrom(self, node: ast.YieldFrom) -> Value:
        iterable, self.frame.node = self.value(node.value), node
        containers.iterate(iterable, self.frame.on_yield)
        return NONE
