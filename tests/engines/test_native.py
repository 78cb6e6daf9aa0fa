"""The native engine against autograd, over odd sizes, random resets, absences and masks."""

import copy
import os
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from numpy.testing import assert_allclose

import upswing as up
from tests import toys
from upswing.agents.sources.acting import draw_noise, make_noise
from upswing.engines.native import blocks
from upswing.engines.native.engine import NativeEngine
from upswing.engines.torch.engine import TorchEngine
from upswing.engines.torch.transfers import read_numbers
from upswing.objectives.minibatches import Passes

MIXED_OBS = Dict(a=Box(-1, 1, (5,)), b=Discrete(23), c=MultiBinary(2))
MIXED_ACTION = Tuple([Box(-1, 1, (2,)), MultiDiscrete([3, 19]), Discrete(2, start=4)])
N, Comm = up.Network, up.CommNet
CASES = {
    "mlp": (N(hidden=(33, 17)),),
    "wide": (N(hidden=(150, 64), activation="relu"), Box(-1, 1, (37,)), Box(-1, 1, (3,))),
    "choices": (N(hidden=(64,)), Box(-1, 1, (9,)), MultiDiscrete([1, 8, 24, 25])),
    "linear": (N(hidden=()), MIXED_OBS, Discrete(2)),
    "mixed": (N(hidden=(3, 21), shared=True, previous_action=True, previous_reward=True), MIXED_OBS, MIXED_ACTION),
    "embedding": (N(hidden=(19,)), Discrete(41), Discrete(1001)),
    "lstm": (N(hidden=(9,), memory="lstm", memory_size=21),),
    "lstm shared": (N(hidden=(), memory="lstm", memory_size=32, shared=True), MIXED_OBS, MIXED_ACTION),
    "gru": (N(hidden=(18,), memory="gru", memory_size=19, activation="relu"),),
    "gru narrow": (N(hidden=(), memory="gru", memory_size=1, shared=True),),
    "rnn": (N(hidden=(5,), memory="rnn", memory_size=17),),
    "lru": (N(hidden=(5,), memory="lru", memory_size=17),),
    "mingru": (N(hidden=(5,), memory="mingru", memory_size=17),),
    "gtrxl": (N(hidden=(), memory=up.GTrXL(layers=2, window=5, feedforward=9), memory_size=12, shared=True),),
    "gtrxl with qk_norm": (N(hidden=(), memory=up.GTrXL(window=5, qk_norm=True), memory_size=12, shared=True),),
    "own cell": (N(hidden=(), memory=toys.Leaky, shared=True),),
    "own encoder": (N(hidden=(), encoder=up.nn.EmbeddingSum, shared=True), MultiDiscrete([5, 7])),
    "pictures": (N(hidden=(), shared=True), Dict(a=Box(0, 255, (23, 26, 3), np.uint8), b=Box(-1, 1, (2,)))),
    "board": (N(hidden=(), shared=True), Box(0, 1, (6, 7, 2))),
    "team": (N(hidden=(7,), memory="gru", memory_size=6), None, None, 3),
    "comm": (N(hidden=(7,), memory_size=18, comm=Comm(hops=3, layers=2, nonlinearity="relu")), None, None, 3),
    "comm bare": (
        N(hidden=(), memory_size=3, comm=Comm(skip=False, share_hops=False, nonlinearity="none")),
        None,
        None,
        5,
    ),
    "comm lstm": (N(hidden=(17,), memory="lstm", memory_size=17, comm=Comm()), None, None, 3),
    "comm gru": (N(hidden=(5,), memory="gru", memory_size=9, comm=Comm(hops=1), shared=True), None, None, 4),
    "comm rnn": (N(hidden=(5,), memory="rnn", memory_size=9, comm=Comm(hops=3, share_hops=False)), None, None, 2),
    **{
        f"comm {name}": (N(hidden=(), memory_size=8, comm=Comm(**options), shared=True), None, None, 3)
        for name, options in {
            "per agent": {"share_agents": False, "encoder": "linear", "decoder": "nonlinear"},
            "symbols": {"symbols": 4, "decoder": "linear"},
            "links": {"fully_connected": True},
            "near": {"range": 2.0, "neighbours": True},
        }.items()
    },
}
STEPS, ENVS = 13, 11


@pytest.fixture(params=CASES)
def pair(request):
    policy = toys.policy(*CASES[request.param])
    engines = NativeEngine(policy, 0.3), TorchEngine(copy.deepcopy(policy), 0.3)
    return *engines, toys.random_rollout(policy, STEPS, ENVS)


