"""The recipe: what it chooses, what it leaves alone, and what each of its mechanisms does."""

import itertools
import math
from dataclasses import dataclass

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import upswing as up
from tests import toys
from upswing.base.overrides import named, settings
from upswing.envs.rollout import Rollout
from upswing.runs.folder import RunFolder
from upswing.training import autotune
from upswing.training.reward_transforms import teaches_nothing


class Drift(gymnasium.Env):
    """Its observation keeps this share of itself at each step. The reward is `offset`, less the action's size."""

    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Box(-1, 1, (2,))

    def __init__(self, kept=0.9, offset=0.0, length=50):
        self.kept, self.offset, self.length = kept, offset, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.x = 0, self.np_random.normal(size=2)
        return np.float32(self.x), {}

    def step(self, action):
        self.t, self.x = self.t + 1, self.kept * self.x + math.sqrt(1 - self.kept**2) * self.np_random.normal(size=2)
        return np.float32(self.x), self.offset - float(action @ action), False, self.t == self.length, {}


def trainer(env=Drift, objective=None, network=None, **options):
    return up.Trainer(env, objective, network, **{"seed": 0, "progress": False, "compile_env": False} | options)


def begun(steps, *configs, **options):
    made = trainer(*configs, **options)
    made.train(steps, callback=lambda _: True)
    return made


def test_a_larger_budget_gets_wider_batches_fewer_epochs_and_a_smaller_step():
    small, large = (begun(steps, num_envs=64).recipe for steps in (100_000, 10_000_000))
    assert small.rollout_steps < large.rollout_steps
    assert small.objective.epochs > large.objective.epochs
    assert small.objective.lr > large.objective.lr


def test_a_slow_world_gets_long_horizons_and_noise_that_lasts():
    quick, slow = (begun(100_000, env_kwargs={"kept": kept}).objective for kept in (0.0, 0.95))
    assert (quick.gamma, quick.lam, quick.noise_correlation) == (pytest.approx(0.99, abs=1e-3), 0.75, 0)
    assert (slow.gamma, slow.lam, slow.noise_correlation) == (0.9985, 0.95, 0.9)


def test_a_slow_world_that_ends_by_termination_gets_neither():
    class Falling(Drift):
        def step(self, action):
            obs, reward, _, _, info = super().step(action)
            return obs, reward, self.t == 10, False, info

    used = begun(100_000, Falling, env_kwargs={"kept": 0.95}).objective
    assert (used.gamma, used.horizon_growth, used.lam, used.noise_correlation) == (0.99, 4, 0.9, 0)


def test_persistence_is_the_correlation_within_episodes():
    collector = toys.collector(lambda: Drift(0.6, length=3), 200, 8, engine="torch", compile_env=False)
    assert autotune.persistence(collector.collect()) == pytest.approx(0.6, abs=0.04)


def test_what_is_named_is_held_from_first_to_last():
    given = up.PPO(gamma=0.9, lam=0.5, entropy_weight=0.02, epochs=3, minibatches=2, min_std=None, lr=1e-3)
    made = trainer(Drift, given, up.Network(hidden=(8,), initial_std=0.3), rollout_steps=8)
    metrics, used = made.train(512), made.objective
    assert all(getattr(used, name) == getattr(given, name) for name in named(given))
    assert (used.at(0.9, 5).gamma, used.at(0.9, 5).entropy_weight, metrics["updates"]) == (0.9, 0.02, 4)
    assert [layer.out_features for layer in made.policy.critic.dense[::2]] == [8]
    assert made.policy.network.initial_std == 0.3


def test_naming_the_learning_rate_changes_nothing_else():
    usual, own = (settings(begun(10_000, Drift, objective).objective) for objective in (None, up.PPO(lr=1e-3)))
    assert {name for name in usual if usual[name] != own[name]} == {"lr"}


def test_a_subclass_keeps_its_defaults_and_derives_from_what_is_chosen():
    @dataclass(frozen=True)
    class Own(up.PPO):
        lam: float = 0.95

        def __post_init__(self):
            super().__post_init__()
            object.__setattr__(self, "decay", 1 - self.gamma)

    used = begun(10_000, Drift, Own(), env_kwargs={"kept": 0.5}, engine="torch").objective
    assert (used.lam, used.decay) == (0.95, 1 - used.gamma)
    assert used.gamma > 0.99


def test_with_no_budget_nothing_is_chosen_that_only_a_schedule_would_end():
    made = trainer()
    made.step()
    assert (made.objective.min_std, made.objective.noise_correlation, made.recipe.open) == (None, 0, ())


def test_the_notice_says_what_was_chosen_once(capsys):
    made = trainer(progress=True)
    made.train(1024)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Recipe")]
    assert f"16 envs x {made.recipe.rollout_steps} steps, {made.objective.epochs} epochs" in line
    assert f"lam {made.objective.lam}" in line


def test_a_run_saved_before_its_budget_is_planned_when_it_gets_one(tmp_path):
    trainer("Pendulum-v1", run_dir=tmp_path, compile_env=True).save()
    resumed, direct = up.Trainer.resume(tmp_path, progress=False), trainer("Pendulum-v1", compile_env=True)
    resumed.train(1024), direct.train(1024)
    assert torch.equal(toys.weights(resumed.policy), toys.weights(direct.policy))
    assert RunFolder.open(tmp_path).config["objective"]["lam"] == direct.objective.lam
    assert direct._batch._compiled.is_private  # Or every rollout would copy the envs in and out.


