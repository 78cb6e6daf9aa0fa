"""Classes as people write them do in compiled code what they do in Python."""

import abc
import copy
import dataclasses
import enum
import functools
import itertools
from collections import namedtuple
from dataclasses import InitVar, dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

from tests.compiler.env_frontend.twins import Base, agree, play

CASES = []


def case(cls):
    CASES.append(cls)
    return cls


class Counting:
    def act(self, action):
        self.count = getattr(self, "count", 0) + 1
        return action


class Doubling(Counting):
    def act(self, action):
        return 2 * super().act(action)

    @classmethod
    def label(cls):
        return cls.__name__

    @staticmethod
    def offset(number):
        return number + 10


class Shifting(Counting):
    def act(self, action):
        return self.__shift() + super(Shifting, self).act(action)  # noqa: UP008

    def __shift(self):
        return self.age


@case
class Mixins(Doubling, Shifting, Base):
    def act(self, action):
        return super().act(action), self.label(), Doubling.offset(action), Shifting.act(self, 1), type(self).__name__

    @classmethod
    def label(cls):
        return super().label() == "Mixins"


class Tank:
    capacity = 6

    def __init__(self, level=0):
        self.level = level

    @property
    def level(self):
        return self._level

    @level.setter
    def level(self, wanted):
        self._level = min(wanted, self.capacity)

    @functools.cached_property
    def first_seen(self):
        return self.level

    @classmethod
    def full(cls):
        return cls(cls.capacity)


@case
class Properties(Base):
    def begin(self):
        self.tank = Tank()

    def act(self, action):
        self.tank.level += action
        if action == 1:
            self.tank.capacity = 20
        if action == 2 and hasattr(self.tank, "first_seen"):
            del self.tank.first_seen
        return self.tank.level, self.tank.first_seen, Tank.full().level


class Capped:
    def __set_name__(self, owner, name):
        self.name = name

    def __get__(self, instance, owner):
        return 7 if instance is None else instance.__dict__.get(self.name, -1)

    def __set__(self, instance, value):
        vars(instance)[self.name] = min(value, 3) + 1


@case
class Descriptors(Base):
    speed = Capped()

    def act(self, action):
        before = self.speed
        self.speed = action
        return before, self.speed, Descriptors.speed


class Proxy:
    def __init__(self, inner):
        object.__setattr__(self, "inner", inner)
        self.__dict__["writes"] = 0

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.inner, name)

    def __setattr__(self, name, value):
        super().__setattr__("writes", self.writes + 1)
        setattr(self.inner, name, value)


@case
class Delegation(Base):
    def begin(self):
        self.proxy = Proxy(Tank(1))

    def act(self, action):
        self.proxy.level += action
        return self.proxy.level, self.proxy.writes


@case
class AskingADelegate(Delegation):
    def act(self, action):
        proxy = self.proxy
        return hasattr(proxy, "level"), hasattr(proxy, "absent"), getattr(proxy, "_hidden", action)


@functools.total_ordering
class Vector:
    __slots__ = "x", "y"

    def __init__(self, x, y):
        self.x, self.y = x, y

    def __add__(self, other):
        return Vector(self.x + other.x, self.y + other.y) if isinstance(other, Vector) else NotImplemented

    def __rmul__(self, factor):
        return Vector(factor * self.x, factor * self.y)

    def __isub__(self, other):
        self.x -= other.x
        return self

    def __neg__(self):
        return -1 * self

    def __abs__(self):
        return abs(self.x) + abs(self.y)

    def __eq__(self, other):
        return (self.x, self.y) == (other.x, other.y) if isinstance(other, Vector) else NotImplemented

    def __lt__(self, other):
        return abs(self) < abs(other)

    def __bool__(self):
        return self.x != 0

    def __float__(self):
        return self.x / 2

    def __iter__(self):
        yield self.x
        yield self.y

    def __call__(self, k):
        return self.y * k


class Shift:
    def __radd__(self, other):
        return other.x + 100


@case
class Operators(Base):
    def begin(self):
        self.at = self.alias = Vector(0, 1)

    def act(self, action):
        move = Vector(action - 2, 1)
        self.at -= move
        x, y = self.at + np.int64(2) * -move
        compared = self.at == move, self.at != move, self.at == 3, self.at >= move, self.at > move
        return x, y, compared, bool(move), float(move), move(3), move + Shift(), max(move, self.at).x


