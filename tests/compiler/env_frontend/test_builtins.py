"""Python's built-in functions and its library, on values that are known only at run time."""

import bisect
import functools
import heapq
import itertools
import operator
import statistics
from collections import OrderedDict, deque

import numpy as np
import pytest

from tests.compiler.env_frontend.twins import Base, agree, assert_same, from_source, play

MODULES = bisect, functools, heapq, itertools, operator, statistics
NAMES = {module.__name__: module for module in MODULES} | {"deque": deque, "OrderedDict": OrderedDict}
SOURCE = """
COLOURS, SECOND = ("red", "green", "blue", "grey", "red"), operator.itemgetter(1)

def after(thing, change):
    return change(thing), thing

class Env(Base):
    def act(self, a):
        draw = self.np_random.integers
        xs = [int(draw(6)) for _ in range(a + 2)]
        pairs, word = [(x, k) for k, x in enumerate(xs)], COLOURS[a]
        return [{}]
"""
# Each line is an expression. `a` is from 0 to 4, `xs` has a + 2 small numbers, and `word` is one of `COLOURS`.
EXPRESSIONS = {
    "extremes": """
        min(xs), max(xs), min(a, 2.5), max(a, 2, 1.0), max(a, 2.0), min(xs[5:], default=None)
        max(pairs, key=lambda pair: pair[0]), min(pairs, key=operator.itemgetter(0)), max(pairs, key=SECOND)
        max(range(len(xs)), key=xs.__getitem__), max({"x": a, "y": 2}.items(), key=SECOND), min(x - a for x in xs)
    """,
    "sorting": """
        sorted(xs), sorted(pairs, reverse=True), sorted(pairs, key=lambda pair: pair[0] % 2, reverse=True)
        sorted([(int(draw(4)), k) for k in range(13 * a)], key=lambda pair: pair[0])
        sorted({*xs}), sorted([word, "h"]), sorted([a, 2.0, True]), after(xs[:], lambda ys: ys.sort(key=operator.neg))
    """,
    "sums": """
        sum(xs), sum(xs, 0.5), sum(x > 2 for x in xs), sum([[a], xs], []), sum(np.array(xs, np.float32))
        any(x > 4 for x in xs), all(xs), any([]), all(x for x in xs[9:]), functools.reduce(operator.xor, xs)
    """,
    "going over things": """
        list(enumerate(xs, a)), list(zip(xs, "abc", range(9))), list(zip(*[(a, 1), (2, a)])), list(reversed(xs))
        list(map(abs, xs)), list(map(operator.sub, xs, reversed(xs))), list(filter(None, xs)), list(reversed(range(a)))
        next(iter(xs)), next((x for x in xs if x > 3), None), tuple(np.array([a, 2])), list(reversed({"x": a, "y": 0}))
        list(zip(xs, itertools.count(a), itertools.cycle("ab"), strict=False))
        [draw(9) + y for _, y in zip((draw(9) for _ in xs), xs[1:])], list(range(a, -3, -2))
    """,
    "membership and comparison": """
        a in xs, a in range(1, 3), a / 2 in range(2), a in range(0, 5, 2), (a, 0) in pairs, a in np.array(xs)
        xs == xs[::-1], xs < [3, 3], tuple(xs) >= (a,), xs == tuple(xs), xs != a, a == None, word == a
        {"x": a} == {"x": 2}, {"x": a}.keys() == {"x": 0}.keys(), {"x": a} | {"y": 1}, len({"x": a}.values())
        OrderedDict(x=a, y=1) == OrderedDict(y=1, x=a), deque(xs) == deque(xs[:3]), bool({"x": a}.items())
    """,
    "lists": """
        xs + [a], xs * 2, a * [0], (a,) * 2 + (1,), xs.count(a), xs.index(xs[-1]), (xs + xs).index(xs[0], 1)
        after(xs[:], lambda ys: ys.insert(a - 3, 9)), after(xs[:], lambda ys: ys.pop(a)), after(xs[:], list.reverse)
        after(xs[:], lambda ys: ys.remove(ys[-1])), after(xs[:], lambda ys: ys.extend(ys)), after(xs[:], list.clear)
        after(xs[:], lambda ys: operator.imul(ys, 2) is ys), after(xs[:], lambda ys: operator.iadd(ys, (a,)) is ys)
    """,
    "setting slices": """
        after(xs[:], lambda ys: operator.setitem(ys, slice(a - 2, 2), [7, 8]))
        after(xs[:], lambda ys: operator.setitem(ys, slice(None, -a), ys))
        after(xs[:], lambda ys: operator.setitem(ys, slice(None, None, -2), ys[::2]))
    """,
    "deques": """
        after(deque(xs, 3), lambda queue: queue.appendleft(9)), after(deque(xs), lambda queue: queue.rotate(a - 2))
        after(deque(xs, maxlen=4), lambda queue: queue.extendleft([7, 8])), after(deque(xs), deque.popleft)
        after(deque(xs), lambda queue: queue.insert(1, 9)), deque(xs, 2).copy().maxlen
    """,
    "heaps and bisection": """
        after(pairs[:], heapq.heapify), after(sorted(xs), heapq.heappop), heapq.nlargest(2, pairs, key=SECOND)
        after(sorted(xs), lambda heap: heapq.heappush(heap, a)), after(sorted(xs), lambda ys: heapq.heappushpop(ys, a))
        bisect.bisect(sorted(xs), a), bisect.bisect_left([0.5, 2, 2, 3], a), heapq.nsmallest(a, xs)
        after(sorted(xs), lambda ys: bisect.insort(ys, 2.0)), after(sorted(xs), lambda ys: bisect.insort_left(ys, 2.0))
    """,
    "combinatorics": """
        list(itertools.product(xs[:2], (0, 1))), list(itertools.product(range(a), repeat=2))
        list(itertools.combinations(xs, 3)), list(itertools.permutations(xs[:3], 2))
        list(itertools.combinations_with_replacement(xs[:3], 2))
    """,
    "itertools": """
        list(itertools.chain(xs, [a])), list(itertools.chain.from_iterable(pairs)), list(itertools.accumulate(xs))
        list(itertools.islice(itertools.count(a), 1, 6, 2)), list(itertools.islice(itertools.cycle(xs), 7))
        list(itertools.pairwise(xs)), list(itertools.zip_longest(xs, [1, 2, 3])), list(itertools.repeat(a, a))
        [(x, len(list(run))) for x, run in itertools.groupby(xs)], list(itertools.takewhile(bool, xs))
        list(itertools.starmap(operator.mul, pairs)), list(itertools.compress(pairs, xs))
    """,
    "statistics": """
        statistics.mean(xs), statistics.fmean(xs), statistics.median(xs), statistics.stdev(xs), statistics.pstdev(xs)
    """,
    "classes and conversions": """
        int(a / 2), float(a), bool(a), int(np.float32(a)), int(a > 2), int(("1", "2")[a % 2]), abs(a - 2), pow(a, 2)
        isinstance(a, (float, int)), isinstance(a / 2, int), isinstance(np.int64(a), int), type(a / 1) is float
        type(len).__name__, hasattr({"x": a}.values(), "__len__"), np.int64(a) == word, a.real, pow(a, 2, 3)
    """,
    "tokens": """
        word == "red", word < "h", word.upper(), len(word), word[0], word[-2:], "re" in word, word in ("red", "blue")
        word + "!" == "red!", f"{word}_key" in {"red_key": 1}, {"p0": 1, "p1": 2}[f"p{a % 2}"], "-".join([word, "x"])
        word.startswith("g"), COLOURS.index(word), "abcde"[a], ord(word[0]), word.split("e"), str(a) == "3"
    """,
    "letters": """
        int("".join(str(x % 2) for x in xs), 2), int(str(a * 37)), [int(bit) for bit in format(a, "03b")], len(f"{a}!")
        [int(bit) for bit in bin(a)[2:].zfill(4)], bin(sum(xs)).count("1"), list(np.binary_repr(a, 3)), word[:a] == "bl"
        "11" in "".join("01"[x % 2] for x in xs), chr(65 + a) != "B", "{0:02x}-{1}".format(a * 9, word)[1]
        ",".join(COLOURS[x % 2] for x in xs[:2]) == "red,green"
    """,
    "texts that are only kept": """
        f"{a / 3:.2f} of {word}", "%d and %s" % (a, word), str(a), "{x}".format(x=a), repr(word)
    """,
    "constants": """
        after(list((1, 2)), lambda ys: ys.append(a)), after(np.arange(3), lambda row: row.fill(a)), divmod(7, 2)
        after(sorted((2, 1)), lambda ys: ys.append(a)), np.nonzero([0, 1]), "a b".split(), np.iinfo(np.int8).max
        after({"x": [1]}, lambda row: row.get("x").append(a)), after([[1], [2]], lambda rows: max(rows).append(a))
    """,
}


