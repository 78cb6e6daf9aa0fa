"""Dicts and sets with keys that are known only at run time."""

import dataclasses
import enum
import random
from collections import Counter, OrderedDict, defaultdict

import numpy as np
import pytest

from tests.compiler.env_frontend.twins import Base, agree
from upswing.compiler.env_frontend.state.hash_tables import refill, table_of


class Side(enum.Enum):
    LEFT, RIGHT = 1, 2


class Level(enum.IntEnum):
    LOW, HIGH = 1, 2


@dataclasses.dataclass(frozen=True)
class Cell:
    x: int


class Piece:
    pass


KEYS = [1, 1.0, True, np.int64(1), Level.LOW, Side.LEFT, "1", None, (1, 2), (1.0, 2), (1,), (), 0.1, np.float32(0.1)]
KEYS += [-1, -2, -0.0, 2.5e-310, 1e300, ("a", (None, 1))]
PRICES = {(k, k % 7): k * k for k in range(300)}


class MixedKeys(Base):
    length = 40

    def begin(self):
        self.counts, self.seen = {}, set()

    def act(self, action):
        key = KEYS[self.np_random.integers(len(KEYS))]
        self.counts[key] = self.counts.get(key, 0) + 1
        self.seen.add(key) if action else self.seen.discard(key)
        return list(self.seen), self.counts.pop(action, None), {1: "a", 0.1: "b", (1, 2): "c"}.get(key)


class Agents(Base):
    def begin(self):
        self.agents = [f"player_{k}" for k in range(6)]
        self.places, self.done = (
            {agent: [k, 0] for k, agent in enumerate(self.agents)},
            dict.fromkeys(self.agents, False),
        )

    def act(self, action):
        rewards = dict.fromkeys(self.agents, 0)
        for agent in self.agents:
            self.places[agent][1] += action
            rewards[agent] += 0.5 * self.places[agent][0]
            self.done[agent] = sum(self.places[agent]) > 12
        self.agents = [agent for agent in self.agents if not self.done[agent]]
        best = max(rewards, key=rewards.get, default=None)
        return rewards, best, all(self.done.values()), {agent: {"alive": agent in self.agents} for agent in self.done}


class Methods(Base):
    def begin(self):
        self.table = {"size": 3, "name": "a"}

    def act(self, action):
        table = self.table
        table.setdefault(action, []).append(self.age)
        table.update({self.age + 10: None}, size=table.get("size", 0) + 1)
        last = table.popitem() if action == 1 else None
        copy, options = {**table, "name": action}, {"a": action, "b": 2}
        if action == 4:
            table.clear()
        del options["b"]
        return last, copy, list(table.items()), copy == table, table | options, PRICES.get((self.age * 9, action))


class Subclasses(Base):
    def begin(self):
        self.lists, self.ones, self.recent = defaultdict(list), defaultdict(lambda: 1), OrderedDict()

    def act(self, action):
        self.lists[action % 3].append(self.ones[self.age % 2, action])
        self.recent[action] = self.age
        self.recent.move_to_end(float(action), last=self.age % 3 > 0)
        return self.recent.popitem(last=False) if len(self.recent) > 3 else self.lists.get(7), self.lists.copy()


class Counting(Base):
    def begin(self):
        self.stock = Counter(wood=1)

    def act(self, action):
        hand = Counter(self.np_random.integers(4, size=6).tolist())
        self.stock.update(["wood", "ore"][: action % 3])
        self.stock["gold"] -= action
        del hand[action]
        return hand, hand[9], hand.most_common(2), hand.total(), list(self.stock.elements())


class ObjectsAsKeys(Base):
    def begin(self):
        self.pieces, self.moved, self.visits = [Piece() for _ in range(5)], set(), {}

    def act(self, action):
        self.visits[Cell(action)] = self.visits.get(Cell(action), 0) + 1
        self.moved.add(self.pieces[action])
        found = [piece in self.moved for piece in self.pieces], Cell(action) in {Cell(1)}, {frozenset([action]): 1}
        if self.age % 2:
            self.moved.clear()
        return found


class OrderOfSets(Base):
    length = 60

    def begin(self):
        self.members = {1, 9, 17, 25}

    def act(self, action):
        members, numbers = self.members, self.np_random.integers(-40, 200, size=6).tolist()
        if action == 0:
            members.difference_update(range(0, 200, 1 + self.age % 3))
        elif action == 1:
            return [members.pop() for _ in range(len(members) // 3)]
        elif action == 2:
            members.update(set(numbers))
        else:
            members.update(numbers)
        return list(members), [k * 8 for k in members.copy()]


class Cache(Base):
    """Entries leave from both ends and from the middle, so that gaps come and are closed."""

    length = 90

    def begin(self):
        self.entries = OrderedDict((k, -k) for k in range(20))

    def act(self, action):
        self.entries[self.age + 20] = action
        key = list(self.entries)[action * 3 % len(self.entries)]
        self.entries.move_to_end(key)
        return [self.entries.popitem(last=action == 1) for _ in range(action % 3) if len(self.entries) > 1]


class SetAlgebra(Base):
    def act(self, action):
        a, b = ({8 * int(k) for k in self.np_random.integers(30, size=size)} for size in (5 * action, self.age))
        made = [a | b, a & b, a - b, a ^ b]
        a.intersection_update(range(0, 200, 16))
        return [list(each) for each in made], list(a), a <= b, a == b, a.isdisjoint(b)


@pytest.mark.parametrize("env", [Agents, Methods, Subclasses, Counting, ObjectsAsKeys, SetAlgebra])
def test_compiled_dicts_and_sets_are_pythons(env):
    agree(env, resumes=True)


@pytest.mark.parametrize("env", [MixedKeys, OrderOfSets, Cache])
def test_keys_and_their_order_are_pythons_over_long_episodes(env):
    agree(env, steps=100, resumes=True)


class RarePaths(Base):
    def act(self, action):
        table = dict.fromkeys(range(self.age), 0)
        try:
            for key in table:
                if key == 2 and action == 0:
                    del table[key]
        except RuntimeError:
            return "refused"
        key = float("nan") * self.age if action == 1 else 0.5
        table[key] = 1
        return len([piece for piece in {Piece()}]) if action == 2 else key in table  # noqa: C416


def test_what_only_python_knows_is_played_by_python():
    reasons = " ".join(agree(RarePaths, python_steps=True, steps=32).in_python)
    assert all(each in reasons for each in ("dict that changes", "not a number", "set of objects"))


def test_a_set_is_rebuilt_slot_for_slot():
    draws, members = random.Random(0), set()
    for _ in range(300):
        members |= {8 * draws.randrange(200) for _ in range(draws.randrange(9))}
        members -= set(range(0, draws.randrange(1600), draws.choice([8, 64, 512])))
        members and members.pop()
        refill(copy := {"stale"}, list(members), table_of(members))
        assert table_of(copy) == table_of(members) and list(copy) == list(members)
