"""A plain function as a player, and as a place to start from."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple

import upswing as up
from tests import toys
from upswing.cli import main
from upswing.training.imitation import advise


def pump(obs):
    return 2 * int(obs[1] > 0)


def first(obs):
    return 0


def test_a_rule_gets_the_episodes_that_an_agent_does():
    agent = toys.trainer("CartPole-v1", engine="torch", compile_env=False).agent()
    ours, theirs = (up.evaluate(each, "CartPole-v1", episodes=19, seed=4) for each in (agent, agent.act))
    assert ours.returns == theirs.returns and len(set(ours.returns)) > 1


def test_a_rule_is_recorded():
    (episode,) = up.record(pump, "MountainCar-v0", episodes=1, seed=0)
    assert episode["actions"].tolist() == [*map(pump, episode["observations"][:-1])] and episode["terminations"][-1]


@pytest.mark.slow
def test_a_rule_is_imitated_and_then_beaten():
    def score(steps):
        trainer = up.Trainer("MountainCar-v0", init_from=pump, seed=0, progress=False)
        trainer.train(steps)
        return up.evaluate(trainer.agent(), "MountainCar-v0").mean

    rule = up.evaluate(pump, "MountainCar-v0").mean
    assert score(1) == pytest.approx(rule, abs=3)
    assert score(150_000) > rule + 10


@pytest.mark.slow
def test_training_that_goes_wrong_returns_the_clone_whose_critic_was_fitted():
    trainer = up.Trainer("MountainCar-v0", up.PPO(gamma=0.9), init_from=pump, seed=0, progress=False)
    trainer.train(1024, callback=lambda _: trainer.policy.action_head.linear.weight.data.zero_() is None)
    assert up.evaluate(trainer.agent(), "MountainCar-v0").mean > -130
    assert trainer.agent().value(np.float32([-0.5, 0])) == pytest.approx(-10, abs=1)


def test_a_rule_that_cannot_be_matched_is_said_to_be():
    class Hidden(gymnasium.Env):
        observation_space, action_space, secret = Discrete(1), Discrete(2), 0

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            Hidden.secret = self.np_random.integers(2)
            return 0, {}

        def step(self, action):
            return 0, float(action == Hidden.secret), True, False, {}

    trainer = toys.trainer(Hidden, init_from=lambda _: Hidden.secret, imitation_updates=1, engine="torch")
    with pytest.warns(up.UpswingWarning, match="and the rule 1. .* knows more than the observation"):
        trainer.train(16)


def test_the_rule_sees_observations_and_gives_actions_as_the_env_does():
    seen = Dict(a=Discrete(3, start=2), b=Box(0, 9, (2,), np.int16), c=Sequence(Box(0, 1, (2,)), stack=True))
    taken = Dict(pick=MultiDiscrete([2, 3], start=[1, 1]), push=Box(0, 40, (2,)))
    network = up.Network(entities=up.Entities("c"))
    rollout = toys.collector(partial(toys.Random, seen, taken), 6, 2, network, "torch", compile_env=False).collect()

    def rule(obs):
        assert seen.contains(obs)
        return {"pick": [2, obs["a"] - 1], "push": [10, 30]}

    advise(rule, rollout)
    assert rollout.action[..., 1].tolist() == rollout.obs[:6, ..., 0].tolist()
    assert (rollout.action[..., [0, 2, 3]] == [1, -0.5, 0.5]).all()


@pytest.mark.parametrize(
    ("env", "rule", "message"),
    [
        (toys.Counter, lambda obs: None, "returns None"),
        (toys.Counter, lambda obs: 2, r"gives 2, but action must be in Discrete\(2\)"),
        (toys.Shifts, first, "needs a single agent"),
        (gymnasium.vector.SyncVectorEnv([toys.Counter] * 2), first, "Give one as eval_env"),
        (toys.Counter, "tests.toys:nothing", "no function 'nothing'"),
    ],
)
def test_a_bad_rule_is_named(env, rule, message):
    with pytest.raises(up.UpswingError, match=message):
        toys.trainer(env, init_from=rule, engine="torch").step()


def test_the_rule_sees_a_nested_mask_as_the_env_gives_it():
    class Nested(toys.Random):
        def reset(self, **options):
            return {"x": 0, "action_mask": (np.int8([0, 1]), np.int8([0, 0, 1]))}, {}

        def step(self, action):
            return self.reset()[0], 0.0, False, False, {}

    seen = Dict(x=Discrete(1), action_mask=Tuple([MultiBinary(2), MultiBinary(3)]))
    env = partial(Nested, seen, MultiDiscrete([2, 3]))
    rollout = toys.collector(env, 2, engine="torch", compile_env=False).collect()
    advise(lambda obs: [mask.argmax() for mask in obs["action_mask"]], rollout)
    assert (rollout.action == [1, 2]).all()


def test_an_illegal_choice_is_named():
    rollout = toys.collector(partial(toys.Masked, "info"), 8, engine="torch", compile_env=False).collect()
    with pytest.raises(up.UpswingError, match="gives 0, which the env's mask rules out"):
        advise(first, rollout)


def test_a_run_needs_its_rule_again_only_until_it_is_imitated(tmp_path):
    trainer = toys.trainer(toys.Counter, init_from=first, imitation_updates=1, run_dir=tmp_path, engine="torch")
    trainer.save()
    with pytest.raises(up.UpswingError, match="has yet to imitate its rule"):
        up.Trainer.resume(tmp_path, toys.Counter, progress=False).train(16)
    up.Trainer.resume(tmp_path, toys.Counter, init_from=first, progress=False).train(16)
    assert up.Trainer.resume(tmp_path, toys.Counter, progress=False).train(32)["steps"] == 32


def test_a_timed_run_from_a_rule_is_repeated_exactly_once_the_rule_is_trusted(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("upswing.training.budget.time", toys.clock(1.0))
    rule, runs = ["--init-from", "tests.training.test_rules:pump"], [str(tmp_path / name) for name in "ab"]
    assert main(["train", "MountainCar-v0", *rule, "--seconds", "0.01", "--run-dir", runs[0]]) == 0
    assert main(["train", "--config", runs[0], "--run-dir", runs[1]]) == 2
    assert "If you trust it" in capsys.readouterr().err
    assert main(["train", "--config", runs[0], *rule, "--run-dir", runs[1]]) == 0
    assert torch.equal(*(toys.weights(up.Trainer.resume(run, progress=False).policy) for run in runs))
