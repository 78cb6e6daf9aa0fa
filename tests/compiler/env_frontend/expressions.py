"""Compiles a table of expressions into one function, and compares each with Python on many drawn operands.

A line of a table is some statements and then an expression. `OPERANDS` says what its names are. The result must
have Python's type and value, the operands must end as in Python, and what raises in Python must be left to it.
A mark before a line says how often else it may be left to Python: `?` sometimes, `!` always. `~` allows for rounding.
"""

import ast
import copy
import math
import random
import warnings

import numpy as np

from tests.compiler.env_frontend.twins import from_source
from upswing.compiler.env_frontend.compiling import CompiledStep
from upswing.compiler.env_frontend.emit.rules import call
from upswing.compiler.env_frontend.state.heap import Arenas
from upswing.compiler.kernels import heaps

REALS = [0.0, -0.0, 1.0, -1.0, 0.5, 1.5, 2.5, -2.5, 0.2, 2.675, 0.125, -7.0, 3.0, 1e-3, 255.9, 12345.678]
EXTREMES = [math.nan, math.inf, -math.inf, 1e308, -1e200, 5e-324, 2.0**53, 2.0**63, -(2.0**63), 3e9]
WHOLE = [0, 1, -1, 2, -2, 3, 7, -7, 10, 63, 64, 127, 128, 255, 256, -129]
HUGE = [2**31, 2**53 + 1, 2**62, 2**63 - 1, -(2**63), -(2**40) - 1]


def one_of(pool, cls=lambda number: number):
    return lambda rng: cls(rng.choice(pool))


def array_of(draw, shape, dtype=float):
    return lambda rng: np.array([draw(rng) for _ in range(math.prod(shape))]).astype(dtype).reshape(shape)


def real(rng):
    return rng.uniform(-3, 3)


def between(least, most):
    return lambda rng: rng.randint(least, most)


def ragged(draw, make=np.array):
    return lambda rng: make([draw(rng) for _ in range(rng.randint(0, 5))])


OPERANDS = {
    # Python's numbers: with extremes, ordinary, and small.
    "x y": one_of(REALS + EXTREMES),
    "r s": one_of(REALS),
    "u": lambda rng: rng.uniform(0.05, 0.95),
    "i j": one_of(WHOLE + HUGE),
    "k l": between(-4, 4),
    "n": between(1, 3),
    "t b": one_of([True, False]),
    "mixed": one_of([1, 2, 0.5, 3.0, True]),
    # NumPy's numbers.
    "f4 g4": one_of(REALS + EXTREMES, np.float32),
    "f8": one_of(REALS + EXTREMES, np.float64),
    "b1": one_of([True, False], np.bool_),
    **{
        f"{code} {code}_": one_of(WHOLE + HUGE, lambda number, code=code: np.int64(number).astype(code))
        for code in ("i1", "u1", "i4", "i8", "u8")
    },
    # Arrays.
    "v w": array_of(real, (5,)),
    "v3 w3": array_of(real, (3,)),
    "v4": array_of(real, (5,), np.float32),
    "odd": array_of(one_of([0.0, 1.0, -2.5, 0.5, 1.5, 3.0, math.nan, math.inf, -math.inf]), (5,)),
    "long": array_of(one_of([0.1, 0.2, 0.7, 1e3]), (37,)),
    "ints": array_of(between(-3, 3), (5,), int),
    "counts": array_of(between(0, 4), (5,), int),
    "bytes1": array_of(between(0, 255), (5,), np.uint8),
    "mask": array_of(between(0, 1), (5,), bool),
    "m": array_of(real, (3, 5)),
    "square": array_of(real, (3, 3)),
    "grid": array_of(between(0, 3), (3, 5), np.int8),
    "cube": array_of(between(-9, 9), (2, 3, 5), int),
    "place": array_of(between(-1, 2), (2,), int),
    "some": ragged(real),
    # Lists of any length.
    "floats": ragged(real, list),
    "wholes": ragged(between(-3, 3), list),
    "numbers": ragged(one_of([1, 2, 3, 0.5]), list),
    "rows": lambda rng: [np.array([real(rng), real(rng)]) for _ in range(rng.randint(1, 4))],
    # Generators.
    "new": lambda rng: np.random.default_rng(rng.getrandbits(32)),
    "old": lambda rng: np.random.RandomState(rng.getrandbits(32)),
    "own": lambda rng: random.Random(rng.getrandbits(32)),
}
DRAWS = {name: draw for names, draw in OPERANDS.items() for name in names.split()}


