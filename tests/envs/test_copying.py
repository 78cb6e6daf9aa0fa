"""A batch's own step writes what its adapters' steps write, and refuses what they refuse in the same words."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import upswing as up
from tests import toys
from upswing.base.errors import EnvError
from upswing.envs import vector
from upswing.envs.copying import Copier
from upswing.envs.making import make_envs
from upswing.envs.rollout import Rollout
from upswing.envs.serial import SerialEnvs
from upswing.nn.policy import Policy

STEPS, ENVS = 11, 3
FLAT, CHOICE, PAIR = Box(-1, 1, (4,)), Discrete(3), MultiDiscrete([2, 3])
IMAGE, SHIFTED = Box(0, 255, (6, 7, 3), np.uint8), MultiDiscrete([[3, 4]], start=[[-2, 5]])
NESTED = Dict(
    b=Tuple([Discrete(3, start=2), MultiBinary(2), SHIFTED]), a=Dict(x=Box(-3, 1, (2, 3)), y=Box(0, 9, (), int))
)


class Sampler(gymnasium.Env):
    """Shows samples of its space as `form` gives them, and notes the actions that it is given."""

    def __init__(self, shown=FLAT, taken=CHOICE, form=lambda obs: obs, info=lambda rng: {}, reward=1.0):
        self.observation_space, self.action_space = shown, taken
        self.form, self.info, self.reward, self.actions = form, info, reward, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._sample(), {}

    def step(self, action):
        self.actions.append(action)
        terminated, truncated = self.np_random.random(2) < 0.2
        return self.form(self._sample()), self.reward, terminated, truncated, self.info(self.np_random)

    def _sample(self):
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample()


class Crowd:
    """A team whose members leave, by either flag or by none."""

    possible_agents = ("a", "b", "c")

    def __init__(self, spaces):
        self.spaces, self.actions = dict(zip(self.possible_agents, spaces, strict=True)), []

    def observation_space(self, agent):
        return self.spaces[agent]

    def action_space(self, agent):
        return CHOICE

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        return self._shown()

    def step(self, actions):
        self.actions.append(actions)
        (obs, infos), fates = self._shown(), {agent: self.rng.integers(10) for agent in self.agents}
        self.agents = [agent for agent in self.agents if fates[agent] > 2]
        flags = ({agent: fate == which for agent, fate in fates.items()} for which in (0, 1))
        return obs, fates, *flags, infos

    def _shown(self):
        obs = {agent: self.rng.random(self.spaces[agent].shape) for agent in self.agents}
        return obs, {agent: masks(self.rng) | {"position": self.rng.random(2)} for agent in self.agents}

    def close(self):
        pass


def masks(rng, form=np.int8):
    return {"action_mask": form(np.arange(3) != rng.integers(3)), "cost": rng.random()}


def played(make, step=None, network=None):
    batch = make_envs(make, None, ENVS)
    rollout, rng = Rollout(Policy(batch.interface, network or up.Network()), STEPS, ENVS), np.random.default_rng(0)
    layout = rollout.actions
    rollout.action[:] = rng.normal(size=rollout.action.shape)
    rollout.action[..., layout.discrete] = rng.integers(layout.choices, size=rollout.action[..., layout.discrete].shape)
    rollout.clear()
    batch.reset(rollout, 0)
    for t in range(STEPS):
        (step or type(batch).step)(batch, rollout, t)
    assert rollout.ended.any()
    actions = [env.actions for env in getattr(batch, "envs", ())]
    return rollout.record | {
        "infos": toys.measured(rollout),
        "masked": rollout.masked,
        "given": tuple(map(tuple, actions)),
    }


def assert_twins_agree(make, network=None):
    quick, plain = played(make, network=network), played(make, SerialEnvs.step, network)
    assert [name for name in plain if not data_equivalence(quick[name], plain[name], exact=True)] == []


def in_one_buffer(obs, buffer=np.zeros(4)):  # noqa: B008
    buffer[:] = obs
    return buffer


USUAL = {
    "flat": {},
    "nested": {"shown": NESTED, "taken": NESTED},
    "image": {"shown": Dict(image=IMAGE, gear=CHOICE), "taken": Box(-2, 5, (2,))},
    "shifted": {"shown": Discrete(4, start=-2), "taken": Discrete(4, start=7), "form": int, "reward": np.float32(0.1)},
    "list": {"form": list, "taken": MultiBinary(3), "reward": True, "info": lambda rng: None},
    "number": {"shown": Box(0, 1, (1,)), "form": np.ndarray.item, "info": lambda rng: rng.random(2)},
    "one buffer for all": {"form": in_one_buffer},
    "mask": {"info": masks},
    "mask at times": {"info": lambda rng: masks(rng, list) if rng.random() < 0.5 else {}},
    "mask of floats": {"info": lambda rng: masks(rng, np.float32)},
    "mask in parts": {"taken": PAIR, "info": lambda rng: {"action_mask": (np.int8([0, 1]), masks(rng)["action_mask"])}},
}
ODD = {
    "column": {"form": lambda obs: obs[:, None], "reward": np.ones(1)},
    "wide pixels": {"shown": IMAGE, "form": np.int64},
    "mask of bits": {"taken": MultiBinary(3), "info": masks},
    "nested mask": {
        "taken": Dict(action_mask=CHOICE, other=CHOICE),
        "info": lambda rng: {"action_mask": masks(rng) | {"other": None}},
    },
}
WRONG = {
    "a number for a vector": {"form": lambda obs: 0.5},
    "too short": {"form": lambda obs: obs[:1]},
    "text": {"form": lambda obs: obs.astype(str)},
    "none": {"shown": CHOICE, "form": lambda obs: None},
    "missing key": {"shown": NESTED, "form": lambda obs: {"a": obs["a"]}},
    "scaled pixels": {"shown": IMAGE, "form": lambda obs: obs / 255},
    "reward": {"reward": np.ones(2)},
    "empty mask": {"info": lambda rng: {"action_mask": np.int8([0, 0, rng.random() < 0.8])}},
    "half empty mask": {"taken": PAIR, "info": lambda rng: {"action_mask": np.int8([0, 0, 1, 1, 1])}},
    "short mask": {"info": lambda rng: {"action_mask": np.int8([1])}},
    "mask of logits": {"info": lambda rng: {"action_mask": np.array([0, -np.inf, 0])}},
    "mask of real actions": {"taken": FLAT, "info": masks},
}


@pytest.mark.parametrize("case", USUAL)
def test_the_usual_forms_are_copied_without_help(case, monkeypatch):
    show = Copier.show
    monkeypatch.setattr(Copier, "show", lambda *given: show(*given) or pytest.fail("The copier declined."))
    assert_twins_agree(lambda: Sampler(**USUAL[case]))


@pytest.mark.parametrize("case", ODD)
def test_odd_forms_are_still_taken(case):
    assert_twins_agree(lambda: Sampler(**ODD[case]))


@pytest.mark.parametrize("case", WRONG)
def test_faults_are_told_in_the_same_words(case):
    messages = []
    for step in (None, SerialEnvs.step):
        with pytest.raises(EnvError, match=r"[Ii]n env \d at step") as caught:
            played(lambda: Sampler(**WRONG[case]), step)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize("spaces", [[FLAT] * 3, [FLAT, Box(0, 1, (2,)), FLAT]])
def test_a_team_is_written_alike(spaces):
    assert_twins_agree(lambda: Crowd(spaces), up.Network(comm=up.CommNet(range=1), central_critic=True))


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("case", ["mask", "mask at times"])
def test_a_vector_envs_masks_are_written_alike_at_once_and_one_by_one(mode, case, monkeypatch):
    class Masked(Sampler):
        def reset(self, **arguments):
            return super().reset(**arguments)[0], self.info(self.np_random)

    def make():
        return SyncVectorEnv([lambda: Masked(**USUAL[case])] * ENVS, autoreset_mode=mode)

    quick = played(make)["legal"]
    monkeypatch.setattr(vector, "_write_sound_masks", lambda *given: False)
    assert not quick.all() and np.array_equal(quick, played(make)["legal"])
