"""The patterns of a `match` statement."""

import ast
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from upswing.compiler.env_frontend.emit.flow import Join, branch, read
from upswing.compiler.env_frontend.emit.ir import code
from upswing.compiler.env_frontend.emit.rules import call
from upswing.compiler.env_frontend.emit.values import NONE, Const, Value
from upswing.compiler.env_frontend.emit.walk import walk
from upswing.compiler.env_frontend.language.operators import truth

MATCH_THEMSELVES = bool, bytes, dict, float, frozenset, int, list, set, str, tuple  # As in `case int(number)`.


class Matcher:
    """Each method is named after its node, and jumps to `failure` unless the subject fits."""

    def __init__(self, evaluate: Callable[[ast.expr], Value], failure: Join) -> None:
        self._evaluate, self._failure, self._frame = evaluate, failure, walk.frames[-1]

    def captures(self, pattern: ast.pattern, subject: Value) -> dict[str, Value]:
        """They are kept aside until the whole pattern is known to fit."""
        self._match(pattern, subject)
        names = (getattr(node, "name", None) for node in ast.walk(pattern))
        return {name: read((self._frame, f"case {name}")) for name in names if name}

    def _match(self, pattern: Any, subject: Value) -> None:
        getattr(self, type(pattern).__name__)(pattern, subject)

    def _require(self, function: Any, *arguments: Value) -> None:
        branch(truth(call(function, *arguments)), lambda: NONE, self._failure.jump)

    def MatchValue(self, pattern: ast.MatchValue, subject: Value) -> None:
        self._require(operator.eq, subject, self._evaluate(pattern.value))

    def MatchSingleton(self, pattern: ast.MatchSingleton, subject: Value) -> None:
        self._require(operator.is_, subject, Const(pattern.value))

    def MatchAs(self, pattern: Any, subject: Value) -> None:
        if getattr(pattern, "pattern", None):
            self._match(pattern.pattern, subject)
        if pattern.name:
            walk.variables[self._frame, f"case {pattern.name}"] = subject

    def MatchOr(self, pattern: ast.MatchOr, subject: Value) -> None:
        def attempt(alternative: ast.pattern, before: Join | None, failure: Join) -> None:
            if before:
                before.enter()
            Matcher(self._evaluate, failure)._match(alternative, subject)

        success, between = Join(), [Join() for _ in pattern.patterns[1:]]
        for each in zip(pattern.patterns, [None, *between], [*between, self._failure], strict=True):
            success.follow(partial(attempt, *each))
        success.enter()

    def MatchSequence(self, pattern: ast.MatchSequence, subject: Value) -> None:
        parts = pattern.patterns
        star = next((k for k, part in enumerate(parts) if isinstance(part, ast.MatchStar)), None)
        self._require(_is_sequence, subject)
        self._require(
            operator.eq if star is None else operator.ge, call(len, subject), Const(len(parts) - (star is not None))
        )
        for k, part in enumerate(parts):
            if k == star:
                self.MatchAs(
                    part, call(operator.getitem, call(list, subject), Const(slice(k, k + 1 - len(parts) or None)))
                )
            else:
                self._match(
                    part, call(operator.getitem, subject, Const(k if star is None or k < star else k - len(parts)))
                )

    def MatchMapping(self, pattern: ast.MatchMapping, subject: Value) -> None:
        self._require(isinstance, subject, Const(Mapping))
        code.guard(pattern.rest is None, "a pattern with **")
        for key, part in zip(map(self._evaluate, pattern.keys), pattern.patterns, strict=True):
            self._require(operator.contains, subject, key)
            self._match(part, call(operator.getitem, subject, key))

    def MatchClass(self, pattern: ast.MatchClass, subject: Value) -> None:
        cls = self._evaluate(pattern.cls)
        self._require(isinstance, subject, cls)
        if pattern.patterns and cls.value in MATCH_THEMSELVES:
            self._match(pattern.patterns[0], subject)
            return
        names = [*getattr(cls.value, "__match_args__", ())[: len(pattern.patterns)], *pattern.kwd_attrs]
        for name, part in zip(names, [*pattern.patterns, *pattern.kwd_patterns], strict=True):
            self._require(hasattr, subject, Const(name))
            self._match(part, call(getattr, subject, Const(name)))


def _is_sequence(subject: Any) -> bool:
    return isinstance(subject, Sequence) and not isinstance(subject, str | bytes)
