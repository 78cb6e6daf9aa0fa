"""Training with bf16 products on the native engine. A CPU without the instructions emulates them here."""

import random

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch import nn

import upswing as up
from tests import toys
from upswing.base.errors import GuardError
from upswing.engines import choice
from upswing.engines.choice import has_bf16
from upswing.engines.native.comparison import Comparison
from upswing.engines.torch.engine import TorchEngine
from upswing.training.guards.policy import check_rescoring

ENV = "upswing/CartPole-v1"


@pytest.fixture(autouse=True)
def anywhere(monkeypatch):
    monkeypatch.setattr("upswing.training.setup.has_bf16", lambda device: True)
    monkeypatch.setattr(choice, "has_bf16", lambda device: False)


class Hidden(nn.Module):
    """A layer that is rounded, and then `after`."""

    def __init__(self, after):
        super().__init__()
        self.layers, self.after = nn.Sequential(nn.Linear(4, 32), nn.LayerNorm(32), nn.Linear(32, 48)), after

    def forward(self, obs):
        return self.after(self.layers(obs))


def own(after):
    return up.Network((), encoder=lambda _: Hidden(after), shared=True)


def make(network=None, **options):
    return toys.trainer(ENV, None, network, **{"precision": "bf16", "num_envs": 6, "rollout_steps": 20} | options)


def collected(trainer):
    trainer._state.source.collect()
    return trainer._state.learner.engine, trainer._state.learner.rollout


@pytest.mark.parametrize(
    "network",
    [
        up.Network(),
        own(torch.tanh),
        *(
            up.Network((32,), memory=memory, memory_size=32, shared=True)
            for memory in ("lstm", "mingru", "lru", "gtrxl")
        ),
    ],
)
def test_learning_finds_the_log_probabilities_of_acting(network):
    trainer = make(network)
    for weight in trainer.policy.action_head.parameters():
        weight.data *= 100  # So that the outputs are large enough for rounding to show.
    engine, rollout = collected(trainer)
    own_gap, float32_gap = (
        np.abs(each.log_probs(rollout).numpy() - rollout.log_prob).mean()
        for each in (engine, TorchEngine(engine.policy))
    )
    assert 10 * own_gap < float32_gap < 0.01
    trainer.step()
    assert trainer.engine_name == "native"


@pytest.mark.skipif(not has_bf16("cpu"), reason="torch is given bf16 only where the CPU has it")
@pytest.mark.parametrize("parts", [{"hidden": ()}, {"hidden": (6,)}, {"hidden": (6,), "comm": up.CommNet()}])
@pytest.mark.parametrize("memory", [None, "lstm", "gru", "rnn", "mingru", "lru", up.GTrXL(2, window=3, qk_norm=True)])
def test_torch_runs_every_memory_whichever_type_it_is_fed(memory, parts):
    network = up.Network(memory=memory, memory_size=4, **parts)
    exact, rough = (
        toys.trainer(toys.Shifts, up.PPO(epochs=1), network, engine="torch", precision=each).step()
        for each in ("float32", "bf16")
    )
    assert exact["value_loss"] != rough["value_loss"] == pytest.approx(exact["value_loss"], rel=0.05)


def test_an_update_is_nearly_that_of_float32():
    exact, rough = (make(precision=each).step() for each in ("float32", "bf16"))
    for name in ("value_loss", "grad_norm"):
        assert exact[name] != rough[name] == pytest.approx(exact[name], rel=0.02)


def test_a_run_resumes_in_its_precision_and_its_agent_acts_in_float32(tmp_path):
    trainer = make(run_dir=tmp_path / "run")
    trainer.step()
    trainer.save()
    obs = np.array([0.1, -0.2, 0.03, 0.4], np.float32)
    value = trainer.policy.distribution(obs[None])[1].item()
    assert up.load(tmp_path / "run").value(obs) == trainer.agent().value(obs) == pytest.approx(value, rel=2e-5)
    resumed = up.Trainer.resume(tmp_path / "run", progress=False)
    assert resumed._state.learner.engine.bf16


def test_the_rescoring_guard_excuses_a_few_tipped_rows_and_no_more():
    engine, rollout = collected(make())
    rollout.log_prob[3] += 0.01
    check_rescoring(engine, rollout)
    for rows, error in ((np.s_[:], 0.002), (np.s_[5, 2], 0.5)):
        rollout.log_prob[rows] += error
        with pytest.raises(GuardError, match="Acting and learning disagree"):
            check_rescoring(engine, rollout)
        rollout.log_prob[rows] -= error


def test_a_hidden_change_of_a_tenth_is_seen_and_rounding_is_not(monkeypatch):
    trainer = make(own(lambda x: x.tanh() * getattr(random, "GAIN", 1.0)))
    trainer.step()
    engine = trainer._state.learner.engine.current
    before = engine._state
    trainer.step()
    assert engine._state is before
    monkeypatch.setattr(random, "GAIN", 1.1, raising=False)
    trainer.step()
    assert engine._state is not before
    assert trainer.engine_name == "native"


@pytest.mark.parametrize("after", [lambda x: (30 * x).sin(), lambda x: (x > 0) + 0 * x])
def test_a_module_that_magnifies_rounding_stays_native(after, monkeypatch):
    excuses, is_rounding = [], Comparison.is_rounding
    monkeypatch.setattr(Comparison, "is_rounding", lambda *given: excuses.append(is_rounding(*given)) or excuses[-1])
    trainer = make(own(after), num_envs=16)
    for _ in range(5):
        trainer.step()
    assert excuses and all(excuses)


def test_one_wrong_row_is_not_taken_for_rounding():
    policy = toys.policy(own(torch.tanh), Box(-1, 1, (4,)))
    rollout = toys.random_rollout(policy, 20, 10)
    comparison = Comparison(policy, rollout, rollout.units(), thorough=False, bf16=True)
    found = comparison._expected.copy()
    found[0, 157, 0, 0] += 0.2 * np.abs(found[..., 0]).max()
    assert not comparison.is_rounding(found)


@pytest.mark.parametrize(
    ("dot", "has_matrix_unit", "width", "expected"),
    [(True, False, 600, "native"), (True, True, 64, "native"), (True, True, 600, "torch"), (None, False, 64, "torch")],
)
def test_auto_takes_torch_for_instructions_that_only_it_has(dot, has_matrix_unit, width, expected, monkeypatch):
    monkeypatch.setattr(choice, "has_bf16", lambda device: True)
    monkeypatch.setattr(choice, "BF16_DOT", dot)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": has_matrix_unit})
    assert make(up.Network((width, width)), threads=1).engine_name == expected
