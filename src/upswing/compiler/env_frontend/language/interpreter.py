"""Statements. Each node has a method with its name, which turns it into calls, branches and loops."""

import ast
import contextlib
import importlib.util
import operator
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from upswing.compiler.env_frontend.data import containers
from upswing.compiler.env_frontend.emit.exceptions import catching, finishing, is_caught, require, throw
from upswing.compiler.env_frontend.emit.flow import Join, branch, loop
from upswing.compiler.env_frontend.emit.ir import Local, code, less, unsupported
from upswing.compiler.env_frontend.emit.rules import call, constant
from upswing.compiler.env_frontend.emit.values import NONE, UNSET, Const, Value
from upswing.compiler.env_frontend.emit.walk import Frame, walk
from upswing.compiler.env_frontend.language import recursion
from upswing.compiler.env_frontend.language.expressions import Evaluator, operator_of
from upswing.compiler.env_frontend.language.patterns import Matcher

MOST_PASSES = 2**26  # Of a `while` loop. Only in Python can it be interrupted.


def run_body(definition: Any, frame: Frame) -> Value:
    interpreter = Interpreter(frame)
    run = interpreter.value if isinstance(definition, ast.Lambda) else interpreter.block
    return recursion.run(definition, frame, partial(run, definition.body))


class Interpreter(Evaluator):
    def block(self, statements: Sequence[ast.stmt]) -> Value:
        for statement in statements:
            self.value(statement)
        return NONE

    def Expr(self, node: ast.Expr) -> None:
        if isinstance(node.value, ast.YieldFrom):  # Only here, since what a generator returns is not kept.
            iterable, self.frame.node = self.value(node.value.value), node
            containers.iterate(iterable, self._yield)
        else:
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
        target, apply = node.target, operator_of(node.op, "i")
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
            self._delete(target)

    def _delete(self, target: Any) -> None:
        if isinstance(target, ast.Subscript):
            self.call(target, operator.delitem, self.value(target.value), self.value(target.slice))
        elif isinstance(target, ast.Attribute):
            self.call(target, delattr, self.value(target.value), self._attribute_name(target))
        elif isinstance(target, ast.Name):
            self.look_up(target.id)
            self._set(target.id, UNSET)
        else:
            for each in target.elts:
                self._delete(each)

    def Return(self, node: ast.Return) -> None:
        self.frame.returns.jump(self.value(node.value) if node.value else NONE)

    def If(self, node: ast.If) -> None:
        bit, self.frame.node = self.holds(node.test), node
        branch(bit, lambda: self.block(node.body), lambda: self.block(node.orelse))

    def FunctionDef(self, node: ast.FunctionDef) -> None:
        decorators, function = [self.value(each) for each in node.decorator_list], self.Lambda(node)
        for decorator in reversed(decorators):
            function = walk.call(decorator, [function], {})
        self._set(node.name, function)

    def Import(self, node: ast.Import) -> None:
        for alias in node.names:
            name = alias.name if alias.asname else alias.name.partition(".")[0]
            self._set(alias.asname or name, self._module(name))

    def ImportFrom(self, node: ast.ImportFrom) -> None:
        name = "." * node.level + (node.module or "")
        module = self._module(importlib.util.resolve_name(name, self.frame.function.__globals__.get("__package__")))
        for alias in node.names:
            self._set(alias.asname or alias.name, call(getattr, module, Const(alias.name)))

    def _module(self, name: str) -> Const:
        return Const(sys.modules[name]) if name in sys.modules else unsupported(f"importing {name}")

    def Match(self, node: ast.Match) -> None:
        def attempt(case: ast.match_case, before: Join | None, failure: Join) -> None:
            if before:
                before.enter()
            self.frame.node = case.pattern
            for name, value in Matcher(self.value, failure).captures(case.pattern, subject).items():
                self._set(name, value)
            branch(self.holds(case.guard) if case.guard else True, partial(self.block, case.body), failure.jump)

        subject, after, between = self.value(node.subject), Join(), [Join() for _ in node.cases[1:]]
        for each in zip(node.cases, [None, *between], [*between, after], strict=True):
            after.follow(partial(attempt, *each))
        after.enter()

    # Loops

    def For(self, node: ast.For) -> None:
        def run(end: Join) -> None:
            self.frame.node = node
            containers.iterate(iterable, partial(self._pass, node, end))

        iterable = self.iterable(node.iter, node)
        self._loop(node, run)

    def While(self, node: ast.While) -> None:
        def step(end: Join, finished: Join) -> None:
            branch(self.holds(node.test), lambda: NONE, finished.jump)
            passes.set(passes.get() + 1)
            code.guard(less(passes.get(), MOST_PASSES), "a loop that does not end")
            self._pass(node, end)

        passes = Local(first=0)
        self._loop(node, lambda end: loop(partial(step, end)))

    def _loop(self, node: ast.For | ast.While, run: Callable[[Join], None]) -> None:
        def whole() -> None:
            run(end)
            self.block(node.orelse)

        (end := Join()).follow(whole)
        end.enter()

    def _pass(self, node: ast.For | ast.While, end: Join, item: Value = None) -> None:
        """One pass through a loop's body, which a generator's frames may lie above."""

        def body() -> None:
            if isinstance(node, ast.For):
                self.assign(node.target, item)
            self.block(node.body)

        frame, onward = self.frame, Join()
        outer, (frame.breaks, frame.continues) = (frame.breaks, frame.continues), (end, onward)
        with walk.inside(frame):
            onward.follow(body)
        (frame.breaks, frame.continues), frame.node = outer, node
        onward.enter()

    def Break(self, _: ast.Break) -> None:
        self.frame.breaks.jump()

    def Continue(self, _: ast.Continue) -> None:
        self.frame.continues.jump()

    # Exceptions

    def Raise(self, node: Any) -> None:
        """In Upswing's own code, `NotImplementedError` and a failed assertion mean that only Python can go on."""
        is_made_here = isinstance(node.exc, ast.Call)
        name = node.exc.func if is_made_here else node.exc
        if self.frame.package == "upswing" and getattr(name, "id", None) == "NotImplementedError":
            unsupported(walk.unhandled())
        code.guard(bool(walk.handlers and name and not node.cause), "an exception")
        cls: Any = getattr(self.value(name), "value", None)
        code.guard(isinstance(cls, type) and is_caught(cls), "an exception")
        for argument in ast.iter_child_nodes(node.exc) if is_made_here else ():
            self.value(argument.value if isinstance(argument, ast.keyword) else argument)
        throw(cls)

    def Assert(self, node: ast.Assert) -> None:
        if self.frame.package == "upswing":  # Also under -O.
            code.guard(self.holds(node.test), walk.unhandled())
        elif __debug__ and isinstance(node.msg, ast.Constant | None):
            require(self.holds(node.test), AssertionError, "an assertion that fails")
        elif __debug__:
            code.guard(self.holds(node.test), "an assertion that fails")

    def Try(self, node: ast.Try) -> None:
        def handle(clause: ast.ExceptHandler) -> Value:
            if clause.name:  # The exception itself is not kept, so any use of it is left to Python.
                self._set(clause.name, UNSET)
            return self.block(clause.body)

        def attempt() -> Value:
            classes = [constant(self.value(each.type)) if each.type else BaseException for each in node.handlers]
            clauses = [(cls, partial(handle, each)) for cls, each in zip(classes, node.handlers, strict=True)]
            return catching(partial(self.block, node.body), clauses, partial(self.block, node.orelse))

        if node.finalbody:
            finishing(attempt, partial(self.block, node.finalbody))
        else:
            attempt()

    def With(self, node: ast.With) -> None:
        self._within(node.items, node.body)

    def _within(self, items: Sequence[ast.withitem], statements: Sequence[ast.stmt]) -> Value:
        if not items:
            return self.block(statements)
        source, target, body = (
            items[0].context_expr,
            items[0].optional_vars,
            partial(self._within, items[1:], statements),
        )
        if isinstance(source, ast.Call) and isinstance(source.func, ast.Name | ast.Attribute) and not target:
            function = getattr(self.value(source.func), "value", None)
            if function is contextlib.suppress:
                return catching(body, [(tuple(constant(self.value(each)) for each in source.args), lambda: NONE)])
            if function is warnings.catch_warnings and not source.keywords:
                return body()
            if function is np.errstate and all(
                constant(self.value(each.value)) == "ignore" for each in source.keywords
            ):
                return body()
        manager = self.value(source)
        entered = walk.call(call(getattr, manager, Const("__enter__")), [], {})
        if target:
            self.assign(target, entered)
        finishing(body, lambda: walk.call(call(getattr, manager, Const("__exit__")), [NONE] * 3, {}))
        return NONE
