"""Limits on a measure: the optimum under them, the policy that is returned, and what is said where there is none."""

import sys
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Discrete

import upswing as up
from tests import toys
from upswing.agents.sources.protocol import Episode
from upswing.cli import main
from upswing.export import export_onnx
from upswing.runs.folder import RunFolder
from upswing.training.judge import Trial
from upswing.training.limits import Multiplier


class Tempting(gymnasium.Env):
    """Ten steps that look alike, and the second action pays and costs. Only chance can take it three times."""

    observation_space, action_space = Discrete(1), Discrete(2)

    def __init__(self, pay=1.0, price=1.0, least=0.0):
        self.pay, self.price, self.least = pay, price, least

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return 0, {}

    def step(self, action):
        self.t += 1
        return 0, self.pay * action, self.t == 10, False, {"cost": self.price * action + self.least}


def trainer(env=Tempting, objective=None, network=None, **options):
    return up.Trainer(env, objective, network, **{"seed": 0, "progress": False, "limits": {"cost": 3.0}} | options)


@pytest.mark.slow
def test_two_limits_are_kept_near_the_exact_optimum(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path(__file__).parents[2] / "benchmarks")])
    from decisions import Tabular

    env = partial(Tabular, 2, costs=2)
    most = env().limits()
    optimum, free = env().optimum(env().rewards, most)[0], env().optimum(env().rewards)
    assert (free[1] > 1.1 * most).any()
    made = trainer(env, limits={"cost/0": most[0], "cost/1": most[1]})
    made.train(300_000)
    played = up.evaluate(made.agent(), env, episodes=3000)
    assert played.mean > 0.9 * optimum
    assert played.info_sum["cost/0"] < 1.1 * most[0] and played.info_sum["cost/1"] < 1.1 * most[1]


@pytest.mark.slow
@pytest.mark.parametrize(("pay", "price"), [(1e3, 1e-3), (1e-3, 1e3)])
def test_a_policy_that_must_randomise_is_deployed_so_whatever_the_units(pay, price, tmp_path):
    env = partial(Tempting, pay, price)
    made = trainer(env, limits={"cost": 3 * price}, run_dir=tmp_path, eval_every=20_000)
    made.train(60_000)
    for agent in (made.agent(), up.load(tmp_path), up.load(tmp_path, checkpoint="best")):
        assert 2.6 < up.evaluate(agent, env, episodes=1000).info_sum["cost"] / price < 3.3
    if pay > price:
        export_onnx(tmp_path, tmp_path / "a.onnx")
        (actions,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"obs": np.zeros(10_000, np.int64)})
        assert 0.25 < actions.mean() < 0.35


class Effort(gymnasium.Env):
    """Pushing pays in the one step of five that asks for it, and always costs."""

    observation_space, action_space = Discrete(5), gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, {}

    def step(self, action):
        pay, self.t = float(action[0]) * (self.t == 2), self.t + 1
        return self.t % 5, pay, self.t == 5, False, {"cost": abs(float(action[0]))}


@pytest.mark.slow
def test_noise_gives_way_where_it_alone_would_break_the_limit():
    (limited := trainer(Effort, limits={"cost": 0.4})).train(500_000)
    result = up.evaluate(limited.agent(), Effort, episodes=5)
    assert result.mean > 0.3 and result.info_sum["cost"] < 0.44


def test_a_limit_that_no_policy_can_keep_is_said_and_leaves_no_best(tmp_path):
    made = toys.trainer(partial(Tempting, least=1), limits={"cost": 3}, run_dir=tmp_path, eval_every=16, engine="torch")
    with pytest.warns(up.UpswingWarning, match=r"No policy of this run .* has cost 1\d.* against 3"):
        made.train(64)
    assert [finding.code for finding in made.findings] == ["limit-unmet"]
    assert not RunFolder.open(tmp_path).checkpoints("best")


def test_a_measure_that_the_eval_env_lacks_is_not_taken_for_kept():
    made = toys.trainer(Tempting, limits={"cost": 99}, eval_env=partial(toys.Random, Discrete(1), Discrete(2)))
    with pytest.warns(up.UpswingWarning, match="tried on an env whose info has no 'cost'"):
        made.train(32)


def test_a_measure_that_is_given_only_when_it_happens_is_kept_by_never_coming():
    class Sparse(Tempting):
        def step(self, action):
            *outcome, info = super().step(action)
            return *outcome, info if action else {}

    made = toys.trainer(Sparse, up.PPO(lr=1e-9), limits={"cost": 0}, engine="torch")
    made.policy.action_head.linear.bias.data[0] = 1
    made.train(64)
    assert not made.findings


