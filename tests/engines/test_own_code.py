"""Users' modules and losses: what is compiled, what goes to torch, and what is then said."""

import dataclasses
import inspect
import random

import numpy as np
import pytest
import torch
from torch import nn

import upswing as up
from tests import toys
from upswing.compiler.torch_frontend import passes
from upswing.engines import choice

SETTINGS = {"gain": 1.0}


class Encoder(nn.Module):
    def __init__(self, after):
        super().__init__()
        self.dense, self.after, self.seen, self.calls = nn.Linear(4, 6), after, [], 0
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        return self.after(self, self.dense(x))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, slope: -slope)


def counting(module, x):
    module.calls += 1
    return x


def make(after=None, engine="auto", objective=None):
    network = up.Network((), encoder=lambda space: Encoder(after or (lambda _, x: x.tanh())), shared=True)
    return toys.trainer("upswing/CartPole-v1", objective or up.PPO(epochs=2), network, engine=engine, progress=True)


def assert_learn_alike(trainers, between=lambda trainer: None, updates=3):
    for _ in range(updates):
        metrics = []
        for trainer in trainers:
            between(trainer)
            metrics.append({key: value for key, value in trainer.step().items() if "second" not in key})
        assert metrics[0] == pytest.approx(metrics[1], rel=2e-3, abs=1e-5, nan_ok=True)
    torch.testing.assert_close(*(toys.weights(trainer.policy) for trainer in trainers), atol=1e-4, rtol=0)


UNRECORDABLE = {
    "depends on a tensor's value": lambda _, x: x if x.abs().max() < 1e9 else -x,
    "conversion to NumPy": lambda _, x: x + torch.from_numpy(np.tanh(x.detach().numpy())),
    "indexing by a mask": lambda _, x: x + 0 * x[x > 0].sum(),
    "the random operation": lambda _, x: x + 0 * torch.randn_like(x),
    "the operation sort": lambda _, x: x.sort(1).values,
    "a pool's indexes": lambda _, x: x + nn.functional.max_pool1d(x, 1, return_indices=True)[1],
    "in float64": lambda _, x: x.double().tanh().float(),
    "changes a tensor that outlives": lambda module, x: x + 0 * module.total.add_(1),
    "a side effect on seen": lambda module, x: module.seen.append(1) or x,
}


@pytest.mark.parametrize("cause", UNRECORDABLE)
def test_what_cannot_be_recorded_goes_to_torch_with_the_users_line(cause, capsys):
    named = rf"{cause}.*test_own_code.py, line {inspect.getsourcelines(UNRECORDABLE[cause])[1]}\)"
    with pytest.raises(up.UpswingError, match=named):
        make(UNRECORDABLE[cause], "native")
    trainer = make(UNRECORDABLE[cause])
    trainer.train(16)
    assert trainer.engine_name == "torch"
    assert cause in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("after", "cause"),
    [
        (counting, "a side effect on calls"),
        (lambda _, x: Reversed.apply(x), "autograd.Function Reversed"),
        (lambda _, x: print("here") or x, "code that prints"),
        (lambda _, x: x * (random.random() < 2), "random numbers"),
    ],
)
def test_a_module_that_a_replay_would_not_repeat_learns_as_on_torch(after, cause):
    with pytest.raises(up.UpswingError, match=cause):
        make(after, "native")
    trainers = [make(after, engine) for engine in ("auto", "torch")]
    assert_learn_alike(trainers)
    assert len({trainer.policy.actor.encoder.module.calls for trainer in trainers}) == 1


def test_a_global_that_changes_is_followed(monkeypatch):
    trainers = [make(lambda _, x: x * SETTINGS["gain"], engine) for engine in ("native", "torch")]
    assert_learn_alike(trainers, lambda trainer: monkeypatch.setitem(SETTINGS, "gain", 1 + trainer.steps / 16))


def test_settings_in_slots_are_followed():
    settings = dataclasses.make_dataclass("Settings", ["gain"], namespace={"__module__": __name__}, slots=True)(1.0)
    trainers = [make(lambda _, x: x * settings.gain, engine) for engine in ("native", "torch")]
    assert_learn_alike(trainers, lambda trainer: setattr(settings, "gain", 1 + trainer.steps / 2))


