"""An env under normalising wrappers trains, scores and acts exactly as the bare env does."""

import json

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.spaces import Box
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import upswing as up
from tests import toys
from upswing.base.errors import ConfigError, EnvError

ONCE = up.PPO(epochs=1)


def bare():
    """Far from 0, so that a clip meant for normalised values would flatten it."""
    env = wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda reward: 50 * reward)
    return wrappers.TransformObservation(env, lambda obs: 100 * obs + 1000, Box(-np.inf, np.inf, (4,)))


def normalised():
    """As in CleanRL's scripts."""
    env = wrappers.NormalizeObservation(bare())
    env = wrappers.TransformObservation(env, lambda obs: np.clip(obs, -10, 10), env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env, epsilon=1e-3), lambda reward: np.clip(reward, -9, 9))


def normalised_together():
    env = wrappers.vector.NormalizeObservation(SyncVectorEnv([bare] * 2))
    return wrappers.vector.ClipReward(wrappers.vector.NormalizeReward(env), -10, 10)


def trained(env, objective=ONCE, network=None, **options):
    trainer = toys.trainer(env, objective, network, engine="torch", **options)
    trainer.train(64)
    trainer.close()
    return trainer


def assert_same(trainer, expected):
    torch.testing.assert_close(trainer.policy.state_dict(), expected.policy.state_dict(), rtol=0, atol=0)
    assert trainer.metrics["return"] == expected.metrics["return"] >= 400


@pytest.mark.parametrize(
    ("env", "options", "twin"),
    [
        (normalised, {}, bare),
        (normalised, {"vector": "pool", "processes": 2}, bare),
        (bare, {"wrappers": ["NormalizeObservation", "NormalizeReward", "ClipReward(-1, 1)"]}, bare),
        (normalised_together, {}, lambda: SyncVectorEnv([bare] * 2)),
        (lambda: SyncVectorEnv([normalised] * 2), {}, lambda: SyncVectorEnv([bare] * 2)),
        (lambda: AsyncVectorEnv([normalised] * 2), {}, lambda: SyncVectorEnv([bare] * 2)),
    ],
    ids=["callable", "pool", "wrappers", "around-vector", "inside-vector", "inside-subprocesses"],
)
def test_training_is_that_of_the_bare_env(env, options, twin):
    trainer = trained(env, **options)
    assert_same(trainer, trained(twin))
    assert trainer.recipe.interface.normalised == ("observations", "rewards")


def test_the_policy_normalises_even_if_that_was_left_to_the_wrappers():
    trainer = trained(normalised, up.PPO(epochs=1, normalize_returns=False), up.Network(normalize_observations=False))
    assert_same(trainer, trained(bare))


def test_a_loaded_agent_plays_the_same_episodes_in_every_way_and_resumes(tmp_path):
    trainer = trained(normalised, run_dir=tmp_path / "run")
    agent = up.load(tmp_path / "run")
    scores = [up.evaluate(agent, env, episodes=1) for env in (bare, normalised, normalised())]
    assert scores[0] == scores[1] == scores[2] and scores[0].mean == 50 * scores[0].lengths[0]
    first, second = (env.reset(seed=0)[0] for env in (bare(), agent.make_env(normalised)))
    assert agent.value(first) == agent.value(second) == pytest.approx(trainer.agent().value(first), rel=1e-4)
    assert torch.equal(up.Trainer.resume(tmp_path / "run", normalised).policy.inputs.mean, trainer.policy.inputs.mean)


def test_a_loop_through_a_new_normaliser_is_refused_but_small_raw_numbers_are_not():
    agent = trained(normalised).agent()
    assert agent.act(np.full(4, 0.001)) in (0, 1)
    agent.reset()
    env = normalised()
    with pytest.raises(EnvError, match=r"agent\.make_env"):
        agent.act(env.reset(seed=0)[0])


class Squashed(gymnasium.ObservationWrapper):
    def observation(self, obs):
        return np.tanh(obs)


class Capped(gymnasium.Wrapper):
    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, min(reward, 10), *rest


@pytest.mark.parametrize("wrapper", [Squashed, Capped])
def test_a_wrapper_that_needs_normalised_values_is_refused(wrapper):
    with pytest.raises(ConfigError, match=f"{wrapper.__name__} changes .* beneath the normaliser"):
        toys.trainer(lambda: wrapper(normalised()))


def test_a_frozen_normaliser_stays():
    env = wrappers.NormalizeObservation(bare())
    env.obs_rms.mean[:], env.update_running_mean = 1000, False
    assert not toys.trainer(env, num_envs=1, engine="torch").recipe.interface.normalised
    assert np.abs(env.reset(seed=0)[0]).max() < 10


def test_a_run_from_before_keeps_its_wrappers_at_work(tmp_path):
    toys.trainer(bare, run_dir=tmp_path / "run", engine="torch").save()
    config = json.loads((file := tmp_path / "run" / "config.json").read_text())
    del config["preparation_version"]
    file.write_text(json.dumps(config))
    assert np.abs(up.load(tmp_path / "run").make_env(normalised).reset(seed=0)[0]).max() < 1


@pytest.mark.parametrize("kind", ["plain", "normalised", "normalised-inside"])
def test_a_vector_env_of_stable_baselines_trains_as_gymnasiums_does(kind):
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
    make = normalised if kind == "normalised-inside" else bare
    env = vec_env.DummyVecEnv([lambda: wrappers.TimeLimit(make(), 14)] * 2)
    trainer = trained(vec_env.VecNormalize(env) if kind == "normalised" else env)
    assert_same(trainer, trained(lambda: wrappers.TimeLimit(bare(), 14)))
    assert bool(trainer.recipe.interface.normalised) == (kind != "plain")


@pytest.mark.parametrize("make", [toys.Counter, lambda: toys.Masked("info", legal=2), lambda: toys.Masked("method")])
@pytest.mark.parametrize("kind", ["DummyVecEnv", "SubprocVecEnv"])
def test_stable_baselines_envs_fill_a_rollout_as_plain_ones_do(kind, make):
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
    if kind == "DummyVecEnv":
        env = vec_env.DummyVecEnv([make] * 2)
    else:  # There, as in Gymnasium's, only the env can keep a final observation from being overwritten.
        env = vec_env.SubprocVecEnv([lambda: wrappers.TransformObservation(make(), np.copy, None)] * 2, "fork")
    got, expected = (toys.collector(source, 7, 2, engine="torch").collect() for source in (env, make))
    env.close()
    for name, array in expected.record.items():
        np.testing.assert_array_equal(got.record[name], array, name)