def test_the_eval_envs_episodes_may_be_far_longer_and_trials_stay_bounded():
    class Long(Tempting):
        def step(self, action):
            *outcome, _, _, info = super().step(action)
            return *outcome, self.t == 1500, False, info

    made = toys.trainer(Tempting, limits={"cost": 1}, eval_env=partial(Long, least=1), eval_every=999)
    with pytest.warns(up.UpswingWarning, match="against 1"):
        made.train(320)
    assert made._assessment._judge.steps == 2 * 2 * 16 * 1500  # Two policies, in two manners.


def test_a_ready_env_that_trials_play_cannot_be_changed():
    with pytest.raises(up.UpswingError, match="Give eval_env"):
        toys.trainer(Tempting(), num_envs=1, limits={"cost": 1}, engine="torch").set_env(price=0)


def test_an_earlier_policy_is_returned_if_the_last_breaks_the_limit(tmp_path):
    made = toys.trainer(Tempting, up.PPO(lr=1e-9), limits={"cost": 3}, run_dir=tmp_path, engine="torch")

    def lean(metrics):
        made.policy.action_head.linear.bias.data[1] = -9 if metrics["steps"] < 140 else 9

    made.train(160, callback=lean)
    assert [agent.act(0) for agent in (made.agent(), up.load(tmp_path))] == [0, 0]
    resumed = up.Trainer.resume(tmp_path, Tempting, progress=False)
    assert resumed.agent().act(0) == 0
    resumed.step()
    assert resumed.agent().act(0) == 1


@pytest.mark.filterwarnings("ignore::upswing.UpswingWarning")
def test_resuming_is_exact(tmp_path):
    def make(**options):
        return toys.trainer(Tempting, None, up.Network(memory="gru"), limits={"cost": 1}, compile_env=True, **options)

    whole, part = make(), make(run_dir=tmp_path)
    whole.train(160), part.train(160, callback=lambda metrics: metrics["updates"] == 4)
    resumed = up.Trainer.resume(tmp_path, Tempting, progress=False)
    assert resumed.train()["multiplier/cost"] == whole.metrics["multiplier/cost"] > 0
    assert torch.equal(toys.weights(resumed.policy), toys.weights(whole.policy))


@pytest.mark.parametrize(
    ("sums", "keeps"), [([0.9, 1.1], True), ([1.04, 1.06] * 9, True), ([0, 2.1] * 9, False), ([1.11] * 9, False)]
)
def test_a_mean_over_its_limit_must_be_surely_within_a_tenth(sums, keeps):
    assert Trial([Episode(0, 0, 1, {}, {"c": each}) for each in sums], {"c": 1}).keeps_limits == keeps


def test_meeting_no_rare_event_in_a_few_episodes_shows_nothing():
    known = {"c": Multiplier(event=1)}

    def is_sure(count):
        return Trial([Episode(0, 0, 1, {}, {"c": 0})] * count, {"c": 0.002}, known=known).surely_keeps

    assert not is_sure(1000) and is_sure(1500)


def test_a_rare_cost_over_its_limit_raises_the_multiplier_and_one_under_it_lowers_it():
    def drift(chance):
        multiplier, rng = Multiplier(unit=1, ceiling=99), np.random.default_rng(0)
        for _ in range(1000):
            multiplier.follow((rng.random(25) < chance).astype(float), 0.002, 0.03)
        return multiplier.integral

    assert drift(0.004) > 0.5 and drift(0.001) < -0.3


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Tempting, {"limits": {"cots": 1}}, "limit on 'cots'.*Did you mean 'cost'"),
        (partial(Tempting, price=np.nan), {"limits": {"cost": 1}}, r"info\['cost'\] is nan in env 0 at step 1"),
        (Tempting, {"limits": {"cost": "low"}}, r"limits\['cost'\] must be a number"),
        ("upswing/LeducPoker-v0", {"limits": {"cost": 1}, "compile_env": False}, "no turns"),
    ],
)
def test_bad_limits_are_named(env, options, message):
    with pytest.raises(up.UpswingError, match=message):
        toys.trainer(env, engine="torch", **options).train(64)


@pytest.mark.filterwarnings("ignore::upswing.UpswingWarning")
def test_the_command_takes_limits_and_reports_sums(tmp_path, capsys):
    env, run = "tests.training.test_limits:Tempting", str(tmp_path / "run")
    flags = ["--steps", "512", "--engine", "torch", "--compile-env", "False", "--env-kwargs", '{"least": 0.5}']
    assert main(["train", env, "--limits", '{"cost": 20}', "--run-dir", run, *flags]) == 0
    assert "(limit 20)" in capsys.readouterr().err
    assert main(["eval", run, "--env", env, "--episodes", "2"]) == 0
    assert "summed over an episode" in capsys.readouterr().out