@dataclass(frozen=True)
class Calm(up.PPO):
    def loss(self, samples):
        return super().loss(samples) + 0.1 * samples.outputs.tanh().square().mean(-1) + samples.value.abs()


WEIGHTS = {"value_weight": 0.7, "entropy_weight": 0.2}
LOSSES = {"clipped": up.PPO(**WEIGHTS), "weighted": up.Reinforce(**WEIGHTS), "own": Calm(**WEIGHTS)}


def random_targets(rollout, engine):
    rng, shape = np.random.default_rng(1), rollout.reward.shape
    rollout.log_prob[:] = engine.log_probs(rollout).numpy() + 0.3 * rng.normal(size=shape)
    return {name: torch.from_numpy(rng.normal(size=shape)).float() for name in ("advantage", "return")}


@pytest.mark.slow
def test_values_and_log_probs_agree(pair):
    assert_scores_agree(*pair)


def assert_scores_agree(native, reference, rollout):
    rollout.truncated[:] = rollout.start[1 : rollout.steps + 1]
    index, _ = rollout.with_final_observations()
    assert_allclose(native.values(rollout, index), reference.values(rollout, index), atol=2e-5, rtol=1e-4)
    assert_allclose(native.log_probs(rollout), reference.log_probs(rollout), atol=2e-5, rtol=1e-4)


@pytest.mark.slow
def test_gradients_agree(pair, request):
    case = list(CASES).index(request.node.callspec.params["pair"])
    assert_gradients_agree(*pair, list(LOSSES.values())[case % len(LOSSES)])


@dataclass(frozen=True)
class Centred(up.PPO):
    """It looks across its minibatch, and minds the samples' order."""

    def loss(self, samples):
        value = samples.value
        return super().loss(samples) + (value - value.mean()).square() + value.roll(1) * samples.log_prob


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "threads"),
    [
        ("lstm shared", 1),
        ("rnn", 2),
        ("mingru", 1),
        ("lru", 1),
        ("gtrxl", 1),
        ("own cell", 1),
        ("team", 1),
        ("comm gru", 1),
    ],
)
def test_a_loss_in_torch_gives_torchs_gradients_through_any_memory(case, threads, monkeypatch):
    monkeypatch.setattr(blocks, "LEAST_SHARE", 1)
    policy = toys.policy(*CASES[case])
    native, reference = NativeEngine(policy, 0.3, threads), TorchEngine(copy.deepcopy(policy), 0.3)
    assert_gradients_agree(native, reference, toys.random_rollout(policy, STEPS, ENVS), Centred())
    assert native.loss_obstacle


def assert_gradients_agree(native, reference, rollout, objective):
    targets, index = random_targets(rollout, reference), rollout.units()[:, ::-1]
    means = [read_numbers(engine.fit(rollout, [index], objective, targets, 0.0)) for engine in (native, reference)]
    assert means[0] == pytest.approx(means[1], rel=1e-4, abs=1e-5)
    # After one step from zero, Adam's mean is a tenth of the clipped gradient.
    for name, expected in reference.state().items():
        assert expected["mean"].abs().max() > 0, name
        assert_allclose(
            native.state()[name]["mean"],
            expected["mean"],
            atol=1e-4 * expected["mean"].abs().max(),
            rtol=1e-3,
            err_msg=name,
        )