class Shelf:
    def __init__(self):
        self.items = [0, 0, 0]

    def __len__(self):
        return sum(self.items)

    def __getitem__(self, k):
        return self.items[k % 3]

    def __setitem__(self, k, value):
        self.items[k % 3] = value

    def __delitem__(self, k):
        self[k] = 0

    def __contains__(self, value):
        return self.items.count(value)


@case
class Containers(Base):
    def begin(self):
        self.shelf = Shelf()

    def act(self, action):
        self.shelf[action] += 1
        del self.shelf[self.age]
        return len(self.shelf), not self.shelf, 1 in self.shelf, list(reversed(self.shelf))


@dataclass(order=True)
class Job:
    due: int
    size: float = 1.5
    tags: list = field(default_factory=list, compare=False)
    bonus: InitVar[int] = 2
    worth: float = field(init=False, default=0.0)

    def __post_init__(self, bonus):
        self.worth = self.size * bonus


class RushJob(Job):
    def __init__(self, due):
        super().__init__(due - 1, bonus=5)


@dataclass(frozen=True, slots=True)
class Cell:
    row: int
    column: int = field(default=0, kw_only=True)


@case
class Dataclasses(Base):
    def begin(self):
        self.jobs, self.cell, self.seen = [Job(2)], Cell(1), {}

    def act(self, action):
        job = Job(action, size=self.age / 2)
        job.tags.append(action)
        self.jobs = sorted([*self.jobs, job])[:3]
        self.cell = dataclasses.replace(self.cell, column=action)
        self.seen[self.cell] = self.age
        compared = job == Job(action, self.age / 2), job <= self.jobs[0], self.cell != Cell(1), job == self.cell
        return compared, RushJob(action), dataclasses.asdict(self.cell), dataclasses.astuple(self.cell)


class Point(NamedTuple):
    x: int
    y: int = 5

    def __add__(self, other):
        return Point(self.x + other[0], self.y + other[1])

    @property
    def size(self):
        return abs(self.x) + abs(self.y)


class Wrapped(tuple):
    def __new__(cls, x, y):
        return super().__new__(cls, (x % 3, y))


Pair = namedtuple("Pair", "left right")
MOVES = Point(0, 1), Point(1, 0), Point(0, -1), Point(-1, 0), Point(0, 0)


@case
class NamedTuples(Base):
    def begin(self):
        self.at = Point(0)

    def act(self, action):
        self.at += MOVES[action]
        self.wrapped = Wrapped(*self.at)
        pair = Pair._make(self.at)._replace(right=action)
        return self.at.size, MOVES[0].size, MOVES[0] + MOVES[1], pair, pair._asdict(), pair == self.at, pair + pair


class Heading(enum.IntEnum):
    UP, RIGHT, DOWN, LEFT, STAY = range(5)

    def turned(self):
        return Heading((self + 1) % 4)


class Tile(enum.Enum):
    FLOOR, WALL, LAVA = (0, "."), (1, "#"), (5, "~")

    def __init__(self, cost, letter):
        self.cost, self.letter = cost, letter

    @property
    def is_dear(self):
        return self.cost > 1


class Mood(enum.StrEnum):
    CALM, CROSS = "calm", "cross"

    def __invert__(self):
        return Mood.CALM if self == "cross" else Mood.CROSS


class Power(enum.Flag):
    JUMP, SWIM = 1, 2


@case
class Enums(Base):
    def begin(self):
        self.heading, self.powers = Heading.UP, Power(0)

    def act(self, action):
        self.heading = Heading(np.int64(action)).turned() if action else self.heading
        self.powers ^= Power.JUMP if action % 2 else Power.SWIM
        tile, mood = list(Tile)[action % len(Tile)], Mood("calm" if action else "cross")
        about = self.heading.value, self.heading.name, self.heading is Heading.LEFT, self.heading == action
        chosen = np.arange(5)[self.heading], {Heading.UP: 3}.get(self.heading), Tile[tile.name]
        return about, chosen, tile.cost, tile.is_dear, ~mood == "calm", mood.upper(), Power.JUMP in self.powers


