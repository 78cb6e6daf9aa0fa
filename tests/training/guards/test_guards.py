import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import upswing as up
from tests import toys
from tests.envs.test_adapters import batch_of, every_mode
from upswing.training.guards import stalls

both_engines = pytest.mark.parametrize("engine", ["native", "torch"])


class Faulty(toys.Random):
    def __init__(self, at, obs=None, reward=None, **options):
        super().__init__(**options)
        self.at, self.obs, self.reward = at, obs, reward

    def step(self, action):
        obs, reward, *rest = super().step(action)
        if self.calls == self.at:
            obs, reward = obs if self.obs is None else self.obs, reward if self.reward is None else self.reward
        return obs, reward, *rest


def stopped(trainer, message):
    before = toys.weights(trainer.policy)
    with pytest.raises(up.UpswingError, match=message):
        trainer.step()
    torch.testing.assert_close(toys.weights(trainer.policy), before, atol=0, rtol=0, equal_nan=True)


@every_mode
@pytest.mark.parametrize(("at", "age"), [(7, 2), (5, 5)], ids=["within an episode", "as the final observation"])
def test_a_nan_observation_is_named(mode, at, age):
    envs = [toys.Random, lambda: Faulty(at, obs=np.float32([0, 0, math.nan]))]
    stopped(toys.trainer(batch_of(envs, mode)), rf"obs\[2\] is nan in env 1 at step {at} \(episode step {age}\)")


def test_an_infinite_reward_is_named_with_the_last_good_checkpoint(tmp_path):
    trainer = toys.trainer(batch_of([toys.Random, lambda: Faulty(12, reward=math.inf)], None), run_dir=tmp_path)
    trainer.train(16)
    stopped(trainer, r"reward is inf in env 1 at step 12 \(episode step 2\).*last good checkpoint is .*last-")


def test_a_choice_outside_its_space_is_named():
    trainer = toys.trainer(lambda: Faulty(3, obs=9, observation_space=Discrete(4, start=5)))
    stopped(trainer, r"obs is 9 \(outside Discrete\(4, start=5\)\) in env 0 at step 3")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"obs": np.zeros(1)}, r"step 3 .*obs has shape \[1\], but its space says \[3\]"),
        ({"reward": [1, 2]}, r"reward is \[1, 2\] in env 0 at step 3"),
    ],
)
def test_a_malformed_result_is_named(fault, message):
    stopped(toys.trainer(lambda: Faulty(3, **fault)), message)


def test_an_envs_own_error_comes_through_with_its_place_and_training_can_go_on():
    class Crashing(toys.Random):
        def step(self, action):
            result = super().step(action)
            return result if self.calls != 4 else 1 / 0

    trainer = toys.trainer(Crashing, num_envs=1)
    with pytest.raises(ZeroDivisionError, match="Raised in env 0 at step 4"):
        trainer.step()
    assert trainer.step()["steps"] == 8


@both_engines
@pytest.mark.parametrize("action_space", [Discrete(3), Box(-1, 1, (2,))])
def test_a_nan_weight_is_named(engine, action_space):
    trainer = toys.trainer(lambda: toys.Random(action_space=action_space), engine=engine)
    with torch.no_grad():
        trainer.policy.actor.dense[2].weight[3, 1] = math.nan
    stopped(trainer, r"output is not finite in env 0 at step 1 .*actor.dense.2.weight\[3, 1\] is nan")


@both_engines
def test_an_overflowing_gradient_is_named(engine):
    trainer = toys.trainer(lambda: Faulty(3, reward=1e29), up.PPO(normalize_returns=False), engine=engine)
    stopped(trainer, r"PPO.loss .* is inf. Lower the learning rate, or look for a very large reward")
    stopped(toys.trainer(lambda: Faulty(3, reward=3e38), engine=engine), r"reward is 3e\+38 in env 0 at step 3")


@pytest.mark.slow
@both_engines
@pytest.mark.parametrize("objective", [up.PPO, up.IMPALA, up.AWR, up.Reinforce])
@pytest.mark.parametrize("env", ["upswing/CartPole-v1", "upswing/Pendulum-v1"])
def test_a_huge_learning_rate_warns_on_kl_before_any_nan(engine, objective, env):
    trainer = toys.trainer(env, objective(lr=1000.0), engine=engine, rollout_steps=32)
    with pytest.warns(up.UpswingWarning, match="runaway-kl.*Lower the learning rate"):
        try:
            trainer.step()
        except up.UpswingError as error:
            assert "weights are as they were" in str(error)
    assert toys.weights(trainer.policy).isfinite().all()


def test_dropout_and_batch_norm_in_an_encoder_leave_the_first_ratio_at_one():
    network = up.Network(encoder=lambda space: nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout()))
    assert toys.trainer(toys.Random, up.PPO(epochs=1, minibatches=1), network).step()["kl"] < 1e-6


def test_an_encoder_that_is_random_all_the_same_is_named():
    class Noisy(nn.Module):
        def forward(self, obs):
            return nn.functional.dropout(obs + 5, training=True)

    trainer = toys.trainer(toys.Random, None, up.Network(encoder=lambda space: Noisy()))
    stopped(trainer, r"Acting and learning disagree.*actor.encoder \(Noisy\)")


@dataclass(frozen=True)
class Stubborn(up.Reinforce):
    """It settles on the first choice, whatever that earns."""

    def loss(self, samples):
        return super().loss(samples) - 10 * samples.outputs.log_softmax(-1)[:, 0]


class Pays(toys.Random):
    def __init__(self, pay):
        super().__init__(length=1)
        self.pay = pay

    def step(self, action):
        obs, noise, _, _, info = super().step(action)
        return obs, self.pay(noise), True, False, info


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "env", "objective"),
    [
        ("constant-reward", lambda: Pays(lambda noise: 0.0), up.PPO(epochs=1)),
        ("constant-reward", toys.Counter, up.PPO(epochs=1)),
        ("idle-critic", lambda: Pays(lambda noise: 100 + noise), up.PPO(epochs=1, entropy_weight=1)),
        ("entropy-collapse", lambda: Pays(lambda noise: 100 + noise), Stubborn(lr=0.01)),
    ],
)
def test_a_run_that_cannot_be_learning_is_told_why(code, env, objective, monkeypatch):
    monkeypatch.setattr(stalls, "PATIENCE", 600)
    monkeypatch.setattr(stalls, "CRITIC_PATIENCE", 6)
    trainer = toys.trainer(env, objective, rollout_steps=256)
    with pytest.warns(up.UpswingWarning):
        trainer.train(4000)
    assert code in [finding.code for finding in trainer.findings]


def test_learning_within_an_endless_episode_is_no_collapse(monkeypatch):
    class Bandit(toys.Counter):
        def step(self, action):
            return self.buffer, float(action), False, False, {}

    monkeypatch.setattr(stalls, "PATIENCE", 600)
    trainer = toys.trainer(Bandit, up.PPO(lr=0.003, gamma=0), rollout_steps=128)
    assert trainer.train(8000)["entropy"] < 0.005
    assert trainer.findings == []
