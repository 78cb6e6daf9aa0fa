"""Objectives as a user writes them."""

import inspect
import json
from dataclasses import dataclass

import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import upswing as up
from examples.auxiliary_loss import CalmPPO
from examples.own_objective import SPO
from tests import toys
from upswing.cli import main
from upswing.runs.folder import RunFolder
from upswing.runs.plots import figure

POLE = "upswing/CartPole-v1"
both_engines = pytest.mark.parametrize("engine", ["native", "torch"])


@dataclass(frozen=True)
class Spelt(up.PPO):
    def loss(self, samples):
        ratio, advantage = (samples.log_prob - samples.old_log_prob).exp(), samples.targets["advantage"]
        surrogate = torch.minimum(ratio * advantage, ratio.clamp(1 - self.clip, 1 + self.clip) * advantage)
        return 0.5 * (samples.value - samples.targets["return"]) ** 2 - surrogate


@pytest.mark.slow
@both_engines
@pytest.mark.parametrize("env", [POLE, "upswing/RepeatAfterMe-v0", toys.Shifts])
def test_ppo_spelt_out_trains_as_the_stock_one(engine, env):
    trainers = [toys.trainer(env, kind(epochs=2, entropy_weight=0), engine=engine) for kind in (up.PPO, Spelt)]
    for trainer in trainers:
        trainer.train(32)
    torch.testing.assert_close(*(toys.weights(trainer.policy) for trainer in trainers), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", [up.PPO, up.IMPALA, up.AWR, up.Reinforce, up.Cloning])
def test_settings_are_given_by_name(kind):
    with pytest.raises(TypeError, match="positional"):
        kind(1e-3)


def faulty(loss=None, targets=None):
    return type("Faulty", (up.PPO,), {name: method for name, method in locals().items() if method})(epochs=1)


FAULTS = [
    (lambda self, s: s.log_prob.mean(), r"the shape \[\].*Leave out the mean"),
    (lambda self, s: s.log_prob[:, None] * s.value, r"the shape \[4, 4\]"),
    (lambda self, s: s.log_prob.detach(), "carries no graph"),
    (lambda self, s: s.log_prob * s.targets["advantages"], "Did you mean 'advantage'"),
    (lambda self, s: s.log_prob.log(), "is nan. It first goes wrong in log"),
    (lambda self, s: (s.log_prob - s.log_prob).sqrt(), "its gradient is not. It first goes wrong in sqrt"),
]


@both_engines
@pytest.mark.parametrize(("loss", "message"), FAULTS)
def test_a_faulty_loss_is_named_with_its_line(engine, loss, message):
    trainer = toys.trainer(POLE, faulty(loss), engine=engine)
    before = toys.weights(trainer.policy)
    with pytest.raises(up.UpswingError, match=message) as raised:
        trainer.step()
    assert f"test_own_objectives.py, line {inspect.getsourcelines(loss)[1]}" in str(raised.value)
    assert torch.equal(toys.weights(trainer.policy), before)


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (lambda self, s: s.reward, "must return a dict"),
        (lambda self, s: {"advantage": s.reward.flatten()}, r"'advantage'.*has the shape \[16\]"),
        (lambda self, s: {"advantage": s.reward / 0, "return": s.value}, "'advantage'.* is inf in env 0 at step 1"),
    ],
)
def test_faulty_targets_are_named(targets, message):
    with pytest.raises(up.UpswingError, match=message):
        toys.trainer(POLE, faulty(targets=targets)).step()


def test_a_detached_policy_term_beside_a_live_critic_warns():
    with pytest.warns(up.UpswingWarning, match="reaches samples.log_prob"):
        toys.trainer(POLE, faulty(lambda self, s: s.value.square() - s.old_log_prob)).step()


def test_a_default_that_would_be_ignored_is_refused():
    with pytest.raises(up.UpswingError, match="sets lr, but is no dataclass"):
        type("Slow", (up.PPO,), {"lr": 1e-5})()


def test_observations_and_actions_come_nested_as_their_spaces():
    seen = {}

    def targets(self, steps):
        seen.update(observation=steps.observation, action=steps.action, same=steps.log_prob - steps.old_log_prob)
        return up.PPO.targets(self, steps)

    space = Dict(a=Box(-1, 1, (2, 3)), b=Discrete(4))
    trainer = toys.trainer(lambda: toys.Random(space, space), faulty(targets=targets))
    trainer.step()
    for what in ("observation", "action"):
        assert (seen[what]["a"].shape, seen[what]["b"].dtype) == ((8, 2, 1, 2, 3), torch.int64)
        torch.testing.assert_close(getattr(trainer.rollout, what), seen[what])
    assert seen["same"].abs().max() < 1e-5


