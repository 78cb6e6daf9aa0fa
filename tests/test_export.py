import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import upswing as up
from tests import toys
from upswing.base.errors import ConfigError
from upswing.envs.making import make_env
from upswing.export import ExportedPolicy, export_onnx

SMALL = {"hidden": (8,), "memory_size": 8}


def opinionated(env, network):
    """An agent with statistics of its own, whose actions depend on everything that it is shown."""
    trainer = toys.trainer(env, up.PPO(epochs=1), network, engine="torch")
    trainer.step()
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in trainer.policy.parameters():
            weight += 0.4 * torch.randn_like(weight)
    return trainer.agent()


class Exported:
    """Carries a model's state from call to call, as a user of the file would."""

    def __init__(self, agent, path, **options):
        export_onnx(agent, path, **options)
        self.session = onnxruntime.InferenceSession(path)
        self.inputs = {port.name: port.shape[1:] for port in self.session.get_inputs()}
        # Not zeros: `start` alone must clear it.
        self.state = {name: np.ones((1, *shape), np.float32) for name, shape in self.inputs.items() if "state" in name}

    def __call__(self, **given):
        feed = {name: np.asarray(value)[None] for name, value in given.items() if name in self.inputs} | self.state
        names = [port.name for port in self.session.get_outputs()]
        results = dict(zip(names, self.session.run(None, feed), strict=True))
        self.state = {name: results.pop(f"next_{name}") for name in self.state}
        return {name: result[0] for name, result in results.items()}


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["lstm", "gru", up.GTrXL(window=5, qk_norm=True)], ids=["lstm", "gru", "gtrxl"])
def test_onnx_runtime_agrees_over_whole_episodes(memory, tmp_path):
    agent, env = opinionated("Pendulum-v1", up.Network(memory=memory, **SMALL)), make_env("Pendulum-v1")
    model, actions = Exported(agent, tmp_path / "model.onnx"), []
    for seed in range(2):
        obs, start, ended = env.reset(seed=seed)[0], True, False
        agent.reset()
        while not ended:
            actions.append(agent.act(obs))
            np.testing.assert_allclose(model(obs=obs, start=start)["action"], actions[-1], atol=2e-4, strict=True)
            (obs, _, _, ended, _), start = env.step(actions[-1]), False
    assert len(np.unique(actions)) > 50

    feed = {"obs": np.tile(obs, (5, 1)), "start": np.ones(5, bool)}
    feed = {name: feed.get(name, np.zeros((5, *shape), np.float32)) for name, shape in model.inputs.items()}
    agent.reset()
    np.testing.assert_allclose(model.session.run(None, feed)[0], [agent.act(obs)] * 5, atol=2e-4)


@pytest.mark.slow
def test_nested_spaces_masks_and_looking_back(tmp_path):
    seen = Dict(at=Box(5, 9, (2, 2), np.float64), mode=Discrete(4, start=2), pixels=Box(0, 255, (9, 9, 3), np.uint8))
    taken = Tuple([Discrete(3, start=-1), Box(2, 5, (2,)), MultiDiscrete([2, 4]), MultiBinary(1)])
    network = up.Network(previous_action=True, previous_reward=True, **SMALL)
    agent = opinionated(lambda: toys.Random(seen, taken), network)
    model, rng = Exported(agent, tmp_path / "model.onnx", mask=True), np.random.default_rng(0)
    seen.seed(0)
    for step in range(40):
        if start := step % 8 == 0:
            agent.reset()
        obs, mask, reward = seen.sample(), rng.random(11) < 0.6, np.float32(rng.normal())
        mask[[rng.integers(3), 3, rng.integers(5, 9), 10]] = True
        got = model(**{f"obs.{key}": part for key, part in obs.items()}, mask=mask, reward=reward, start=start)
        assert taken.contains(tuple(got.values())) and mask[got["action.0"] + 1]
        for i, expected in enumerate(agent.act(obs, mask=mask, reward=reward)):
            np.testing.assert_allclose(got[f"action.{i}"], expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "network",
    [
        up.Network(comm=up.CommNet(), **SMALL),
        up.Network(comm=up.CommNet(symbols=3, range=1.0, neighbours=False), memory="lstm", **SMALL),
    ],
    ids=["vectors", "symbols-in-range-with-memory"],
)
def test_a_team_whose_agents_come_and_go(network, tmp_path):
    class Steering(toys.Shifts):
        def action_space(self, agent):
            return Box(-50, 50, (2,))

    env = Steering({"a": (0, 3), "b": (0, 9), "c": (2, 7), "d": (5, 9)})
    agent = opinionated(lambda: Steering(env.shifts), network)
    model, names = Exported(agent, tmp_path / "model.onnx"), env.possible_agents
    for _ in range(2):
        (obs, info), before = env.reset(), []
        agent.reset()
        while env.agents:
            actions = agent.act({name: obs[name] for name in env.agents}, info=info)
            got = model(
                obs=[obs.get(name, np.full(2, 99, np.float32)) for name in names],
                present=[name in env.agents for name in names],
                start=[name not in before for name in names],
                position=np.array([[i, 0, 0] for i in range(4)], np.float32),
            )
            for name, action in actions.items():
                np.testing.assert_allclose(got["action"][names.index(name)], action, atol=2e-3)
            before = env.agents
            obs, *_, info = env.step(actions)


def test_agents_with_different_spaces_get_tensors_of_their_own():
    class Unlike(toys.Shifts):
        def observation_space(self, agent):
            return Box(-9, 9 + (agent == "a"), (2,))

        def action_space(self, agent):
            return Discrete(3) if agent == "a" else MultiDiscrete([4, 5])

    env = Unlike({"a": (0, 9), "b": (0, 9)})
    agent = opinionated(lambda: Unlike(env.shifts), up.Network(previous_action=True, **SMALL))
    module, obs = ExportedPolicy(agent.policy, masked=False), env.reset()[0]
    assert (list(module.examples), module.output_names[:2]) == (
        ["obs.a", "obs.b", "start", "state_0"],
        ["action.a", "action.b"],
    )
    state = torch.zeros(1, 2, 3)
    while env.agents:
        start, actions = torch.full((1, 2), env.clock == 0), agent.act(obs)
        a, b, state = module(*(torch.from_numpy(obs[name])[None] for name in "ab"), start, state)
        assert (a.item(), b[0].tolist()) == (actions["a"], actions["b"].tolist())
        obs = env.step(actions)[0]


@pytest.mark.slow
def test_what_cannot_be_exported_is_named(tmp_path):
    class Branching(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    agent = toys.trainer("Pendulum-v1", None, up.Network(encoder=lambda _: Branching(3, 4))).agent()
    with pytest.raises(ConfigError, match=r"must end in \.onnx"):
        export_onnx(agent, tmp_path / "config.json")
    with pytest.raises(ConfigError, match="cannot take a mask"):
        export_onnx(agent, tmp_path / "model.onnx", mask=True)
    with pytest.raises(ConfigError, match="a branch on a tensor's value"):
        export_onnx(agent, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