@pytest.mark.slow
def test_several_steps_give_the_same_weights(pair):
    native, reference, rollout = pair
    targets, before = random_targets(rollout, reference), toys.weights(native.policy)
    for epoch in Passes(2, 3).indexes(rollout, np.random.default_rng(0)).by_epoch():
        for engine in (native, reference):
            engine.fit(rollout, epoch, LOSSES["weighted"], targets, 1e-3)
    moves = [toys.weights(engine.policy) - before for engine in (native, reference)]
    assert moves[0].abs().max() > 1e-3
    torch.testing.assert_close(*moves, atol=3e-5, rtol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("greedy", [False, True])
def test_acting_agrees(pair, greedy):
    assert_acting_agrees(*pair, greedy)


def assert_acting_agrees(native, reference, rollout, greedy):
    engines, noise = (native, reference), make_noise(rollout)
    draw_noise(noise, rollout, np.random.default_rng(2))
    results = []
    for engine in engines:
        actor = engine.actor(rollout, None if greedy else noise)
        actor.begin()
        for t in range(rollout.steps):
            actor.act(t)
        results.append([*actor.end(), rollout.action.copy(), rollout.log_prob.copy()])
    for ours, theirs in zip(*results, strict=True):
        assert_allclose(ours, theirs, atol=3e-5, rtol=1e-4)
    assert_allclose(native.log_probs(rollout), rollout.log_prob, atol=3e-5, rtol=1e-4)


def test_a_choice_beside_a_few_numbers_acts_at_the_default_sizes():
    """Its table of weights is packed, though it is no part of the product that it is added to."""
    policy = toys.policy(N(), Dict(load=Box(-1, 1, (6,)), hour=Discrete(24)), Discrete(4))
    engines = NativeEngine(policy), TorchEngine(copy.deepcopy(policy))
    assert_acting_agrees(*engines, toys.random_rollout(policy, 2, 16), greedy=False)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_NETWORKS", "6"))))
def test_a_stock_network_agrees_on_random_spaces_and_sizes(seed):
    """How a kernel is scheduled rests on its sizes, so each choice of them may take another path."""
    rng = random.Random(seed)

    def size(most=70):
        return rng.choice([n for n in (2, 3, 4, 6, 8, 16, 24, 32, 64, rng.randint(2, most)) if n <= most])

    def space(*others):
        kinds = [Box(-1, 1, (rng.choice([1, size()]),)), Discrete(size()), MultiDiscrete([size(9), size(9)]), *others]
        return Tuple(rng.choices(kinds, k=rng.randint(1, 3)))

    hidden = rng.choice([(64, 64), (64, 64), (128,), (size(),), (size(), size())])
    memory = rng.choice([None, None, None, None, "lstm", "gru", "mingru"])
    flags = {name: rng.random() < 0.3 for name in ("shared", "previous_action", "previous_reward")}
    network = N(hidden, memory=memory, memory_size=size(), **flags)
    policy = toys.policy(network, space(MultiBinary(size(9))), space(), rng.choice([1, 1, 1, 3]))
    engines = NativeEngine(policy, 0.3), TorchEngine(copy.deepcopy(policy), 0.3)
    rollout = toys.random_rollout(policy, rng.choice([4, 8, 13]), rng.choice([1, 16, 16, 256, size()]))
    assert_gradients_agree(*engines, rollout, LOSSES["weighted"])
    assert_acting_agrees(*engines, rollout, greedy=rng.random() < 0.3)
    assert_scores_agree(*engines, rollout)


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_a_frozen_weight_stays(engine):
    trainer = toys.trainer("upswing/CartPole-v1", engine=engine)
    trainer.step()
    frozen = trainer.policy.actor.dense[0].weight.requires_grad_(False)
    before, others = frozen.clone(), toys.weights(trainer.policy)
    trainer.step()
    assert torch.equal(frozen, before)
    assert not torch.equal(toys.weights(trainer.policy), others)


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_torchs_default_dtype_does_not_matter(engine):
    torch.set_default_dtype(torch.float64)
    try:
        metrics = toys.trainer("upswing/RepeatAfterMe-v0", engine=engine).step()
    finally:
        torch.set_default_dtype(torch.float32)
    assert metrics["entropy"] == pytest.approx(np.log(2), abs=0.01)


def test_weights_given_new_memory_are_the_ones_that_train():
    trainers = [toys.trainer("upswing/CartPole-v1", engine=engine) for engine in ("native", "torch")]
    for trainer in trainers:
        torch.nn.utils.vector_to_parameters(0.5 * toys.weights(trainer.policy), trainer.policy.parameters())
        trainer.step()
    torch.testing.assert_close(*(toys.weights(trainer.policy) for trainer in trainers), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("network", "threads", "expected"),
    [
        (up.Network((512, 512)), 4, ("native", "native")),
        (up.Network((1500, 1500), shared=True), 2, ("native", "torch")),
        (up.Network((1500, 1500), shared=True), 4, ("torch", "torch")),
        (up.Network((1500, 1500), shared=True, memory="lstm"), 4, ("native", "native")),
    ],
)
def test_auto_leaves_very_wide_layers_to_torch_on_many_threads_and_in_an_agent_that_shares_them(
    network, threads, expected
):
    trainer = up.Trainer("upswing/CartPole-v1", network=network, seed=0, threads=threads)
    assert (trainer.engine_name, up.Agent(trainer.policy).engine.name) == expected