def counted(method):
    @functools.wraps(method)
    def wrapper(self, *arguments, **keywords):
        self.calls += 1
        return method(self, *arguments, **keywords)

    return wrapper


def adder(amount):
    def add(number):
        nonlocal amount
        amount += 1
        return number + amount

    return add


@functools.cache
def triangle(number):
    return number * (number + 1) // 2


@functools.singledispatch
def weight(thing):
    return -1


@weight.register
def _(thing: int):
    return thing


HALVE = functools.partial(round, ndigits=1)


@case
class Functions(Base):
    def __init__(self):
        self.calls, self.add, self.moves = 0, adder(3), {0: self.scaled, 1: lambda number: -number}

    @counted
    def scaled(self, number, *, by=2):
        return number * by

    def act(self, action):
        local = functools.partial(self.scaled, by=action)
        dispatched = weight(action if action else None)
        return (
            self.add(action),
            self.moves[action % 2](action),
            local(3),
            triangle(action),
            dispatched,
            HALVE(action / 3),
        )


@case
class LambdasMadeInALoop(Base):
    def __init__(self):
        self.moves = [lambda by=k: self.age * by for k in range(5)]
        self.logs = [lambda action, log=[]: log.append(action) or len(log) for _ in range(2)]

    def act(self, action):
        return self.moves[action](), self.logs[action % 2](action)


@case
class KeptPartial(Base):
    def __init__(self):
        self.limit = functools.partial(min, 3)

    def act(self, action):
        return self.limit(action)


class Shape(abc.ABC):
    @abc.abstractmethod
    def area(self): ...


class Square(Shape):
    def __new__(cls, side):
        made = super().__new__(cls)
        made.corners = 4
        return made

    def __init__(self, side):
        self.side = side

    def area(self):
        return self.side**2


class Doubled(type):
    def __call__(cls, size):
        return super().__call__(2 * size)


class Line(metaclass=Doubled):
    def __init__(self, size):
        self.size = size

    def area(self):
        return 0 * self.size


@case
class Polymorphism(Base):
    def begin(self):
        self.shapes, self.notes = [], SimpleNamespace(total=0)

    def act(self, action):
        self.shapes.append((Square if action % 2 else Line)(action))
        self.notes.total += sum(shape.area() for shape in self.shapes)
        last = self.shapes[-1]
        asked = isinstance(last, Shape), isinstance(last, int | Line), type(last) is Line, callable(last)
        return asked, getattr(last, "corners", 0), self.notes.total


@case
class NamesMadeAtRunTime(Base):
    def begin(self):
        self.stock_0 = self.stock_1 = 0

    def on_even(self):
        return 2

    def on_odd(self):
        return 1

    def act(self, action):
        name = f"stock_{action % 2}"
        setattr(self, name, getattr(self, name) + action)
        return getattr(self, "on_" + ("odd" if action % 2 else "even"))()


class Board:
    def __init__(self):
        self.grid, self.history, self.tank, self.unused = np.zeros(5), {"moves": [[0]]}, Tank(), "kept"


@case
class Copies(Base):
    def begin(self):
        self.board = Board()

    def act(self, action):
        shallow, deep = copy.copy(self.board), copy.deepcopy(self.board)
        self.board.grid[action] += 1
        self.board.history["moves"][0].append(action)
        self.board.tank.level += 1
        deep.extra = action
        return shallow, deep, copy.deepcopy(Point(action)), copy.copy(Cell(action))


MAP = np.asarray(["S.#", "..G"], dtype="c")


@case
class ConstantMaps(Base):
    def __init__(self):
        self.names = np.array([["ace", "two"], ["ten", "six"]])

    def act(self, action):
        row, column = action % 2, action % 3
        read = MAP[row, column] in b"GH", MAP[row][column], bytes(MAP[row, column]) == b"G", MAP[row] == b"."
        picked = self.names.ravel()[[action % 4, 0]]
        return read, picked[0] == picked[1], picked.tolist(), "ten" in self.names[row], self.names[:, row].shape


