"""What a step of an env that stays in Python costs besides the env's own: our adapter and acting, in microseconds.

python benchmarks/adapters.py [--only WORD ...]
"""

import argparse
import functools

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from measure import median_seconds, print_head, print_row, use_one_core
from pettingzoo import AECEnv, ParallelEnv

import upswing as up

ENVS, EPISODE = 16, 100
VECTOR, CHOICE = Box(-1, 1, (8,)), Discrete(4)
RECORD = Dict(position=Box(-1, 1, (3,)), speed=Box(-1, 1, (3,), np.float64), gear=Discrete(5))
NESTED = Dict(arm=Dict(angles=Box(-1, 1, (6,)), grip=Discrete(2)), goal=Tuple((Box(-1, 1, (3,)), MultiBinary(4))))
LEGAL = np.array([1, 0, 1, 1], np.int8)


class Idle(gymnasium.Env):
    """It shows one observation again and again, so that nearly all the time is ours."""

    def __init__(self, observation_space=VECTOR, action_space=CHOICE, info=None, mask=None):
        self.observation_space, self.action_space, self.info = observation_space, action_space, info or {}
        self.obs = observation_space.sample() if mask is None else observation_space.sample() | {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.obs, self.info

    def step(self, action):
        self.steps += 1
        return self.obs, 1.0, False, self.steps % EPISODE == 0, self.info


class IdleAgents:
    possible_agents, metadata, obs = ("a", "b", "c"), {}, VECTOR.sample()

    def observation_space(self, agent):
        return VECTOR

    def action_space(self, agent):
        return CHOICE

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)


class IdleTeam(IdleAgents, ParallelEnv):
    def reset(self, seed=None, options=None):
        self.steps, self.agents = 0, list(self.possible_agents)
        return self.each(self.obs), self.each({})

    def step(self, actions):
        self.steps += 1
        is_over = self.steps % EPISODE == 0
        return self.each(self.obs), self.each(1.0), self.each(is_over), self.each(False), self.each({})


class IdleGame(IdleAgents, AECEnv):
    def reset(self, seed=None, options=None):
        self.steps, self.agents, self.agent_selection = 0, list(self.possible_agents), "a"
        self.rewards, self._cumulative_rewards, self.infos = self.each(0), self.each(0), self.each({})
        self.terminations, self.truncations = self.each(False), self.each(False)

    def observe(self, agent):
        return self.obs

    def step(self, action):
        if action is None:
            self._was_dead_step(action)
            return
        self.steps += 1
        self.agent_selection = self.possible_agents[self.steps % 3]
        self.terminations = self.each(self.steps % EPISODE == 0)


class IdleVector(gymnasium.vector.VectorEnv):
    num_envs, single_action_space = ENVS, CHOICE

    def __init__(self, observation_space=VECTOR, info=None):
        self.single_observation_space, self.info = observation_space, info or {}
        self.obs, self.rewards = gymnasium.vector.utils.batch_space(observation_space, ENVS).sample(), np.ones(ENVS)
        self.flags = np.zeros(ENVS, bool), np.ones(ENVS, bool)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.obs, self.info

    def step(self, actions):
        self.steps += 1
        return self.obs, self.rewards, self.flags[0], self.flags[self.steps % EPISODE == 0], self.info


CASES = {
    "Box": Idle,
    "Discrete": functools.partial(Idle, Discrete(16)),
    "Dict of 3": functools.partial(Idle, RECORD),
    "Nested, 4 leaves": functools.partial(Idle, NESTED),
    "Box, 6 keys of info": functools.partial(Idle, info=dict.fromkeys("abcde", 1.0) | {"f": np.zeros(3)}),
    "Mask in the info": functools.partial(Idle, info={"action_mask": LEGAL}),
    "Mask in a Dict": functools.partial(Idle, Dict(observation=VECTOR, action_mask=MultiBinary(4)), mask=LEGAL),
    "Box actions": functools.partial(Idle, action_space=Box(-2, 2, (3,))),
    "MultiDiscrete actions": functools.partial(Idle, action_space=MultiDiscrete([3, 4])),
    "Dict actions": functools.partial(Idle, action_space=Dict(move=Box(-2, 2, (3,)), tool=CHOICE)),
    "Dict of 3, Box actions": functools.partial(Idle, RECORD, Box(-2, 2, (3,))),
    "Vector env": IdleVector,
    "Vector env, Dict of 3": functools.partial(IdleVector, RECORD),
    "Vector env, masks": functools.partial(IdleVector, info={"action_mask": np.tile(LEGAL, (ENVS, 1))}),
    "Team of 3": IdleTeam,
    "Turns of 3": IdleGame,
}


def microseconds(make):
    """For a step of one env: the adapter's time, and that of acting."""
    network = up.Network(hidden=(64, 64), activation="tanh")
    trainer = up.Trainer(make, network=network, num_envs=ENVS, rollout_steps=128, compile_env=False, progress=False)
    collector = trainer._state.source
    rollout, env = collector.collect(), make()
    steps, calls = range(rollout.steps), range(rollout.steps * ENVS // getattr(env, "num_envs", 1))
    env.reset()

    def adapt():
        rollout.clear()
        for t in steps:
            collector.batch.step(rollout, t)

    def play():
        rollout.clear()
        collector._play()

    def alone():
        for _ in calls:
            env.step(0)

    own, adapted, played = (1e6 * each / rollout.ended.size for each in median_seconds(alone, adapt, play, turns=9))
    trainer.close()
    return adapted - own, played - adapted


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="cases whose name has one of these in it")
    options = parser.parse_args()
    use_one_core()
    print_head("Env", "Adapter, us", "Acting", "Both")
    for name, make in CASES.items():
        if any(word in name for word in options.only):
            adapter, acting = microseconds(make)
            print_row(name, f"{adapter:.2f}", f"{acting:.2f}", f"{adapter + acting:.2f}")


if __name__ == "__main__":
    main()