def test_auto_leaves_a_module_that_never_stays_the_same_to_torch(monkeypatch, capsys):
    monkeypatch.setattr(choice, "PATIENCE", 2)
    trainers = [make(lambda module, x: x * module.calls, engine) for engine in ("auto", "torch")]
    assert_learn_alike(trainers, lambda each: setattr(each.policy.actor.encoder.module, "calls", 1 + each.steps / 9), 4)
    assert "changes with every update" in capsys.readouterr().err
    assert trainers[0].engine_name == "torch"


def test_a_change_that_no_bookkeeping_sees_is_caught_before_it_is_learnt_from(monkeypatch):
    trainer = make(lambda _, x: x * random.GAIN if hasattr(random, "GAIN") else x, "native")
    trainer.step()
    engine = trainer._state.learner.engine
    monkeypatch.setattr(random, "GAIN", 3.0, raising=False)
    trainer.step()
    rollout = trainer._state.learner.rollout
    values = trainer.policy.distribution(rollout.obs[0, :, 0])[1] / trainer.policy.return_scale
    torch.testing.assert_close(engine.values(rollout, rollout.slots[:1]).flatten(), values.detach())


def with_term(term):
    @dataclasses.dataclass(frozen=True)
    class Own(up.PPO):
        def loss(self, samples):
            return super().loss(samples) + term(samples)

    return Own(epochs=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("term", "obstacle"),
    [
        (lambda s: s.outputs.softmax(-1).square().sum(-1) + (s.value - s.observation[:, 0]).abs() * s.action, None),
        (lambda s: s.log("spread", s.outputs.abs().mean()) or s.entropy.sqrt(), None),
        (lambda s: (s.value - s.value.mean()).square(), "statistics over the minibatch"),
        (lambda s: s.value.flip(0) * s.log_prob, "statistics over the minibatch"),
        (lambda s: s.value.square() / len(s.value), "the minibatch's size"),
        (lambda s: s.value.square() * (s.value.max().item() > 0), "depends on a tensor's value"),
    ],
)
def test_a_users_loss_is_compiled_where_it_can_be(term, obstacle):
    trainers = [make(None, engine, with_term(term)) for engine in ("native", "torch")]
    assert_learn_alike(trainers)
    found = trainers[0]._state.learner.engine.loss_obstacle
    assert found is None if obstacle is None else obstacle in found


def test_a_loss_whose_numbers_keep_changing_is_followed_and_then_left_to_torch(monkeypatch):
    objective = with_term(lambda samples: SETTINGS["gain"] * samples.value.square())
    trainers = [make(None, engine, objective) for engine in ("native", "torch")]
    assert_learn_alike(trainers, lambda trainer: monkeypatch.setitem(SETTINGS, "gain", 2 + trainer.steps / 16), 6)
    assert "change with every update" in trainers[0]._state.learner.engine.loss_obstacle


def test_a_loss_that_reads_its_trainers_progress_is_followed():
    trainers = []
    for engine in ("native", "torch"):
        term = lambda samples, k=len(trainers): (trainers[k].steps > 16) * samples.value.square()  # noqa: E731, B008
        trainers.append(make(None, engine, with_term(term)))
    assert_learn_alike(trainers, updates=4)
    assert trainers[0]._state.learner.engine.loss_obstacle is None


def test_schedules_are_followed_with_no_new_recording(monkeypatch):
    objective = up.PPO(epochs=2, entropy_weight=0.5, entropy_schedule="linear", horizon_growth=3, anneal_steps=80)
    trainers = [make(None, engine, objective) for engine in ("native", "torch")]
    assert_learn_alike(trainers, updates=1)
    monkeypatch.setattr(passes, "Recording", None)
    assert_learn_alike(trainers)


def test_a_reward_transform_that_counts_leaves_a_users_loss_compiled():
    seen = []

    def count(steps):
        seen.append(steps.updates)
        return steps.reward

    trainer = make(
        None, "native", with_term(lambda samples: samples.value.square()).with_settings(reward_transforms=[count])
    )
    for _ in range(5):
        trainer.step()
    assert len(seen) == 5
    assert trainer._state.learner.engine.loss_obstacle is None
