"""Sets of rows, the pointer, a user's own head, and masks over pairs."""

import math
from functools import partial

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence
from torch import nn

import upswing as up
from tests import toys
from upswing.cli import main
from upswing.export import export_onnx

POINTER = up.Entities("rows", pointer=True)


class Nearest(gymnasium.Env):
    """Pays for picking the row that is nearest to the aim. It refuses to pick padding."""

    def __init__(self, form="padded", fewest=2, most=5):
        self.form, self.fewest, self.most = form, fewest, most
        rows = (
            Sequence(Box(0, 99, (2,)), stack=form == "stack") if form in ("stack", "tuple") else Box(0, 99, (most, 2))
        )
        flags = {"here": MultiBinary(most)} if form == "flags" else {}
        self.observation_space, self.action_space = Dict(rows=rows, aim=Box(0, 99, (1,)), **flags), Discrete(most)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count, self.aim = self.np_random.integers(self.fewest, self.most + 1), self.np_random.uniform(10, 50)
        self.rows = self.np_random.uniform(10, 50, (self.most, 2)).astype(np.float32)
        here, obs = np.arange(self.most) < self.count, {"aim": np.float32([self.aim])}
        if self.form == "padded":
            return obs | {"rows": self.rows * here[:, None]}, {"action_mask": here}
        if self.form == "flags":
            return obs | {"rows": self.rows, "here": here.astype(np.int8)}, {}
        return obs | {"rows": self.rows[: self.count] if self.form == "stack" else tuple(self.rows[: self.count])}, {}

    def step(self, action):
        assert action < self.count
        reward = float(action == np.abs(self.rows[: self.count, 0] - self.aim).argmin())
        obs, info = self.reset()
        return obs, reward, True, False, info


def network_for(form, **more):
    return up.Network(entities=up.Entities("rows", pointer=True, present="here" if form == "flags" else None), **more)


def shaken(trainer):
    """Its agent, with weights that tell rows well apart."""
    if not trainer.steps:
        trainer.step()  # For the inputs' statistics.
    agent = trainer.agent()
    torch.manual_seed(0)
    for weight in agent.policy.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    return agent


@pytest.mark.slow
def test_the_pointer_learns_and_holds_on_sets_that_it_never_saw():
    def scores(network, *envs):
        trainer = up.Trainer(Nearest, network=network, seed=0, progress=False, compile_env=True)
        trainer.train(30_000)
        return [up.evaluate(trainer.agent(), env, episodes=300).mean for env in envs]

    same, larger = scores(network_for("padded"), Nearest, partial(Nearest, "padded", 9, 12))
    assert same > 0.9 and larger > 0.75
    assert scores(None, Nearest)[0] < same - 0.1


@pytest.mark.parametrize("form", ["padded", "flags", "stack", "tuple"])
def test_neither_order_nor_padding_matters(form):
    agent = shaken(toys.trainer(partial(Nearest, form), network=network_for(form), engine="torch"))
    obs, info = Nearest(form, 3, 3).reset(seed=0)
    chances, value = agent.probabilities(obs, info=info)[:3], agent.value(obs)
    assert np.ptp(chances) > 0.01

    order = [2, 0, 1]
    turned = obs | {"rows": tuple(obs["rows"][k] for k in order) if form == "tuple" else obs["rows"][order]}
    if form in ("padded", "flags"):
        turned["rows"] = np.concatenate([turned["rows"], np.full((4, 2), 7 * (form == "flags"))])
        turned |= {"here": np.arange(7) < 3} if form == "flags" else {}
    mask = np.arange(7) < 3 if form == "padded" else None
    assert agent.probabilities(turned, mask=mask)[:3] == pytest.approx(chances[order], abs=1e-5)
    assert agent.value(turned) == pytest.approx(value, abs=1e-4)


