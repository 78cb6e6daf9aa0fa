"""Control flow. Each env is played compiled and in Python, and all that it holds must agree."""

import contextlib
import dataclasses
from typing import NamedTuple

import numpy as np
import pytest

from tests.compiler.env_frontend.twins import Base, agree
from upswing.compiler.env_frontend.emit.ir import code


class Branches(Base):
    def note(self, value):
        self.order.append(value)
        return value

    def act(self, action):
        self.order = []
        if action == 0:
            kind = None
        elif action < 3:
            kind = "low" if self.age % 2 else 0.5
        else:
            kind = action, self.age
        chained = self.note(1) < self.note(action) <= self.note(3) != self.note(self.age)
        either = self.note(action % 2) or self.note(kind) and self.note(7)  # noqa: RUF021
        return kind, chained, either, not (action and self.age > 3), {action} == {1}, action in {1, 2, self.age}


class Loops(Base):
    def search(self, wanted):
        for row in range(self.age):
            for column in range(row):
                if column == 1:
                    continue
                if row * column == wanted:
                    return row, column
                if column > 3:
                    break
            else:
                self.rows += 1
        return None

    def act(self, action):
        self.rows, left = 0, 3 * action + self.age
        while left > 2:
            left -= 3
            if left == 4:
                break
        else:
            left = -left
        return self.search(action + 4), left


class CarriedVariables(Base):
    def act(self, action):
        value, pair, vector, odd = 0, (0, 1), np.zeros(2), (1, 2)
        for k in range(self.age):
            value = [value + 1, 0.5, np.float32(2)][(k + action) % 3]
            pair, vector = (pair[1], pair[0] + pair[1]), vector + k
            odd = None if k == action else (k, odd is None)
            if k:
                value += previous  # noqa: F821
            if k % 3 == 0:
                latest = k
            previous = k * action  # noqa: F841
        return value, pair, vector, odd, latest, k


class Comprehensions(Base):
    def act(self, action):
        k, last = "outer", -1
        rows = [[k * j for j in range(k) if j != action] for k in range(self.age)]
        flat = [(last := item) + 1 for row in rows if row for item in row if item % 2 == 0]
        lazy = (item + action for item in flat)
        action += 10
        return k, rows, last, list(lazy), {len(row): row for row in rows}, {len(row) for row in rows}


class Generators(Base):
    def neighbours(self, place):
        self.started += 1
        for step in (-1, 1):
            if place + step > 5:
                return
            yield place + step
        yield from range(place)
        self.finished += 1

    def act(self, action):
        self.started = self.finished = 0
        unused, found = self.neighbours(0), []  # noqa: F841
        for place in self.neighbours(action + 2):
            if place == self.age:
                break
            found += [other for other in self.neighbours(place) if other != action]
        return found, next((place for place in self.neighbours(action) if place > 3), None)


class Countdown:
    def __init__(self, start):
        self.left = start

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return self.left


class Squares:
    def __getitem__(self, k):
        if k == 4:
            raise IndexError(k)
        return k * k


class Iterators(Base):
    def act(self, action):
        counter = Countdown(action + 2)
        for number in counter:
            if number == self.age:
                break
        return list(counter), list(Squares())


class Closures(Base):
    def act(self, action):
        total, scale = 0, 1

        def twice(function):
            return lambda number: function(function(number))

        @twice
        def add(number, step=action):
            nonlocal total
            total += number * scale + step
            return total

        for scale in range(self.age):
            add(scale)
        late = [lambda: k for k in range(3)]  # noqa: B023
        self.kept = lambda number: number + 1
        chosen = (lambda: total) if action % 2 else (lambda: scale)
        return total, [each() for each in late], self.kept(action), chosen()


class Unpacking(Base):
    def act(self, action):
        numbers = list(range(action + 2))
        first, *middle, last = numbers
        (a, b), [c, *rest] = np.array([action, 2]), (self.age, 1, 2)
        numbers[0], numbers[-1] = numbers[-1], numbers[0]
        k = 0
        k, numbers[k] = 1, 9
        self.place = np.array([1, action]) if action % 2 else (action, 2)
        return first, middle, last, a, b, c, rest, (*middle, *rest), numbers, divmod(*self.place) if action else None


class OrderOfAssignment(Base):
    def bump(self):
        self.count += 10
        self.items = [5, 5]
        return 1

    def act(self, action):
        self.count, self.items = action, [action, 0]
        before = self.items
        self.count += self.bump()
        self.items = before
        self.items[self.count % 2] += self.bump()
        alias = before
        alias += [action]
        del self.items[0], alias
        return before


class Aliases(Base):
    """Lists that need no memory are merged where paths meet, which must not part two names for one of them."""

    def pair(self, action):
        shared = [0]
        if action > 2:
            return shared, shared
        return shared, [0]

    def act(self, action):
        first, second = self.pair(action)
        first[0] = 7
        a, b = [1], [2]
        chosen = a if action % 2 else b
        chosen[0] = 8
        keys = {1: 0} if action else {1.0: 0}
        return second[0], a[0], b[0], next(iter(keys))


class Point(NamedTuple):
    x: int
    y: int


@dataclasses.dataclass
class Wall:
    height: int


