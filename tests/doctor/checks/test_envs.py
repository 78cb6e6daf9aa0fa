import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv

from upswing.base.errors import EnvError
from upswing.doctor import ProbeEnv, check_env


class Walk(gym.Env):
    """A healthy env with a mask, unless it is given a fault."""

    def __init__(self, fault=None):
        self.fault, self.buffer = fault, np.zeros(2, np.float32)
        bound = np.inf if fault == "huge observation" else 1
        self.observation_space = spaces.Box(-bound, bound, (2,), np.float32)
        self.action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=None if self.fault == "seed" else seed)
        self.time = 0
        return self.buffer.copy() if self.fault == "old reset" else self.observe()

    def step(self, action):
        assert action in (-1, 1), "the mask forbids it"
        self.time += 1
        observation, info = self.observe()
        reward = {"inf reward": np.inf, "huge reward": 1e6, "tiny reward": 1e-9}.get(self.fault, 1.0)
        if self.fault == "old step":
            return observation, reward, False, info
        if self.fault == "crash":
            raise IndexError("off the board")
        return observation, reward, self.time == 6, False, None if self.fault == "info" else info

    def observe(self):
        self.buffer[:] = self.np_random.uniform(-1, 1, 2)
        if self.time == 3:
            self.buffer[1] = {"range": 1.5, "nan": np.nan, "huge observation": 5e4}.get(self.fault, 0)
        changed = {"reuse": self.buffer, "float64": self.buffer.astype(float), "shape": self.buffer[None] + 0}
        stuck = self.time == 6 or (self.time == 3 and self.fault == "mask")
        return changed.get(self.fault, self.buffer.copy()), {"action_mask": np.array([1, 0, 1]) * (not stuck)}


class Pair(ParallelEnv):
    """Two agents, of which one leaves early."""

    possible_agents = ("left", "right")

    def __init__(self, fault=None):
        self.fault, self.spaces = fault, (spaces.Box(0, 9, (1,), np.float32), spaces.Discrete(2))

    def observation_space(self, agent):
        return self.spaces[0]

    def action_space(self, agent):
        return spaces.Discrete(2) if self.fault == "new space" else self.spaces[1]

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.time += 1
        ended = {agent: self.time >= len(agent) for agent in self.agents}
        result = self.observe(), dict.fromkeys(ended, 1.0), ended, dict.fromkeys(ended, False)
        self.agents = [agent for agent in ended if not ended[agent]]
        return *result, {agent: {} for agent in ended}

    def observe(self):
        late = -1 if self.fault == "range" and self.time == 5 else self.time
        return {agent: np.float32([late]) for agent in self.agents}


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ("range", "outside-space", "at step 3: obs[1] is 1.5"),
        ("float64", "outside-space", "float64"),
        ("shape", "outside-space", "[1, 2]"),
        ("reuse", "reused-buffer", "Return a copy"),
        ("seed", "ignored-seed", "from step 0"),
        ("nan", "non-finite", "obs[1] is nan"),
        ("inf reward", "non-finite", "reward is inf"),
        ("huge observation", "badly-scaled", "50000"),
        ("huge reward", "badly-scaled", "reward"),
        ("tiny reward", "badly-scaled", "1e-09"),
        ("old reset", "old-gym-api", "reset()"),
        ("old step", "old-gym-api", "four values"),
        ("mask", "no-legal-action", "at step 3"),
        ("crash", "env-api", "off the board"),
        ("info", "env-api", "`info`"),
    ],
)
def test_each_fault_is_named_in_the_envs_own_file(fault, code, words):
    (finding,) = check_env(Walk(fault), steps=30).findings
    assert (finding.code, finding.file) == (code, __file__)
    assert words in finding.message


@pytest.mark.slow
@pytest.mark.parametrize(
    "env",
    [
        Walk,
        Pair,
        "CartPole-v1",
        "Pendulum-v1",
        "Blackjack-v1",
        "FrozenLake-v1",
        "upswing/RepeatAfterMe-v0",
        "upswing/Levers-v0",
        lambda: ProbeEnv("memory"),
        lambda: ProbeEnv("time-limit"),
    ],
)
def test_a_healthy_env_has_no_finding(env):
    assert check_env(env, steps=100).findings == []


def test_a_teams_fault_names_the_agent():
    (finding,) = check_env(Pair("range"), steps=30).findings
    assert finding.code == "outside-space"
    assert "for 'right', at step 5" in finding.message


def test_pettingzoos_own_checker_is_heard():
    (finding,) = check_env(Pair("new space"), steps=30).findings
    assert finding.code == "env-api"
    assert "same space object" in finding.message


def test_a_class_that_is_no_gymnasium_env_is_old():
    class Old:
        reset = step = lambda self: None

    assert [finding.code for finding in check_env(Old()).findings] == ["old-gym-api"]


@pytest.mark.parametrize("env", ["NoSuchEnv-v0", 3, lambda: gym.make_vec("CartPole-v1", 2)])
def test_what_is_not_one_env_is_refused(env):
    with pytest.raises(EnvError):
        check_env(env)