def test_zeros_at_the_end_are_padding_unless_a_mask_or_training_has_shown_them_to_be_rows():
    env, rows = partial(toys.Random, Box(0, 1, (4, 1), np.int8), Discrete(4)), np.int8([[0], [1], [0], [0]])
    trainer = toys.trainer(env, network=up.Network(entities=up.Entities(pointer=True)), engine="torch")
    assert (trainer.agent().probabilities(rows) > 0).tolist() == [1, 1, 0, 0]
    assert (trainer.agent().probabilities(rows, mask=np.int8([0, 1, 1, 0])) > 0).tolist() == [0, 1, 1, 0]
    assert trainer.agent().probabilities(0 * rows).min() > 0
    trainer.step()
    assert trainer.agent().probabilities(rows).min() > 0


@pytest.mark.slow
def test_an_empty_set_is_exported_too(tmp_path):
    env = partial(toys.Random, Sequence(Box(0, 1, (2,)), stack=True), Box(-1, 1, (1,)))
    agent = shaken(toys.trainer(env, network=up.Network(entities=up.Entities()), engine="torch"))
    export_onnx(agent, tmp_path / "a.onnx")
    for rows in (np.zeros((0, 2), np.float32), np.float32([[0, 0], [0.5, 1]])):
        (action,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"obs": rows[None]})
        assert action[0] == pytest.approx(agent.act(rows), abs=1e-5)


def test_statistics_are_of_the_rows_that_are_present():
    trainer = toys.trainer(Nearest, network=network_for("padded"), rollout_steps=64, engine="torch")
    trainer.step()
    assert trainer.policy.inputs.entities.mean.tolist() == pytest.approx([30, 30], abs=2)


@pytest.mark.parametrize(("form", "memory"), [("padded", "gru"), ("stack", None)])
def test_both_engines_and_compiled_envs_learn_alike(form, memory):
    def weights(**how):
        trainer = toys.trainer(partial(Nearest, form), up.PPO(epochs=1), network_for(form, memory=memory), **how)
        trainer.train(32)
        return toys.weights(trainer.policy)

    torch.testing.assert_close(weights(engine="native", compile_env=True), weights(engine="torch"), atol=3e-4, rtol=0)


def test_an_agent_keeps_its_memory_as_it_makes_room():
    trainer = toys.trainer(partial(Nearest, "stack"), network=network_for("stack", memory="gru"), engine="torch")
    grows, roomy = shaken(trainer), shaken(trainer).resized(16)
    small, large = Nearest("stack").reset(seed=0)[0], Nearest("stack", 11, 11).reset(seed=1)[0]
    assert grows.act(small) == roomy.act(small)
    assert grows.probabilities(large) == pytest.approx(roomy.probabilities(large), abs=1e-6)
    batch = {"aim": np.stack([small["aim"], large["aim"]]), "rows": (small["rows"], large["rows"])}
    roomy.reset()
    assert roomy.act_batch(batch)[1] == roomy.act(large)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["padded", "stack"])