class Patterns(Base):
    def act(self, action):
        subjects = None, Point(action, 2), [1, action, 3, 4], {"move": action}, Wall(action), "up", action, (action, 0)
        number = rest = None
        match subjects[(self.age + action) % 8]:
            case None | "up":
                found = 0
            case Point(0 | 1 as number, y=2):
                found = 1
            case [number, *rest, 4] if rest[0] > 1:
                found = 2
            case {"move": number} | Wall(number) if number % 2:
                found = 3
            case int(number) | (number, 0):
                found = 4
            case _:
                found = 5
        return found, number, rest


class BlockedError(ValueError):
    pass


class Handlers(Base):
    def begin(self):
        self.costs, self.row = {0: 1}, [4, 5]

    def move(self, action):
        self.moves += 1
        if action == 4:
            raise BlockedError(f"{action} is blocked")
        assert action != 3, "not this one"
        return self.row[action] + self.costs[action]

    def careful(self):
        with contextlib.suppress(IndexError):
            yield 2

    def act(self, action):
        self.moves, stage = 0, 0
        try:
            try:
                stage = 1
                stage = self.move(action)
            except KeyError:
                self.costs[action] = self.age
            else:
                stage += self.row[self.age % 3]
        except (IndexError, AssertionError):
            stage = -stage
        except ValueError:
            stage = None
        try:
            for index in self.careful():
                self.row[index - action] += 1
        except IndexError:
            return "outside"
        return stage


class Counting:
    def __init__(self):
        self.entered = self.left = 0

    def __enter__(self):
        self.entered += 1
        return self.entered

    def __exit__(self, *_):
        self.left += 1


class WaysOut(Base):
    def begin(self):
        self.manager = Counting()

    def act(self, action):
        self.passed = []
        for k in range(self.age):
            try:
                with self.manager as depth, np.errstate(all="ignore"):
                    if k == action:
                        continue
                    if k == action + 3:
                        break
                    if depth % 7 == 0:
                        return len(self.passed)
            finally:
                self.passed.append(k)
        return None


class FloodFill(Base):
    def begin(self):
        self.walls = self.np_random.random((5, 6)) < 0.3

    def reveal(self, y, x):
        if not (0 <= y < 5 and 0 <= x < 6) or self.walls[y, x] or self.seen[y, x]:
            return 0
        self.seen[y, x] = True
        return 1 + sum(self.reveal(y + dy, x + dx) for dy, dx in ((0, 1), (1, 0), (0, -1), (-1, 0)))

    def act(self, action):
        self.seen, calls, path = np.zeros((5, 6), bool), 0, []

        def split(number, extra=None):
            nonlocal calls
            calls += 1
            path.append(number)
            if number < 2:
                return number, extra
            low, high = split(number - 1), split(number - 2, 0.5)
            return low[0] + high[0] + number, high[1]

        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        return self.reveal(action, self.age % 6), split(action + 2), calls, path, fibonacci(18)


class RepeatedCalls(Base):
    """`survey` is long enough to be compiled once for its three calls."""

    def survey(self, start, scale):
        if start == 3:
            return None
        row, shared = np.arange(4) * scale, [start]
        for k in (1, 2, 3, 4, 5, 6, 7, 8, 9, 10):
            row = (row + k * start) % 7
        self.calls += 1
        return {"row": row, "both": (shared, shared)}

    def act(self, action):
        self.calls = 0
        first, second = self.survey(int(action), 2), self.survey(self.age, 2)
        if second:
            second["both"][0].append(1)
        return first, second, self.survey(self.age + 1, 2)


def test_a_long_function_is_compiled_once_for_all_its_calls():
    agree(RepeatedCalls)
    assert code.text("step").count("define") > 1


@pytest.mark.parametrize(
    "env",
    [
        *(Branches, Loops, CarriedVariables, Comprehensions, Generators, Iterators, Closures, Unpacking),
        *(OrderOfAssignment, Aliases, Patterns, Handlers, WaysOut, FloodFill),
    ],
)
def test_compiled_control_flow_is_pythons(env):
    agree(env, resumes=True)


class Quiet(Base):
    verbose = False

    def act(self, action):
        if action == 2 and self.verbose:
            print("two")


def test_a_flag_that_is_off_prunes_its_branch_wherever_it_stands():
    agree(Quiet)
    assert not [reason for reason in code.dead_ends if "print" in reason]


class RarePaths(Base):
    def depth(self, number):
        return self.depth(number - 1) + 1 if number else 0

    def rare(self, action):
        if action == 0:
            return self.depth(600 if self.age == 2 else 3)
        if action == 1:
            try:
                return [1][self.age % 2]
            finally:
                self.cleaned = self.age
        if action == 3 and self.age == 1:
            raise IndexError
        if action == 2 and self.age > 3:
            found = 1
        numbers = (k for k in range(3))
        return found if action == 2 else [sum(numbers) for _ in range(self.age * (action - 3))]

    def act(self, action):
        try:
            return self.rare(action)
        except (IndexError, NameError) as error:
            return type(error).__name__


def test_what_cannot_be_exact_is_played_by_python():
    reasons = " ".join(agree(RarePaths, python_steps=True, steps=32).in_python)
    assert all(
        each in reasons for each in ("deep recursion", "out of range", "name found", "name error", "more than once")
    )