class Trial:
    """Its attributes are a line's number, the operands and the result."""


class Table:
    def __init__(self, lines, *, trials=12, **names):
        self.lines = [line.strip() for line in (lines.strip().splitlines() if isinstance(lines, str) else lines)]
        self._trials, self._names, self._play = trials, {"math": math, "random": random, **names}, None

    def check(self, line):
        number, marks = self.lines.index(line), line[: len(line) - len(line.lstrip("?!~"))]
        self._play = self._play or self._compile()
        rng, compiled = random.Random(line), 0
        for _ in range(self._trials):
            ours = self._trial(self._operands[number], rng, number)
            given, theirs = copy.deepcopy(vars(ours)), copy.deepcopy(ours)
            reason, error = self._run(ours), None
            with warnings.catch_warnings(action="ignore"):
                try:
                    self._play(theirs)
                except Exception as raised:
                    error = raised
            if reason:
                assert error or marks.strip("~"), f"{reason} for {given}"
                continue
            compiled += 1
            assert not error, f"only Python raises {error!r} for {given}"
            assert are_same(vars(ours), vars(theirs), "~" in marks), f"{vars(ours)} != {vars(theirs)} for {given}"
        assert bool(compiled) != ("!" in marks), reason

    def _compile(self):
        self._operands, source = [], []
        for number, line in enumerate(self.lines):
            tree = ast.parse(line.lstrip("?!~ "))
            self._operands.append(names := sorted({getattr(node, "id", "") for node in ast.walk(tree)} & DRAWS.keys()))
            body = [f"{name} = trial.{name}" for name in names] + [ast.unparse(each) for each in tree.body]
            source += [f"def line_{number}(trial):", *(f"    {each}" for each in body[:-1]), f"    return {body[-1]}"]
        source.append("def play(trial):")
        source += [
            f"    if trial.line == {k}:\n        trial.result = line_{k}(trial)\n        return"
            for k in range(number + 1)
        ]
        play = from_source("\n".join(source), **self._names)["play"]
        # The samples show every form that an operand takes, so that none is taken for a constant.
        rng, names = random.Random(0), sorted({name for names in self._operands for name in names})
        samples = [self._trial(names, rng, k) for k in range(2)]
        self._envs = samples + [self._trial([name], rng, 0) for name in names for _ in range(8)]
        self._step = CompiledStep(self._envs, [self._envs], lambda trial: call(play, trial))
        self._scratch = Arenas(1, self._step.capacity)
        return play

    def _trial(self, names, rng, number):
        trial = Trial()
        with np.errstate(all="ignore"):
            vars(trial).update({name: DRAWS[name](rng) for name in names}, line=number)
        return trial

    def _run(self, trial):
        """The reason, if it is left to Python."""
        step, self._envs[0] = self._step, trial
        if not step.load([0]):
            step.widen()
        step.read_links()
        words = np.zeros(heaps.WORDS, np.int64)
        words[heaps.ENTRY], words[heaps.LINKS] = step.entry, step.links.ctypes.data
        heaps.play(words, step.heaps[:1], self._scratch.first, 0, np.arange(1))
        if words[heaps.REASON]:
            return step.reasons[words[heaps.REASON] - 1]
        return step.store([0])


def are_same(a, b, rounds):
    if type(a) is not type(b):
        return isinstance(a, str) and a == b
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(are_same(a[key], b[key], rounds) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(are_same(*pair, rounds) for pair in zip(a, b, strict=True))
    if isinstance(a, np.random.Generator):
        return a.bit_generator.state == b.bit_generator.state
    if isinstance(a, np.random.RandomState):
        return are_same(a.get_state(), b.get_state(), rounds)
    if isinstance(a, random.Random):
        return a.getstate() == b.getstate()
    if hasattr(a, "equals"):
        return a.equals(b)
    a, b = np.asarray(a), np.asarray(b)
    if (a.dtype, a.shape) != (b.dtype, b.shape) or a.dtype.kind != "f":
        return (a.dtype, a.shape) == (b.dtype, b.shape) and (a == b).all()
    if rounds:
        tolerance = 1e-11 if a.dtype == float else 1e-5
        return np.allclose(a, b, tolerance, tolerance / 10, equal_nan=True)
    return ((a == b) & (np.signbit(a) == np.signbit(b)) | np.isnan(a) & np.isnan(b)).all()
