"""The syntax tree of a function that is loaded. A text counts as its source only if it compiles to the same code."""

import __future__

import ast
import functools
import linecache
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType
from typing import Any

COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
SCOPES = ast.FunctionDef, ast.Lambda, ast.ClassDef, *COMPREHENSIONS
MOST_SCRIPT_BYTES = 2**22
_definitions: dict[tuple[CodeType, str], Any] = {}


def definition_of(function: Any) -> Any:
    """Its `def` or its `lambda`, or None if its source is gone or has been edited since."""
    code = function.__code__
    if (key := (code, code.co_filename)) not in _definitions:
        texts = (text for text in _texts_of(function) if _is_source(text, function))
        if (text := next(texts, None)) is None:
            return None
        _definitions[key] = _definition(code, text)
    return _definitions[key]


def _texts_of(function: Any) -> Iterator[str]:
    file = function.__code__.co_filename
    file = function.__globals__.get("__file__", file) if file.startswith("<frozen") else file
    yield "".join(linecache.getlines(file, function.__globals__))
    linecache.checkcache(file)  # The module may have been edited and loaded again.
    yield "".join(linecache.getlines(file, function.__globals__))
    if file.startswith("<string") and sys.argv[:1] == ["-c"]:
        yield from sys.orig_argv
    if file.startswith(("<stdin", "<console", "<python-input")):
        with suppress(OSError, AttributeError, UnicodeError):  # Only a file can be read again, and no pipe.
            yield os.pread(0, MOST_SCRIPT_BYTES, 0).decode()
        yield from _statements_typed()


def _statements_typed() -> list[str]:
    """At Python's prompt, the latest first."""
    if not (readline := sys.modules.get("readline")):
        return []
    typed = "".join(f"{readline.get_history_item(k + 1)}\n" for k in range(readline.get_current_history_length()))
    return re.findall(r"^(?:@.*\n)*\S.*\n(?:[ \t].*\n)*", typed, re.MULTILINE)[::-1]


def _is_source(text: str, function: Any) -> bool:
    code = function.__code__
    flags, rewriter = code.co_flags & __future__.annotations.compiler_flag, function.__globals__.get("@pytest_ar")
    ways = [(None, False), *([(rewriter, False)] if rewriter else []), (None, True)]
    return any(code in _compiled(text, flags, *way) for way in ways)


@functools.lru_cache(maxsize=256)
def _compiled(text: str, flags: int, rewriter: Any, one_by_one: bool) -> set[CodeType]:
    """pytest rewrites assertions. A notebook compiles a cell's statements one by one, which gives other code."""
    waiting: list[Any] = []
    with warnings.catch_warnings(action="ignore"), suppress(SyntaxError, ValueError):
        parts: Any = [ast.Module([each], []) for each in ast.parse(text).body] if one_by_one else [text]
        if rewriter:
            rewriter.rewrite_asserts(tree := ast.parse(text), text.encode())
            parts = [tree]
        flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        waiting = [compile(part, "", "exec", flags, dont_inherit=True) for part in parts]
    found = set()
    while waiting:
        found.add(code := waiting.pop())
        waiting += [each for each in code.co_consts if isinstance(each, CodeType)]
    return found


def _definition(code: CodeType, text: str) -> Any:
    found = _functions_in(text).get(code.co_firstlineno, [])
    found = [node for node in found if getattr(node, "name", "<lambda>") == code.co_name]
    if len(found) > 1:  # Lambdas on one line. Its own is the smallest that holds its instructions.
        places = [(line, column) for line, _, column, end in code.co_positions() if line and column and end]
        found = [node for node in found if places and all(_holds(node.body, place) for place in places)]
    return min(found, key=lambda node: (node.end_lineno, node.end_col_offset - node.col_offset), default=None)


def _holds(node: Any, place: tuple[int, int]) -> bool:
    return bool((node.lineno, node.col_offset) <= place <= (node.end_lineno, node.end_col_offset))


@functools.lru_cache(maxsize=256)
def _functions_in(text: str) -> dict[int, list[Any]]:
    """By the line that each begins on, with its decorators."""
    with warnings.catch_warnings(action="ignore"):
        waiting: list[Any] = [ast.parse(text)]
    found: dict[int, list[Any]] = {}
    lines = text.split("\n")
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            found.setdefault(first, []).append(node)
        # Most statements define nothing, which their text shows sooner than their trees do.
        within = "".join(lines[node.lineno - 1 : node.end_lineno]) if isinstance(node, ast.stmt) else "def"
        if "def" in within or "lambda" in within:
            waiting += ast.iter_child_nodes(node)
    return found


def _own_nodes(scope: Any) -> Iterator[Any]:
    waiting = list(ast.iter_child_nodes(scope))
    while waiting:
        yield (node := waiting.pop())
        if not isinstance(node, SCOPES):
            waiting += ast.iter_child_nodes(node)


@functools.lru_cache(maxsize=4096)
def local_names(scope: Any) -> frozenset[str]:
    names, others = set(), set()
    for node in _own_nodes(scope):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.FunctionDef | ast.MatchAs | ast.MatchStar | ast.ExceptHandler) and node.name:
            names.add(node.name)
        elif isinstance(node, ast.MatchMapping) and node.rest:
            names.add(node.rest)
        elif isinstance(node, COMPREHENSIONS):
            names.update(each.target.id for each in ast.walk(node) if isinstance(each, ast.NamedExpr))
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.Global | ast.Nonlocal):
            others.update(node.names)
    return frozenset(names - others)


@functools.lru_cache(maxsize=4096)
def is_generator(function: Any) -> bool:
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in _own_nodes(function))
