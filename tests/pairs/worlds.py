"""One toy world with any spaces, masks, a set of rows and a cost: for one agent, for three at once, or in turn."""

import copy
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple
from pettingzoo import ParallelEnv
from pettingzoo.utils.conversions import parallel_to_aec

SPACES = {
    "choice": (Box(-1, 1, (3,)), Discrete(4, start=-1)),
    "real": (Discrete(5), Box(-2, 3, (2,))),
    "image": (Box(0, 255, (2, 6, 7), np.uint8), MultiDiscrete([2, 3])),
    "nested": (Dict(a=Tuple((Box(0, 1, (2,)), Discrete(3))), b=MultiBinary(2)), Dict(c=Discrete(3), d=Box(0, 1, (1,)))),
}
MASK_SIZES = {"choice": (4,), "image": (2, 3), "nested": (3,)}
VIEWS = 8
LENGTH, COST = 5, 15  # Of each episode.
LOW, HIGH = 100, 101  # Of the numbers in a row: so far from padding that any of it would show in their mean.


class Alone(gymnasium.Env):
    """It refuses an action that is outside its space, ruled out or points at no row. Episodes end in both ways.

    With `entities`, rows stand beside the `rest` of the observation: a Sequence for "set", and flagged for "pointer".
    """

    def __init__(self, space, masks=False, entities=False, has_cost=False):
        rest, self.action_space = copy.deepcopy(SPACES[space])
        rest.seed(0)
        self.views = [rest.sample() for _ in range(VIEWS)]  # Three agents' `sample` would be too much code to compile.
        self.space, self.sizes = space, MASK_SIZES[space] if masks else ()
        self.entities, self.has_cost, self.most = entities, has_cost, 2 if space == "image" else 4
        rows = {
            "set": {"rows": Sequence(Box(0, HIGH, (3,)), stack=True)},
            "pointer": {"rows": Box(0, HIGH, (self.most, 3)), "here": MultiBinary(self.most)},
        }
        self.observation_space = Dict(rest=rest, **rows[entities]) if entities else rest

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self._show()

    def step(self, action):
        assert self.action_space.contains(action) and self.allows(action), action
        self.age += 1
        ended, by_itself = self.age == LENGTH, bool(self.np_random.integers(2))
        obs, info = self._show()
        if self.has_cost:
            info["cost"] = float(self.age)
        return obs, self.np_random.normal(), ended and by_itself, ended and not by_itself, info

    def allows(self, action):
        if self.space == "real":
            return True
        chosen = {"choice": lambda: [action + 1], "image": lambda: action, "nested": lambda: [action["c"]]}[
            self.space
        ]()
        if self.entities == "pointer" and chosen[0] >= self.count:
            return False
        return not self.sizes or all(part[choice] for part, choice in zip(self.mask, chosen, strict=True))

    def _show(self):
        obs = self.views[self.np_random.integers(VIEWS)]
        self.mask = [self.np_random.permutation(size) > 0 for size in self.sizes]
        if self.entities:
            self.count = int(self.np_random.integers(1, self.most + 1))
            rows = self.np_random.uniform(LOW, HIGH, (self.most, 3)).astype(np.float32)
        if self.entities == "set":
            obs = {"rest": obs, "rows": rows[: self.count]}
        if self.entities == "pointer":
            here = np.arange(self.most) < self.count
            obs = {"rest": obs, "rows": rows * here[:, None], "here": here.astype(np.int8)}
            if self.sizes:
                self.mask[0][0] = True  # It may be the only row.
        return obs, {"action_mask": np.concatenate(self.mask)} if self.sizes else {}


class Together(ParallelEnv):
    metadata: ClassVar = {"name": "together"}
    render_mode = None

    def __init__(self, *form):
        self.worlds = {agent: Alone(*form) for agent in "abc"}
        self.possible_agents = list(self.worlds)

    def observation_space(self, agent):
        return self.worlds[agent].observation_space

    def action_space(self, agent):
        return self.worlds[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.worlds)
        seeds = [None if seed is None else 3 * seed + number for number in range(3)]
        return self._by_agent([world.reset(seed=each) for world, each in zip(self.worlds.values(), seeds, strict=True)])

    def step(self, actions):
        results = self._by_agent([world.step(actions[agent]) for agent, world in self.worlds.items()])
        self.agents = [] if self.worlds["a"].age == LENGTH else self.agents
        return results

    def _by_agent(self, results):
        return tuple(dict(zip(self.worlds, part, strict=True)) for part in zip(*results, strict=True))


def in_turn(*form):
    return parallel_to_aec(Together(*form))


def episodes(space, entities, count=8):
    """Of random play, with Minari's keys."""
    env = Alone(space, False, entities)
    env.action_space.seed(0)
    for seed in range(count):
        first = env.reset(seed=seed)[0]
        actions, seen, rewards, terminations, truncations, _ = zip(
            *(_any_step(env) for _ in range(LENGTH)), strict=True
        )
        yield {
            "observations": _stacked(env.observation_space, [first, *seen]),
            "actions": _stacked(env.action_space, actions),
            "rewards": np.array(rewards),
            "terminations": np.array(terminations),
            "truncations": np.array(truncations),
        }


def _any_step(env):
    while not env.allows(action := env.action_space.sample()):
        pass
    return action, *env.step(action)


def _stacked(space, items):
    utils = gymnasium.vector.utils
    return utils.concatenate(space, items, utils.create_empty_array(space, len(items)))