@case
class BoardOfLetters(Base):
    def __init__(self):
        self.start = np.array([list("-#-"), list("---"), list("--#")])

    def begin(self):
        self.board = self.same = self.start.copy()
        self.row, self.marks = self.board[1], np.full(3, "--")

    def act(self, action):
        self.board[action % 3][self.age % 3] = "XO"[action % 2]
        self.row[0], self.marks[action % 3] = "long", "long"
        if action == 4:
            self.same[self.board == "X"] = "x"
            self.board[2] = np.fliplr(self.board).diagonal()
        won = np.all(self.board == "O", 0), (np.diag(self.board) != "-").sum(), np.argwhere(self.board == "#")
        return won, [list(row) for row in self.board.T], np.isin(self.board, ["X", "O"]), np.roll(self.marks, 1)


@case
class GridOfObjects(Base):
    def begin(self):
        self.grid = np.empty((2, 3), object)
        self.tanks = np.array([[Tank(row + column) for column in range(5)] for row in range(2)])

    def act(self, action):
        if (tank := self.grid[action % 2, action % 3]) is None:
            self.grid[action % 2, action % 3] = tank = Tank()
        tank.level += self.tanks[self.age % 2, action].level
        self.sides = np.array(["XO"[action % 2], "-"]), np.full(2, Tile.WALL)[action % 2]
        return [one.level for one in self.grid.flatten() if one], self.grid == None, len(self.grid)  # noqa: E711


@case
class InstanceOverride(Base):
    def __init__(self):
        self.bonus = lambda action: action + 50

    def bonus(self, action):
        return 0

    def act(self, action):
        return self.bonus(action)


@pytest.mark.parametrize("env", CASES)
def test_it_compiles_and_agrees_with_python(env):
    agree(env)


class Locked:
    __slots__ = ("x",)


def _set(owner, name):
    setattr(owner, name, 1)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: _set(Cell(1), "row"),
        lambda: _set(Locked(), "y"),
        lambda: _set(Point(1), "size"),
        lambda: Locked(1),
        lambda: Locked().x,
        lambda: Shape(),
        lambda: Heading(9),
        lambda: Pair(1, 2, 3),
        lambda: Pair(1, 2)._replace(middle=3),
        lambda: Job(1) < Cell(1),
        lambda: Vector(1, 1) + 1,
        lambda: next([1]),
        lambda: "age " + np.random.randint(3),
    ],
)
def test_what_python_refuses_is_refused(mistake):
    class Mistaken(Base):
        def act(self, action):
            return mistake() if self.age == 5 else 0

    with pytest.raises(Exception) as raised:
        mistake()
    with pytest.raises(Exception) as compiled:
        play(Mistaken, compiled=True)
    assert raised.type in (compiled.type, type(compiled.value.__cause__))
    assert "only Python raises" not in str(compiled.value)


def test_envs_whose_tables_differ_only_in_their_types_each_keep_their_own():
    tables = itertools.cycle([{1: [1]}, {1: [1.0]}])

    class Reading(Base):
        def __init__(self):
            self.table = copy.deepcopy(next(tables))

        def act(self, action):
            return self.table[1][0] * action

    agree(Reading)


class Table:
    def __init__(self):
        self.rng, self.pile = np.random.default_rng(0), [0]
        self.same_pile = self.pile


@pytest.mark.parametrize("use", ["dropped", "kept", "drawn from", "changed"])
def test_what_only_python_can_copy_matters_only_if_the_copy_is_kept_or_it_is_used(use):
    class Looking(Base):
        def __init__(self):
            self.table = Table()

        def act(self, action):
            before = copy.deepcopy(self.table)
            self.table.pile[0] += action
            if use == "kept" and self.age == 3:
                self.before = [before]
            if use == "changed" and self.age == 3:
                before.pile[0] = -1
                return before.same_pile[0]
            return before.rng.random() if use == "drawn from" and self.age == 3 else before.pile[0]

    agree(Looking, python_steps=use != "dropped")


def test_a_copy_keeps_a_part_that_is_held_twice_as_one():
    class Aliased(Base):
        def act(self, action):
            row = [action]
            made = copy.deepcopy([row, row] if self.age == 3 else [row, [0]])
            made[0].append(1)
            return made

    agree(Aliased, python_steps=True)