def test_the_exported_model_takes_any_number_of_rows(form, tmp_path):
    trainer = toys.trainer(partial(Nearest, form), network=network_for(form), engine="torch")
    trainer.step()
    export_onnx(agent := shaken(trainer), tmp_path / "a.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    for seed, most in enumerate((1, 5, 5, 9, 30)):
        obs, info = Nearest(form, 1, most).reset(seed=seed)
        given = {f"obs.{key}": part[None] for key, part in obs.items()} | (
            {"mask": info["action_mask"][None]} if info else {}
        )
        assert session.run(None, given)[0][0] == agent.act(obs, info=info)


def test_a_run_with_entities_resumes_repeats_and_goes_on_with_more_rows(tmp_path):
    env, first = "tests.nn.test_entities:Nearest", tmp_path / "first"
    flags = ["--engine", "torch", "--no-progress", "--compile-env", "False"]
    sizes = ["--steps", "16", "--num-envs", "2", "--rollout-steps", "8"]
    assert (
        main(["train", env, "--entities-key", "rows", "--entities-pointer", "--run-dir", str(first), *flags, *sizes])
        == 0
    )
    assert main(["train", env, "--config", str(first), "--run-dir", str(tmp_path / "again"), *flags]) == 0
    assert torch.equal(*(toys.weights(up.load(tmp_path / name).policy) for name in ("first", "again")))
    assert up.Trainer.resume(first, env, progress=False).policy.network.entities == POINTER
    larger = toys.trainer(partial(Nearest, most=9), init_from=first, engine="torch")
    assert torch.equal(toys.weights(larger.policy), toys.weights(up.load(first).policy))
    assert larger.step()["updates"] == 1


@pytest.mark.parametrize(
    ("env", "network", "message"),
    [
        (partial(Nearest, "stack"), up.Network(), r"obs\['rows'\] is a Sequence.*Entities\('rows'\)"),
        (Nearest, up.Network(entities=up.Entities("row")), "has 'aim', 'rows'"),
        (Nearest, up.Network(entities=up.Entities("aim", pointer=True)), "1 rows .* has 5 choices"),
        (Nearest, up.Network(entities=POINTER, previous_action=True), "order of the entities"),
        (partial(Nearest, "stack", 5), up.Network(entities=up.Entities("rows", most=4)), "5 rows, .* room for 4"),
        (Nearest, up.Network(head=lambda size, space: nn.Linear(size, 2)), r"Expected \[3, 5\]: 5 logits"),
        (Nearest, up.Network(pairs=True), "needs the action MultiDiscrete"),
    ],
)
def test_what_does_not_fit_is_named(env, network, message):
    with pytest.raises(up.UpswingError, match=message):
        toys.trainer(env, network=network, engine="torch")


class OwnNoise(nn.Module):
    """A Gaussian whose deviation depends on the state."""

    def __init__(self, size, space):
        super().__init__()
        self.read = nn.Linear(size, 2 * space.shape[0])

    def forward(self, x):
        return self.read(x)

    def choose(self, outputs, noise):
        mean, log_std = outputs.chunk(2, -1)
        return mean if noise is None else mean + log_std.exp() * noise

    def score(self, outputs, action):
        mean, log_std = outputs.chunk(2, -1)
        log_prob = -0.5 * ((action - mean) / log_std.exp()).square() - log_std - 0.5 * math.log(math.tau)
        return log_prob.sum(-1), log_std.sum(-1)


@pytest.mark.parametrize("head", [OwnNoise, lambda size, space: nn.Linear(size, 2)], ids=["distribution", "means"])
def test_an_own_head_trains_alike_on_both_engines_and_loads(head, tmp_path):
    env, network = partial(toys.Random, None, Box(-1, 1, (2,))), up.Network(head=head)
    native = toys.trainer(env, up.PPO(epochs=1), network, engine="native", run_dir=tmp_path)
    plain = toys.trainer(env, up.PPO(epochs=1), network, engine="torch")
    before = toys.weights(native.policy.action_head.module)
    native.train(32), plain.train(32)
    torch.testing.assert_close(toys.weights(native.policy), toys.weights(plain.policy), atol=3e-4, rtol=0)
    assert not torch.equal(toys.weights(native.policy.action_head.module), before)
    assert up.load(tmp_path, network=network).act(np.ones(3)) == pytest.approx(native.agent().act(np.ones(3)))
    with pytest.raises(up.UpswingError, match="your own head"):
        up.load(tmp_path)


class Pairs(gymnasium.Env):
    """It refuses an illegal pair, and pays for the second choice that goes with the first."""

    def __init__(self, n=3, m=4):
        self.observation_space, self.action_space, self.shape = Box(0, 1, (n, m)), MultiDiscrete([n, m]), (n, m)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.legal = self.np_random.random(self.shape) < 0.4
        self.legal[-1, 0] = True
        return self.legal.astype(np.float32), {"action_mask": self.legal}

    def step(self, action):
        assert self.legal[action[0], action[1]]
        obs, info = self.reset()
        return obs, float(action[1] == action[0] + 1), True, False, info


def test_two_masks_of_two_in_a_list_are_one_for_each_choice_and_an_array_is_asked_about():
    class Each(toys.Random):
        def action_masks(self):
            return [[True, True], [True, False]]

    trainer = toys.trainer(partial(Each, None, MultiDiscrete([2, 2])), engine="torch")
    trainer.step()
    assert trainer.rollout.action.flatten(0, 2).amax(0).tolist() == [1, 0]
    with pytest.warns(up.UpswingWarning, match="read as the legal pairs"):
        toys.trainer(partial(Pairs, 2, 2), engine="torch")


@pytest.mark.filterwarnings("ignore:The mask is an array")
@pytest.mark.parametrize("shape", [(3, 4), (2, 2)])
def test_the_second_choice_is_drawn_given_the_first(shape):
    agent = shaken(toys.trainer(partial(Pairs, *shape), engine="torch"))
    _, info = Pairs(*shape).reset(seed=3)
    head, legal = agent.policy.action_head, np.zeros(shape[0] + math.prod(shape), bool)
    head.layout.write_mask(info["action_mask"], legal)
    outputs = head(
        0.3 * torch.randn(1, 64, generator=torch.Generator().manual_seed(0)), torch.from_numpy(legal)[None]
    ).detach()
    every = torch.cartesian_prod(*map(torch.arange, shape)).float()
    log_prob, entropy = head.score(outputs.expand(len(every), -1), every)
    drawn = head.choose(outputs.expand(20_000, -1), torch.rand(20_000, 2, generator=torch.Generator().manual_seed(0)))
    shares = (drawn[:, None] == every).all(-1).float().mean(0)
    assert ((shares > 0).numpy() == info["action_mask"].ravel()).all()
    torch.testing.assert_close(log_prob.exp(), shares, atol=0.01, rtol=0)
    assert entropy[0].item() == pytest.approx(-torch.xlogy(shares, shares).sum().item(), abs=0.02)


@pytest.mark.parametrize("entities", [None, up.Entities(pointer=True)], ids=["dense", "pointer"])
def test_pairs_are_kept_on_both_engines_and_in_onnx(entities, tmp_path):
    network = up.Network(entities=entities)
    native = toys.trainer(Pairs, up.PPO(epochs=1), network, engine="native", compile_env=True)
    plain = toys.trainer(Pairs, up.PPO(epochs=1), network, engine="torch")
    native.train(32), plain.train(32)
    torch.testing.assert_close(toys.weights(native.policy), toys.weights(plain.policy), atol=3e-4, rtol=0)
    export_onnx(agent := shaken(plain), tmp_path / "a.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    for seed in range(8):
        obs, info = Pairs(6 if entities else 3).reset(seed=seed)
        (action,) = session.run(None, {"obs": obs[None], "mask": info["action_mask"][None]})[0]
        assert action.tolist() == agent.act(obs, info=info).tolist() and info["action_mask"][tuple(action)]


def test_the_first_choice_is_weighed_by_the_pairs_that_it_leaves_open():
    agent = toys.trainer(Pairs, engine="torch").agent()
    agent.policy.action_head.linear.bias.data[3:] = torch.tensor([9, 0, 0, 0, 5, 0, 0, 0, 0, 0, 0, 0])
    legal = np.ones((3, 4), bool)
    assert agent.act(np.zeros((3, 4)), mask=legal).tolist() == [0, 0]
    legal[0, 0] = False
    assert agent.act(np.zeros((3, 4)), mask=legal).tolist() == [1, 0]


def test_pairs_are_found_in_a_vector_env_and_in_recorded_episodes():
    trainer = toys.trainer(gymnasium.vector.SyncVectorEnv([Pairs] * 2), engine="torch")
    trainer.step()
    episodes = up.record(trainer.agent(), Pairs, episodes=4, seed=0)
    assert episodes[0]["infos"]["action_mask"].shape == (2, 3, 4)
    assert toys.trainer(Pairs, up.Cloning(), data=episodes, engine="torch").step()["log_likelihood"] > -3
    episodes[1]["infos"]["action_mask"][0][tuple(episodes[1]["actions"][0])] = False
    with pytest.raises(up.UpswingError, match=r"episode 1 .* mask"):
        toys.trainer(Pairs, up.Cloning(), data=episodes)
