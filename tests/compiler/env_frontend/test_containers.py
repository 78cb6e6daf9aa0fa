"""Lists, tuples and deques with values that are known only at run time."""

import heapq
from collections import deque

import numpy as np
import pytest

import upswing as up
from tests.compiler.env_frontend.twins import Base, agree
from upswing.envs.compiled.batch import CompiledEnvs
from upswing.envs.plain import PlainEnvs
from upswing.envs.rollout import Rollout
from upswing.nn.policy import Policy

MIXED = [(0, 1), 2, "three", None, (4.0, (5,)), 6]


class Slices(Base):
    def act(self, action):
        numbers, start, stop = list(range(self.age)), action - 2, [None, -9, -1, 3, 9][self.age % 5]
        parts = [numbers[start:stop:step] for step in (None, -1, 2, action - 5)]
        fixed, cut, grown = (1, "a", 2.5, None, action)[start:stop], numbers.copy(), numbers.copy()
        del cut[start:stop]
        grown[start:stop] = [7] * action
        del numbers[action :: -2 if action % 2 else 3]
        return (
            list(range(self.age)[start:stop]),
            list(zip(*parts[:action], strict=False)),
            numbers,
            parts,
            fixed,
            cut,
            grown,
            list(range(action, -self.age, start or 3)),
        )


class Methods(Base):
    def begin(self):
        self.items = [3, 1]

    def act(self, action):
        items = self.items
        items.insert(action - 2, self.age % 4)
        items.extend(items[:action])
        taken = items.pop(action % len(items))
        if 1 in items:
            items.remove(1)
        items.sort(key=lambda item: item % 3, reverse=action > 2)
        del items[6:]
        place = items.index(3) if 3 in items else None
        return taken, place, items.count(2), items + [action], items * 2, items < [3, action], tuple(items) == (3,)  # noqa: RUF005


class Aliasing(Base):
    def begin(self):
        self.rows = [[0] * 3] * 2 + [[0] * 3]
        self.current = self.rows[0]

    def act(self, action):
        self.current[action % 3] += 1
        self.current = self.rows[action % 3] if action else self.current[:]
        self.rows[2].append(self.age)
        self.cycle = [action]
        self.cycle.append(self.cycle)
        return [row is self.current for row in self.rows], (self.current, self.rows)


class PartsOfTables(Base):
    def __init__(self):
        self.rows, self.arrays = [[0, 0], [1, 1]], {"a": (np.zeros(3),)}
        self.row, self.view = self.rows[0], self.arrays["a"][0][1:]

    def act(self, action):
        self.row[0] += action
        self.view[0] += action
        return self.rows[0][0], self.arrays["a"][0][1]


class ChangesWhileGoneOver(Base):
    def act(self, action):
        shrinking, growing, fixed = list(range(self.age)), [action], [1, 2, 3]
        for number in shrinking:
            if number % 2 == action % 2:
                shrinking.remove(number)
        for number in growing:
            growing.append(number + 1)
            if number > 5:
                break
        for k, number in enumerate(fixed):
            fixed[(k + 1) % 3] += number * action
        return shrinking, growing, fixed


class Queues(Base):
    def begin(self):
        self.recent, self.waiting, self.none = deque([0.5], maxlen=3), deque(), deque(maxlen=0)

    def act(self, action):
        self.recent.append(action) if action % 2 else self.recent.appendleft((action, self.age))
        self.none.append(action)
        self.waiting.extend(range(action))
        self.waiting.rotate(action - 2)
        served = self.waiting.popleft() if self.waiting else None
        return served, list(self.recent), self.recent[-1], sum(self.waiting), 2 in self.waiting


class Events(Base):
    def begin(self):
        self.events = []

    def act(self, action):
        for k in range(action):
            heapq.heappush(self.events, (self.age + k % 2, "ab"[k % 2], self.np_random.random()))
        return [heapq.heappop(self.events) for _ in range(min(2, len(self.events)))]


class Board(Base):
    def begin(self):
        self.board, self.turn = [[" "] * 3 for _ in range(3)], "X"

    def act(self, action):
        if self.board[action % 3][self.age % 3] == " ":
            self.board[action % 3][self.age % 3], self.turn = self.turn, "O" if self.turn == "X" else "X"
        lines = [*self.board, *([row[k] for row in self.board] for k in range(3))]
        return [line[0] == line[1] != " " for line in lines], sum(row.count("X") for row in self.board)


class FromTables(Base):
    def act(self, action):
        grid, place = np.arange(12).reshape(3, 4), np.array([action % 3, 1])
        return MIXED[(action + self.age) % 6], grid[tuple(place)]


@pytest.mark.parametrize(
    "env", [Slices, Methods, Aliasing, PartsOfTables, ChangesWhileGoneOver, Queues, Events, Board, FromTables]
)
def test_compiled_sequences_are_pythons(env):
    agree(env, resumes=True)


class Churn(Base):
    length = 250

    def begin(self):
        self.history, self.by_age, self.seen = [], {}, set()

    def act(self, action):
        entry = [np.full(20, action), (self.age, [action] * action)]
        self.history.append(entry)
        self.by_age[self.age % 40, action] = entry
        self.seen.add((self.age % 50, action))
        self.history[self.age // 2 - 1][1][1].append(self.age)
        if action == 0:
            self.by_age.pop((self.age % 37, 1), None)


def test_growth_and_garbage_collection_keep_every_alias():
    agree(Churn, envs=1, steps=200)


class Link:
    def __init__(self, before):
        self.before = before


class Chain(Base):
    length = 100

    def begin(self):
        self.last = None

    def act(self, action):
        for _ in range(1000):
            self.last = Link([self.last])


def test_a_chain_that_is_longer_than_pythons_stack_is_given_back():
    batch = CompiledEnvs(PlainEnvs([env := Chain()], owned=True), required=True, announce=False)
    batch.reset(rollout := Rollout(Policy(batch.interface, up.Network(())), 2, 1), 0)
    batch.begin(rollout)
    for t in range(2):
        batch.step(rollout, t)
    batch.store()
    link, length = env.last, 0
    while link:
        link, length = link.before[0], length + 1
    assert length == 2000 and not batch.reasons


class ChangedDeque(Base):
    def act(self, action):
        queue = deque(range(3), maxlen=3)
        try:
            for number in queue:
                if number == action:
                    queue.append(0)
        except RuntimeError:
            return "refused"


def test_a_deque_that_changes_while_it_is_gone_over_raises_in_python():
    assert "deque that changes" in agree(ChangedDeque, python_steps=True).in_python[0]
