import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch.testing import assert_close

import upswing as up
from tests import toys
from upswing import losses
from upswing.engines.torch.engine import TorchEngine
from upswing.objectives.minibatches import Passes
from upswing.returns import gae
from upswing.training.learner import Learner
from upswing.training.targets import transitions

OBJECTIVES = [up.PPO(epochs=2), up.IMPALA(upgo_weight=1), up.AWR(batches=3, replay_steps=32), up.Reinforce()]
MEMORIES = [None, "lstm", "gru", "rnn", up.GTrXL(window=3), toys.Leaky]
every_objective = pytest.mark.parametrize("objective", OBJECTIVES, ids=lambda each: type(each).__name__)


@pytest.mark.slow
@every_objective
@pytest.mark.parametrize("memory", MEMORIES, ids=lambda each: str(each)[:6])
def test_every_objective_trains_every_memory(objective, memory, tmp_path):
    masked = (OBJECTIVES.index(objective) + MEMORIES.index(memory)) % 2

    def env():
        return toys.Masked("info", choices=4, legal=2) if masked else toys.Random()

    network = up.Network(hidden=(7,), memory=memory, memory_size=6)
    trainer = toys.trainer(env, objective, network, run_dir=tmp_path)
    before = [weight.clone() for weight in trainer.policy.parameters()]
    metrics = trainer.train(48)
    assert np.isfinite(list(metrics.values())).all()
    assert not any(map(torch.equal, before, trainer.policy.parameters()))
    assert metrics["entropy"] == pytest.approx(np.log(2 if masked else 3), abs=0.05)
    loaded = up.load(tmp_path, network=network if memory is toys.Leaky else None)
    assert up.evaluate(loaded, env, episodes=2) == up.evaluate(trainer.agent(), env, episodes=2)


SHARED = {"lr": 1e-9, "gamma": 0.9, "value_weight": 0.3, "entropy_weight": 0.2, "normalize_returns": False}


@pytest.mark.parametrize("name", ["ppo", "impala", "reinforce", "awr"])
def test_an_update_follows_the_gradient_of_the_public_loss(name):
    """Each objective against the losses for any loop, on a rollout that another policy played."""
    policy = toys.policy(up.Network(hidden=(5,), memory="gru", memory_size=4))
    rollout, engine, rng = toys.random_rollout(policy, 9, 1), TorchEngine(policy), np.random.default_rng(0)
    rollout.valid[:], rollout.reward[:] = True, rng.normal(size=rollout.reward.shape)
    rollout.terminated[2] = rollout.truncated[5] = rollout.start[3] = rollout.start[6] = True
    rollout.log_prob[:] = engine.log_probs(rollout).numpy() + 0.3 * rng.normal(size=rollout.reward.shape)
    config = {
        "ppo": up.PPO(epochs=1, lam=0.8, **SHARED),
        "impala": up.IMPALA(upgo_weight=0.4, standardize=False, **SHARED),
        "reinforce": up.Reinforce(**SHARED),
        "awr": up.AWR(batches=1, replay_steps=9, lam=0.8, beta=0.5, **SHARED),
    }[name]
    learner = Learner(engine, config, rollout, rng)

    steps = list(transitions(engine, rollout, 0))
    outputs = engine.run(rollout, *engine.place(rollout, [rollout.units()]))
    chosen, old = (outputs.action, torch.from_numpy(rollout.action[..., 0]).long()), torch.from_numpy(rollout.log_prob)
    advantage = gae(*steps, gamma=0.9, lam=1.0 if name == "reinforce" else 0.8)
    standard = (advantage - advantage.mean()) / advantage.std(correction=0)
    squared_error = (outputs.value - steps[1] - advantage).square().mean()
    if name == "impala":
        loss, half = losses.vtrace_loss(*chosen, steps[0], outputs.value, *steps[2:], old, gamma=0.9)
        loss, squared_error = loss + 0.4 * losses.upgo_loss(*chosen, *steps, gamma=0.9, old_log_prob=old), 2 * half
    elif name == "awr":
        loss = losses.awr_loss(*chosen, advantage, beta=0.5)
    else:
        loss = losses.ppo_loss(*chosen, standard, old) if name == "ppo" else losses.reinforce_loss(*chosen, standard)
    total = loss + 0.3 * squared_error - 0.2 * losses.log_prob_and_entropy(*chosen)[1].mean()
    expected = torch.autograd.grad(total, list(policy.parameters()))

    metrics = learner.update(0.0, updates=5)
    assert_close([weight.grad for weight in policy.parameters()], list(expected), atol=1e-5, rtol=1e-4)
    assert metrics["policy_loss"] == pytest.approx(loss.item(), abs=1e-5)


def test_minibatches_cover_every_step_once_an_epoch():
    rollout = toys.collector(toys.Counter, 13, 5).collect()
    parts = Passes(1, 64).indexes(rollout, np.random.default_rng(0))
    assert sorted(np.concatenate(parts, 1).ravel()) == list(range(65))
    assert {part.size for part in parts} == {1, 2}


@every_objective
def test_equal_advantages_give_a_finite_update(objective):
    trainer = toys.trainer(lambda: toys.Counter(1, "terminated"), objective, num_envs=5, rollout_steps=13)
    assert np.isfinite(list(trainer.step().values())).all()


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_a_log_ratio_of_100_and_9000_action_dimensions_stay_finite(engine):
    trainer = toys.trainer(lambda: toys.Random(action_space=Box(-1, 1, (9000,))), up.PPO(epochs=2), engine=engine)
    with pytest.warns(up.UpswingWarning, match="runaway-kl"):
        trainer.step()
    rollout = trainer._state.source.collect()
    rollout.log_prob -= 100
    assert np.isfinite(list(toys.learn(trainer, rollout).values())).all()


def test_awr_reports_a_low_effective_sample_size():
    with pytest.warns(up.UpswingWarning, match="effective sample size"):
        metrics = toys.trainer(toys.Random, up.AWR(beta=0.05, max_weight=1e30, batches=1), rollout_steps=64).step()
    assert metrics["effective_samples"] < 0.05


def test_awrs_replay_keeps_the_newest_rollouts():
    trainer = toys.trainer(toys.Random, up.AWR(batches=1, replay_steps=32))
    rewards = []
    for _ in range(3):
        trainer.step()
        rewards.append(trainer._state.source.rollout.reward.copy())
    np.testing.assert_array_equal(
        trainer._state.learner._replay.state()["record"]["reward"], np.concatenate(rewards[:0:-1], 1)
    )