def test_a_run_that_starts_from_another_keeps_its_noise_and_its_values(tmp_path):
    first = trainer(network=up.Network(initial_std=0.05), env_kwargs={"offset": 5.0}, run_dir=tmp_path)
    first.train(2048)
    second = begun(100_000, init_from=tmp_path, env_kwargs={"offset": 5.0})
    assert second.metrics["action_std"] < 0.06
    assert second.policy.return_scale.item() == pytest.approx(first.policy.return_scale.item(), rel=0.5)


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_a_critic_finds_a_large_offset_at_once(engine):
    def value(center):
        objective = up.PPO(gamma=0.999, center_values=center, epochs=1)
        made = toys.trainer(lambda: Drift(offset=100.0), objective, engine=engine)
        made.train(64)
        return made.agent().value(np.zeros(2, np.float32))

    assert value(True) == pytest.approx(100 / (1 - 0.999), rel=0.02)
    assert abs(value(False)) < 10_000


def test_with_no_discount_and_no_end_the_offset_stays_where_it_is():
    made = toys.trainer(lambda: Drift(offset=100.0), up.PPO(gamma=1.0, lr=1e-9), engine="torch")
    made.train(64)
    assert abs(made.agent().value(np.zeros(2, np.float32))) < 1000


def test_a_new_unit_changes_no_value():
    made = toys.trainer(Drift, up.PPO(lr=1e-9), up.Network(normalize_observations=False), engine="torch")
    learner, obs = made._state.learner, torch.randn(5, 2, generator=torch.Generator().manual_seed(0))
    rescale, changes = learner.centring.rescale, []

    def watched(*arguments):
        unit, values = made.policy.return_scale.item(), made.policy.distribution(obs)[1]
        rescale(*arguments)
        torch.testing.assert_close(made.policy.distribution(obs)[1], values)
        changes.append(made.policy.return_scale.item() / unit)

    learner.centring.rescale = watched
    made.step()
    assert abs(math.log(*changes)) > 0.1


def test_rewards_that_stay_at_zero_leave_the_unit_alone():
    made = toys.trainer(lambda: gymnasium.wrappers.TransformReward(Drift(), lambda _: 0.0), engine="torch")
    made.train(64)
    assert made.policy.return_scale == 1


def test_the_horizon_follows_the_episodes_and_then_grows():
    made, gammas = trainer(env_kwargs={"kept": 0.99, "length": 32}, num_envs=4, rollout_steps=64), []
    made.train(1024, callback=lambda metrics: gammas.append(metrics["gamma"]))
    assert [1 / (1 - gamma) for gamma in gammas] == pytest.approx([32 * 8 ** (k / 4) for k in range(4)])


def test_the_noise_keeps_above_its_floor_which_falls():
    made = toys.trainer(Drift, up.PPO(min_std=0.6, lr=1e-9), up.Network(initial_std=0.01), engine="torch")
    made.train(160, callback=lambda _: True)
    assert made.policy.action_head.log_std.exp().tolist() == pytest.approx([0.6, 0.6])
    assert made.objective.std_floor(1) == pytest.approx(0.1)


@pytest.mark.slow
def test_a_goal_that_no_reward_leads_to_is_found():
    def finds(seed, **settings):
        return (
            trainer("MountainCar-v0", up.PPO(**settings), compile_env=True, seed=seed).train(150_000)["return"] > -190
        )

    assert all(finds(seed) for seed in range(2))
    assert not all(finds(seed, sparse_bonus=0.0) for seed in range(1, 6))


@pytest.mark.parametrize(
    ("rewards", "ends", "expected"),
    [([-1, -1], False, True), ([-1, -1], True, False), ([0, 0], True, True), ([0, 1], False, False)],
)
def test_a_rollout_teaches_nothing_if_all_steps_pay_alike_and_no_end_matters(rewards, ends, expected):
    rollout = Rollout(toys.policy(up.Network()), 2, 1)
    rollout.reward[:, 0, 0], rollout.terminated[1] = rewards, ends
    assert teaches_nothing(rollout) == expected


def test_in_the_second_half_such_a_rollout_moves_no_weight_of_the_actor():
    made, moved = toys.trainer(lambda: toys.Counter(length=5), engine="torch"), []
    made.train(64, callback=lambda _: moved.append(toys.weights(made.policy.actor)))
    assert [torch.equal(*pair) for pair in itertools.pairwise(moved)] == [False, True, True]


def test_correlated_noise_keeps_its_size_and_runs_on_across_rollouts():
    collector = toys.collector(Drift, 2, 500, engine="torch", compile_env=False)
    noise = np.concatenate([collector.collect(0.0, correlation).action.copy() for correlation in (0, 0.8, 0.8)])
    noise = noise.reshape(6, -1)
    assert np.diag(np.corrcoef(noise), 1) == pytest.approx([0, 0.8, 0.8, 0.8, 0.8], abs=0.07)
    assert noise.std(1) == pytest.approx(np.ones(6), abs=0.07)
    assert [up.PPO(noise_correlation=0.8).correlation(progress) for progress in (0, 0.1, 0.3)] == [0.8, 0.4, 0]


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_only_means_past_a_bound_are_pulled_back(engine):
    class Mixed(Drift):
        action_space = Dict(a=Discrete(2), b=Box(-np.inf, np.inf), c=Box(0, 40, (2,)))

        def step(self, action):
            return super().step(np.zeros(2))

    objective = up.PPO(bounds_weight=1.0, entropy_weight=0.0, value_weight=0.0, lr=1e-9)
    made = toys.trainer(Mixed, objective, engine=engine)
    made.policy.action_head.linear.weight.data[:] = 0
    made.policy.action_head.linear.bias.data[:] = torch.tensor([5, 5, 5, -3, 0.5])
    metrics = made.step()
    assert metrics["loss"] - metrics["policy_loss"] == pytest.approx(2**2)