@pytest.mark.slow
def test_a_run_loads_without_its_code_and_resumes_with_its_own_settings(tmp_path):
    whole = toys.trainer(POLE, SPO(epsilon=0.3, anneal_steps=64))
    whole.train(64)
    toys.trainer(POLE, SPO(epsilon=0.3, anneal_steps=64), run_dir=tmp_path).train(32)
    assert up.load(tmp_path).act([0.0] * 4) in (0, 1)
    for objective, message in ((None, "--algo examples.own_objective:SPO"), (up.PPO(), "cannot go on with PPO")):
        with pytest.raises(up.UpswingError, match=message):
            up.Trainer.resume(tmp_path, objective=objective)
    with pytest.warns(up.UpswingWarning, match="keeps epsilon=0.3"):
        resumed = up.Trainer.resume(tmp_path, objective=SPO(epsilon=0.1), progress=False)
    resumed.train(64)
    assert torch.equal(toys.weights(resumed.policy), toys.weights(whole.policy))


@pytest.mark.slow
def test_its_fields_are_flags_and_its_metrics_are_drawn(tmp_path, capsys):
    algo, run = ["--algo", "examples.auxiliary_loss:CalmPPO"], str(tmp_path)
    assert main(["train", POLE, *algo, "--calm", "0.5", "--steps", "64", "--rollout-steps", "4", "--run-dir", run]) == 0
    assert main(["resume", run, *algo, "--steps", "128", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["effort"] > 0
    assert up.Trainer.resume(run, objective=CalmPPO).objective.calm == 0.5
    assert "effort" in [axes.get_title("left") for axes in figure([RunFolder.open(run)]).axes]


def test_schedules_and_a_callbacks_metrics_are_logged(tmp_path):
    objective = up.PPO(
        lr=1e-3, lr_schedule=lambda done: 1 + done, entropy_weight=1, entropy_schedule="cosine", anneal_to=0
    )
    toys.trainer(POLE, objective, run_dir=tmp_path).train(64, callback=lambda m: m.update(double=2 * m["steps"]))
    lines = RunFolder.open(tmp_path).metrics()
    assert [line["lr"] for line in lines] == pytest.approx([1e-3, 1.25e-3, 1.5e-3, 1.75e-3])
    assert [line["entropy_weight"] for line in lines] == pytest.approx([1, 0.8536, 0.5, 0.1464], abs=1e-4)
    assert [line["double"] for line in lines] == [32, 64, 96, 128]
    with pytest.raises(up.UpswingError, match="your own lr_schedule"):
        up.Trainer.resume(tmp_path)


def test_a_growing_horizon_reaches_the_targets_and_goes_on_after_a_resume(tmp_path):
    seen = []

    @dataclass(frozen=True)
    class Watched(up.PPO):
        def targets(self, steps):
            seen.append(self.gamma)
            return super().targets(steps)

    toys.trainer(POLE, Watched(gamma=0.5, horizon_growth=16, anneal_steps=64), run_dir=tmp_path).train(32)
    up.Trainer.resume(tmp_path, objective=Watched, progress=False).train(96)
    assert seen == pytest.approx([0.5, 0.75, 0.875, 0.9375, 0.96875, 0.96875])
    assert [line["gamma"] for line in RunFolder.open(tmp_path).metrics()] == seen


@both_engines
def test_the_loss_sees_the_same_gamma_as_the_targets(engine, capsys):
    @dataclass(frozen=True)
    class Watched(up.PPO):
        def loss(self, samples):
            samples.log("seen", self.gamma + 0 * samples.value)
            return super().loss(samples)

    seen, objective = [], Watched(gamma=0.5, horizon_growth=16, epochs=1)
    toys.trainer(POLE, objective, engine=engine).train(128, callback=lambda metrics: seen.append(metrics["seen"]))
    assert seen == pytest.approx([1 - 0.5 / 16 ** (k / 8) for k in range(8)])
    assert "runs in torch" not in capsys.readouterr().err


def test_rewards_are_scaled_by_the_horizon_as_it_has_grown():
    plain = up.PPO(gamma=0.5, center_values=False)
    objectives = plain, plain.with_settings(horizon_growth=50, anneal_steps=1)
    short, long = trainers = [toys.trainer(POLE, objective) for objective in objectives]
    for trainer in trainers:
        trainer.train(128)
    assert short.policy.return_scale < 2 < 4 < long.policy.return_scale


@both_engines
def test_target_kl_ends_an_update(engine):
    epochs = [toys.trainer(POLE, up.PPO(epochs=9, target_kl=kl), engine=engine).step()["epochs"] for kl in (1e-9, 9)]
    assert epochs == [1, 9]


@both_engines
def test_value_clip_holds_the_critic(engine):
    def moved(clip):
        trainer = toys.trainer(POLE, up.PPO(epochs=20, minibatches=1, value_clip=clip), engine=engine)
        return trainer.step()["value_loss"]

    assert moved(1e-4) > 1.2 * moved(None)


def test_the_policy_gives_a_differentiable_distribution_of_raw_observations():
    trainer = toys.trainer(POLE, up.PPO(lr=1e-30), up.Network(normalize_observations=False))
    trainer.step()
    rollout = trainer.rollout
    distribution, value = trainer.policy.distribution(rollout.observation.flatten(0, 2))
    log_prob = distribution.log_prob(rollout.action.flatten())
    torch.testing.assert_close(log_prob, rollout.log_prob.flatten())
    assert value[0].item() == pytest.approx(trainer.agent().value(rollout.observation[0, 0, 0].numpy()), rel=1e-4)
    assert log_prob.requires_grad and value.requires_grad