@pytest.mark.parametrize("topic", EXPRESSIONS)
def test_expressions_agree_with_python(topic):
    listed = ", ".join(EXPRESSIONS[topic].strip().splitlines())
    agree(from_source(SOURCE.format(listed), **NAMES)["Env"], steps=3, rollouts=8)


@pytest.mark.parametrize(
    "expression",
    [
        "list(zip(*[iter(xs)] * 2))",
        "list(zip((draw(9) for _ in xs), (draw(9) for _ in xs)))",
        "sorted([a, np.nan, 1.0, 0.5])",
        "int(str(a - 9))",
        "(nan := a * np.nan) in [nan]",
    ],
)
def test_what_only_python_knows_the_order_or_the_form_of_is_left_to_it(expression):
    agree(from_source(SOURCE.format(f"{expression} if a == 3 else 0"), **NAMES)["Env"], python_steps=True)


@pytest.mark.parametrize(
    "write",
    [
        lambda table: np.add(table, 1, table),
        lambda table: np.clip(table, 1, 2, table),
        lambda table: np.put(table, 0, 5),
        lambda table: np.copyto(table, 7),
        lambda table: table[::-1].sort(),
        lambda table: np.asarray(table).fill(3),
    ],
)
def test_a_call_that_writes_to_a_constant_is_not_made_while_compiling(write):
    class Writing(Base):
        def __init__(self):
            self.table = np.arange(4)

        def act(self, action):
            if self.age == 6:
                write(self.table)
            return self.table.sum(), self.table[0]

    ours, theirs = (play(Writing, compiled=compiled, steps=4, rollouts=3) for compiled in (True, False))
    assert_same(ours.rollouts, theirs.rollouts)
