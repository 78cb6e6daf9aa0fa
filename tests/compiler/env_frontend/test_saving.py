"""An env's state goes through a checkpoint into a new env, which then plays on as the old one would have."""

import dataclasses
import json
import threading

import numpy as np
import pytest

from tests.compiler.env_frontend.twins import Base, agree, play


@dataclasses.dataclass(frozen=True)
class Card:
    suit: str
    rank: int


DECK = [Card(suit, rank) for suit in "ab" for rank in range(5)]


class Machine:
    def __init__(self, number, env):
        self.load, self.speeds, self.env, self.draws = 0, [1, number], env, np.random.default_rng(number)
        self.label, self.lock = {"name": f"machine {number}"}, env.lock  # Which compiled code never uses.


class Factory(Base):
    length = 40

    def __init__(self):
        self.lock, self.grid = threading.Lock(), np.zeros((3, 4))
        self.fixed, self.row = {7: Machine(7, self)}, self.grid[1]
        self.queue = [Machine(number, self) for number in range(3)]

    def act(self, action):
        self.queue.append(self.queue.pop(action % 3))
        self.current = self.queue[0] if action else self.fixed[7]
        self.current.load += self.current.speeds[1] + self.current.draws.integers(3) + self.current.env.age
        self.row[action % 4] += 1
        return self.grid[::-1, 1]


class Cards(Base):
    length = 40

    def begin(self):
        self.hand = []

    def act(self, action):
        self.hand.append(DECK[self.np_random.integers(10)])
        return self.hand[action % len(self.hand)] is DECK[3]


@pytest.mark.parametrize("env", [Factory, Cards])
def test_objects_that_move_keep_all_that_they_hold(env):
    agree(env, resumes=True, rollouts=3)


def test_a_setting_of_the_new_env_is_kept():
    class Scaled(Base):
        def __init__(self, scale=1):
            self.scales = {"now": scale}

        def act(self, action):
            return self.scales["now"]

    old, new = (
        play(lambda scale=scale: Scaled(scale), compiled=True, steps=steps).batch for scale, steps in ((1, 5), (2, 1))
    )
    assert new.load_state(old.state())
    with new.objects() as envs:
        assert (envs[0].age, envs[0].result, envs[0].scales) == (3, 1, {"now": 2})


@pytest.mark.parametrize(
    "node",
    [
        ["constant", "os.system"],
        ["new", "subprocess.Popen", None, {}],
        ["view", ["new", None, ["<i8", [1], "C"], "AQAAAAAAAAA="], "|O", [1], 0, [8]],
        ["at", ["absent"]],
    ],
)
def test_a_checkpoint_cannot_name_what_the_env_does_not_have(node):
    batch = play(Cards, compiled=True, steps=2, rollouts=1).batch
    state = json.loads(batch.state())
    fields = next(contents for _, contents in state["envs"][0] if "result" in contents)
    fields["result"] = node
    assert not batch.load_state(json.dumps(state))
