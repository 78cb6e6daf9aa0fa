"""The syntax tree of a function that is loaded."""

import ast
import functools
import linecache
from collections.abc import Iterator
from types import CodeType
from typing import Any

SCOPES = ast.FunctionDef, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp, ast.ClassDef


def definition_of(function: Any) -> Any:
    """Its `def` or its `lambda`, or None if the file is gone or has been edited since."""
    linecache.lazycache(function.__code__.co_filename, function.__globals__)
    return _definition(function.__code__, function.__code__.co_filename)


@functools.cache
def _definition(code: CodeType, file: str) -> Any:
    found = _functions_in("".join(linecache.getlines(file))).get(code.co_firstlineno, [])
    found = [node for node in found if getattr(node, "name", "<lambda>") == code.co_name]
    if len(found) > 1:  # Lambdas on one line. Its own is the smallest that holds its instructions.
        places = [(line, column) for line, _, column, end in code.co_positions() if line and column and end]
        found = [node for node in found if all(_holds(node.body, place) for place in places)]
    return min(found, key=lambda node: (node.end_lineno, node.end_col_offset - node.col_offset), default=None)


def _holds(node: Any, place: tuple[int, int]) -> bool:
    return bool((node.lineno, node.col_offset) <= place <= (node.end_lineno, node.end_col_offset))


@functools.lru_cache(maxsize=256)
def _functions_in(text: str) -> dict[int, list[Any]]:
    """By the line that each begins on, with its decorators."""
    try:
        waiting: list[Any] = [ast.parse(text)]
    except SyntaxError:
        return {}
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
        elif isinstance(node, ast.FunctionDef | ast.MatchAs) and node.name:
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.Global | ast.Nonlocal):
            others.update(node.names)
    return frozenset(names - others)


@functools.lru_cache(maxsize=4096)
def is_generator(function: Any) -> bool:
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in _own_nodes(function))
