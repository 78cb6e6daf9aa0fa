import copy
import pickle

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import upswing as up
from tests import toys


@pytest.mark.slow
@pytest.mark.parametrize("memory", [None, "lstm", "gtrxl"])
@pytest.mark.parametrize("id", ["CartPole-v1", "Pendulum-v1"])
def test_a_loaded_agent_plays_by_hand_as_evaluate_does(id, memory, tmp_path):
    network = up.Network(memory=memory, previous_action=True, previous_reward=True)
    arguments = {"max_episode_steps": 30}
    toys.trainer(id, None, network, run_dir=tmp_path, env_kwargs=arguments).train(32)
    agent, env, totals = up.load(tmp_path), gymnasium.make(id, **arguments), []
    before = {name: part.clone() for name, part in agent.policy.state_dict().items()}
    first_seed = int(np.random.default_rng(5).integers(2**31))
    for seed in (first_seed, first_seed + 1):
        agent.reset()
        (obs, _), rewards, ended = env.reset(seed=seed), [None], False
        while not ended:
            agent.value(obs, reward=rewards[-1])
            obs, reward, terminated, truncated, _ = env.step(agent.act(obs, reward=rewards[-1]))
            rewards, ended = [*rewards, reward], terminated or truncated
        totals.append(sum(rewards[1:]))
    result = up.evaluate(agent, id, episodes=2, seed=5, env_kwargs=arguments)
    assert result.returns == pytest.approx(totals, rel=1e-4)
    assert (result.mean, result.std) == pytest.approx((np.mean(totals), np.std(totals)), rel=1e-3)
    torch.testing.assert_close(agent.policy.state_dict(), before, atol=0, rtol=0)


def test_memory_lasts_until_reset():
    agent = up.Agent(toys.policy(up.Network(memory="gru"), action_space=Box(-9, 9, (1,))))
    first, second = agent.act([1, 0, 1]), agent.act([1, 0, 1])
    agent.reset()
    assert first == agent.act([1, 0, 1]) != second


def test_evaluation_says_whether_it_was_greedy_and_repeats_by_seed():
    agent = toys.trainer("upswing/CartPole-v1").agent()
    greedy, sampled, again = (up.evaluate(agent, "upswing/CartPole-v1", greedy=each) for each in (True, False, False))
    assert (greedy.greedy, sampled.greedy) == (True, False)
    assert greedy.returns != sampled.returns == again.returns


def test_short_episodes_are_not_favoured():
    lengths = iter([1, 50] * 8)
    result = up.evaluate(toys.trainer(toys.Counter).agent(), lambda: toys.Counter(next(lengths)), episodes=32)
    assert result.mean == 25.5


def test_an_agent_is_a_snapshot():
    trainer = toys.trainer(toys.Random)
    agent, before = trainer.agent(), toys.weights(trainer.policy)
    trainer.step()
    assert torch.equal(toys.weights(agent.policy), before)


def test_muting_changes_a_team_and_leaves_the_agent_as_it_was():
    trainer = toys.trainer("upswing/Levers-v0", network=up.Network(comm=up.CommNet()))
    agent = trainer.agent()
    talking, muted, again = (
        up.evaluate(agent, "upswing/Levers-v0", mute=each).returns for each in (False, True, False)
    )
    assert talking == again != muted


def test_a_copy_of_an_agent_goes_its_own_way_from_the_same_memory():
    agent = up.Agent(toys.policy(up.Network(memory="lstm", previous_action=True), action_space=Box(-9, 9, (1,))))
    agent.act([1, 0, 1])
    copies = copy.deepcopy(agent), pickle.loads(pickle.dumps(agent))
    expected = [agent.act([0, step, 0]) for step in range(3)]
    for each in copies:
        assert [each.act([0, step, 0]) for step in range(3)] == expected
    with pytest.raises(up.UpswingError, match="cannot be copied"):
        copy.deepcopy(toys.trainer(toys.Counter))


def test_an_agent_trained_with_masks_says_when_it_gets_none(tmp_path):
    toys.trainer(lambda: toys.Masked("info"), run_dir=tmp_path).train(16)
    with pytest.warns(up.UpswingWarning, match="trained with action masks"):
        up.load(tmp_path).act([0])


def test_neighbouring_seeds_share_no_episodes():
    agent = toys.trainer(toys.Random).agent()
    first, second = (set(up.evaluate(agent, toys.Random, episodes=16, seed=seed).returns) for seed in (0, 1))
    assert len(first | second) == 32


def test_evaluating_on_a_trainers_own_env_does_not_join_two_episodes():
    env = gymnasium.vector.SyncVectorEnv([lambda: toys.Counter(10)] * 2)
    trainer = toys.trainer(env)
    for _ in range(3):
        trainer.step()
        up.evaluate(trainer.agent(), env, episodes=2)
    trainer.step()
    assert trainer.step()["episode_length"] == 10


@pytest.mark.slow
def test_bad_input_is_named(tmp_path):
    toys.trainer(toys.Random, None, up.Network(memory=toys.Leaky, previous_reward=True), run_dir=tmp_path).train(16)
    with pytest.raises(up.UpswingError, match=r"your own memory \(Leaky\)"):
        up.load(tmp_path)
    with pytest.raises(up.UpswingError, match="does not fit the weights"):
        up.load(tmp_path, network=up.Network((7,), memory=toys.Leaky))
    agent = up.load(tmp_path, network=up.Network(memory=toys.Leaky, previous_reward=True))
    for obs, message in (
        ([0, np.inf, 0], r"obs\[1\] is inf"),
        ([0, 0], r"shape \[2\]"),
        ((np.zeros(3), {}), "not numbers"),
    ):
        with pytest.raises(up.UpswingError, match=message):
            agent.act(obs)
    agent.act([0, 0, 0])
    with pytest.raises(up.UpswingError, match="reward=reward"):
        agent.act([0, 0, 0])
    with pytest.raises(up.UpswingError, match="trained on the observation space"):
        up.evaluate(agent, "CartPole-v1")
    with pytest.raises(up.UpswingError, match="has not ended after 50 steps"):
        up.evaluate(agent, lambda: toys.Random(length=10**9), episodes=1, max_episode_steps=50)
