import json

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Text
from gymnasium.wrappers import TransformObservation, TransformReward

import upswing as up
from tests import toys


def learnt(env, steps, objective=None, network=None, **options):
    trainer = up.Trainer(env, objective, network, seed=0, progress=False, **options)
    trainer.train(steps)
    return up.evaluate(trainer.agent(), env, episodes=20).mean, trainer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "steps"),
    [(up.PPO(), 40_000), (up.IMPALA(), 150_000), (up.AWR(), 30_000), (up.Reinforce(), 60_000)],
    ids=lambda each: str(each)[:6],
)
def test_each_objective_learns_cartpole_without_a_warning(objective, steps):
    mean, trainer = learnt("upswing/CartPole-v1", steps, objective)
    assert mean > 300
    assert trainer.findings == []


@pytest.mark.slow
def test_continuous_actions_are_learnt():
    assert learnt("upswing/Pendulum-v1", 120_000)[0] > -300


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["lstm", "gru", None])
@pytest.mark.filterwarnings("ignore::upswing.UpswingWarning")
def test_the_past_is_learnt_only_with_memory(memory):
    mean, _ = learnt("upswing/RepeatAfterMe-v0", 40_000, network=up.Network(hidden=(), memory=memory, memory_size=32))
    assert mean > 90 if memory else mean < 20


@pytest.mark.slow
def test_the_scale_of_observations_and_rewards_does_not_matter():
    def scaled(factor):
        env = TransformReward(gymnasium.make("upswing/CartPole-v1"), lambda reward: reward / factor)
        return TransformObservation(env, lambda obs: (obs + 3) * factor, Box(-np.inf, np.inf, (4,)))

    for factor in (1e-6, 1e6):
        assert learnt(lambda factor=factor: scaled(factor), 20_000)[0] * factor > 300


def test_the_statistics_are_those_of_all_steps_so_far():
    trainer, seen = toys.trainer(toys.Random), []
    for _ in range(3):
        trainer.step()
        seen.append(trainer._state.source.rollout.obs[:8].reshape(-1, 3).copy())
    np.testing.assert_allclose(trainer.policy.inputs.mean, np.concatenate(seen).mean(0), atol=1e-6)
    np.testing.assert_allclose(trainer.policy.inputs.scale, 1 / np.concatenate(seen).std(0), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["native", "torch"])
def test_a_seed_repeats_and_leaves_global_state_alone(engine):
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    trainers = [toys.trainer("CartPole-v1", seed=seed, engine=engine, threads=2) for seed in (1, 1, 2)]
    for trainer in trainers:
        trainer.train(32)
    first, again, other = (toys.weights(trainer.policy) for trainer in trainers)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads


def test_the_target_counts_all_steps(tmp_path):
    trainer = toys.trainer(toys.Random, run_dir=tmp_path, seed=None)
    trainer.train(64)
    with pytest.warns(up.UpswingWarning, match="64 steps have been taken already"):
        trainer.train(64)
    trainer.train(96)
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [line["steps"] for line in lines] == [16, 32, 48, 64, 80, 96]
    assert json.loads((tmp_path / "config.json").read_text())["seed"] == trainer.recipe.seed


class OldGym:
    def reset(self): ...
    def step(self, action): ...


class OldStep(toys.Counter):
    def step(self, action):
        return self.buffer, 1.0, False, {}


class OldReset(toys.Counter):
    def reset(self, seed=None):
        return self.buffer


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPol-v1", {}, "Did you mean CartPole-v1"),
        ("no_such_module:make", {}, "Cannot import 'no_such_module'"),
        ("tests.toys:Countr", {}, "Did you mean Counter"),
        (42, {}, "Expected an env, but got a int"),
        (OldGym, {}, "old Gym API"),
        (OldStep, {}, "4 values.*old Gym API"),
        (OldReset, {}, "old Gym API"),
        (lambda: toys.Random(Dict(x=Box(0, 1), mission=Text(9))), {}, r"obs\['mission'\] is a Text.*FilterObservation"),
        (lambda env=toys.Counter(): env, {}, "same env every time"),  # noqa: B008
        (toys.Counter(), {}, "num_envs is 2, but the env given holds 1"),
        ("CartPole-v1", {"env_kwargs": {"speed": 3}}, "unexpected keyword argument 'speed'"),
        ("FrozenLake-v1", {"env_kwargs": {"map_name": "5x5"}}, "raised KeyError: '5x5' .frozen_lake.py"),
        ("CartPole-v1", {"objective": up.Cloning()}, "Cloning imitates recorded actions"),
        ("CartPole-v1", {"num_envs": 0}, "num_envs must be at least 1"),
        ("CartPole-v1", {"engine": "fast"}, "engine must be one of 'auto'"),
        ("CartPole-v1", {"device": "cuda:99"}, "'cuda:99' cannot be used"),
        ("CartPole-v1", {"objective": "ppo"}, "objective must be an Objective"),
    ],
)
def test_bad_input_is_named(env, options, message):
    with pytest.raises(up.UpswingError, match=message):
        toys.trainer(env, **options).step()


def test_a_folder_with_anything_in_it_is_never_overwritten(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(up.UpswingError, match="never overwritten"):
        toys.trainer(toys.Counter, run_dir=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
