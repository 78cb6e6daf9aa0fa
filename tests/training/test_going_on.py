"""Training that goes on from earlier training learns, and keeps what was learnt."""

import numpy as np
import pytest
import torch

import upswing as up
from examples.inventory import InventoryEnv, base_stock
from tests import toys
from upswing.runs.folder import RunFolder

DEMO, SWING = "upswing/StatelessCartPole-v0", "upswing/Pendulum-v1"


def rates(run):
    return [line["lr"] for line in RunFolder.open(run).metrics()]


def test_a_later_target_takes_the_schedule_back_by_as_much_as_it_adds(tmp_path):
    trainer = toys.trainer(toys.Random, up.PPO(lr=1e-3, anneal_to=0), run_dir=tmp_path)
    trainer.train(48)
    trainer.train(64)  # A quarter is new, so it starts from half of the rate.
    trainer.train(6400, callback=lambda metrics: True)
    up.Trainer.resume(tmp_path, toys.Random, progress=False).step()
    resumed = 0.99**0.5 * (1 - 16 / 6336)
    assert np.array(rates(tmp_path)) / 1e-3 == pytest.approx([1, 2 / 3, 1 / 3, 0.5, 0.99**0.5, resumed])


@pytest.mark.parametrize("schedule", ["linear", lambda progress: 1 - progress])
def test_a_named_length_stays_and_no_step_is_taken_at_a_rate_of_zero(schedule, tmp_path):
    objective = up.PPO(lr=1e-3, anneal_to=0, anneal_steps=32, lr_schedule=schedule)
    trainer = toys.trainer(toys.Random, objective, run_dir=tmp_path)
    trainer.train(16)
    trainer.train(48)
    trainer.step()
    assert rates(tmp_path) == pytest.approx([1e-3, 5e-4, 1e-4, 1e-4])


@pytest.mark.slow
def test_the_demo_learns_after_a_short_first_call():
    trainer = up.Trainer(DEMO, seed=0, progress=False)
    trainer.train(8192)
    trainer.train(300_000, callback=lambda metrics: metrics["return"] > 150)
    assert trainer.metrics["return"] > 150


def by_the_rule(seed):
    env = InventoryEnv()
    observations, actions, rewards = [env.reset(seed=seed)[0]], [], []
    for _ in range(env.horizon):
        actions.append(base_stock(observations[-1]))
        observation, reward, *_ = env.step(actions[-1])
        observations.append(observation)
        rewards.append(reward)
    ends = {"terminations": np.zeros(env.horizon, bool), "truncations": np.arange(env.horizon) == env.horizon - 1}
    return {"observations": observations, "actions": actions, "rewards": rewards, **ends}


@pytest.mark.slow
def test_ppo_keeps_a_clones_skill(tmp_path):
    data = [by_the_rule(seed) for seed in range(40)]
    up.Trainer(InventoryEnv, up.Cloning(), data=data, seed=0, run_dir=tmp_path, progress=False).train(300_000)
    trainer, kl = up.Trainer(InventoryEnv, init_from=tmp_path, seed=0, progress=False), []
    before = up.evaluate(trainer.agent(), InventoryEnv, episodes=8, seed=99).mean
    trainer.train(24_000, callback=lambda metrics: kl.append(metrics["kl"]))
    assert up.evaluate(trainer.agent(), InventoryEnv, episodes=8, seed=99).mean > 0.99 * before > 17_000
    assert max(kl) < 0.2 and trainer.findings == []


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_a_runaway_update_is_undone_and_taken_with_smaller_steps(engine, tmp_path):
    trainer = toys.trainer(SWING, engine=engine, run_dir=tmp_path, rollout_steps=64)
    trainer.policy.action_head.log_std.detach().fill_(-7)  # As after loading a clone's weights by hand.
    with pytest.warns(up.UpswingWarning, match="runaway-kl"):
        trainer.train(256)
    trainer.train(1024, callback=lambda metrics: True)
    assert trainer.metrics["kl"] < 0.2 and trainer.metrics["lr"] < 1e-4
    assert up.Trainer.resume(tmp_path, progress=False).step()["lr"] < 1e-4


@pytest.mark.parametrize(
    ("network", "std"), [(None, 0.25), (up.Network(initial_std=0.3), 0.3), (up.Network(initial_std=1), 1)]
)
def test_a_run_starts_with_the_others_noise_unless_it_names_its_own(network, std, tmp_path):
    first = toys.trainer(SWING, None, up.Network((8,)), run_dir=tmp_path / "first")
    first.policy.action_head.log_std.detach().fill_(np.log(0.25))
    first.save()
    second = toys.trainer(SWING, None, network, init_from=tmp_path / "first", run_dir=tmp_path / "second")
    second.close()
    for trainer in (second, up.Trainer.resume(tmp_path / "second", progress=False)):
        assert trainer.policy.action_head.log_std.exp().item() == pytest.approx(std)
        assert trainer.policy.network.hidden == (8,)


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_a_frozen_layer_is_still_frozen_after_resuming(engine, tmp_path):
    trainer = toys.trainer(SWING, engine=engine, run_dir=tmp_path)
    trainer.policy.actor.dense[0].requires_grad_(False)
    trainer.train(16)
    resumed = up.Trainer.resume(tmp_path, progress=False)
    resumed.train(48)
    moved = [not torch.equal(*(each.policy.actor.dense[k].weight for each in (trainer, resumed))) for k in (0, 2)]
    assert moved == [False, True]
