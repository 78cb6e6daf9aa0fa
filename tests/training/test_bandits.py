"""Envs in which an action changes only its own reward, and those that merely look so."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import upswing as up
from upswing.training.bandits import bandit_episodes


class Cards(gymnasium.Env):
    """Name the card that was shown a step before this one."""

    observation_space, action_space = Discrete(3), Discrete(3)

    def __init__(self, length=30):
        self.length, self.played = length, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cards, self.actions = [0, int(self.np_random.integers(3))], []
        return self.cards[-1], {}

    def step(self, action):
        self.played += 1
        self.actions.append(action)
        reward = self.pay()
        self.cards.append(self.deal())
        return self.cards[-1], reward, len(self.actions) == self.length, False, {}

    def pay(self):
        return float(self.actions[-1] == self.cards[-2])

    def deal(self):
        return int(self.np_random.integers(3))


def variant(**methods):
    return type("Variant", (Cards,), methods)


UNSEEDED = np.random.default_rng(0)
OTHERS = {
    "moves the cards": variant(deal=lambda self: int(self.actions[-1])),
    "pays a step late": variant(pay=lambda self: float(self.actions[-2:][0] == 1)),
    "adds a prize at the end": variant(
        pay=lambda self: Cards.pay(self) + (len(self.actions) == self.length) * (self.actions[3:4] == [2])
    ),
    "tires of one action": variant(pay=lambda self: Cards.pay(self) - (self.actions.count(0) > 24)),
    "never pays": variant(pay=lambda self: 0.0),
    "ignores its seed": variant(deal=lambda self: int(UNSEEDED.integers(3))),
    "never ends": lambda: Cards(length=-1),
    "has a mask": variant(action_masks=lambda self: np.ones(3, bool)),
    "raises": variant(pay=lambda self: 1 / 0),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", OTHERS)
def test_any_lasting_effect_or_doubt_keeps_the_discount(kind, seed):
    assert bandit_episodes(OTHERS[kind](), seed) == []


def test_real_actions_can_make_a_bandit_too():
    env = variant(action_space=Box(0, 2), pay=lambda self: -abs(self.actions[-1][0] - self.cards[-2]))()
    assert set(bandit_episodes(env, 0)) == {30}


def test_an_ordinary_env_is_told_apart_within_a_few_steps():
    env = OTHERS["moves the cards"]()
    bandit_episodes(env, 0)
    assert env.played < 40


def trainer(env=Cards, objective=None, memory="auto", **options):
    return up.Trainer(env, objective, up.Network(memory=memory), seed=0, progress=False, compile_env=False, **options)


@pytest.mark.parametrize("memory", ["auto", "gru"])
def test_a_bandit_gets_no_discount_and_rollouts_of_whole_episodes(memory):
    recipe = trainer(memory=memory).recipe
    assert (recipe.objective.gamma, recipe.rollout_steps, recipe.network.previous_action) == (0, 120, False)


@pytest.mark.parametrize(("budget", "length"), [(10_000, 128), (100_000, 300)])
def test_long_episodes_are_cut_where_the_budget_would_leave_few_updates(budget, length):
    made = trainer(objective=up.PPO(epochs=1), memory="rnn", env_kwargs={"length": 300}, num_envs=2, engine="torch")
    made.train(budget, callback=lambda _: True)
    assert made.recipe.rollout_steps == length


def test_what_is_named_is_held_and_limits_keep_the_discount():
    assert trainer(objective=up.PPO(gamma=0.9)).objective.gamma == 0.9
    assert trainer(rollout_steps=16).recipe.rollout_steps == 16
    assert trainer(limits={"cost": 1}).objective.gamma > 0


def test_a_policy_that_sees_its_rewards_keeps_the_discount_and_its_actions():
    recipe = up.Trainer(Cards, network=up.Network(memory="auto", previous_reward=True), compile_env=False).recipe
    assert recipe.objective.gamma > 0 and recipe.network.previous_action


def test_an_env_that_is_changed_gets_a_discount_again_unless_none_was_named(tmp_path):
    options = {"memory": "rnn", "engine": "torch", "rollout_steps": 4}
    found, named = trainer(run_dir=tmp_path, **options), trainer(objective=up.PPO(gamma=0), **options)
    for made in (found, named):
        made.step()
        made.set_env(length=20)
    assert (found.step()["gamma"], named.objective.gamma) == (pytest.approx(0.95), 0)
    found.save()
    assert up.Trainer.resume(tmp_path, Cards, progress=False).objective == found.objective


def test_a_slow_env_is_given_up(monkeypatch):
    monkeypatch.setattr("upswing.training.bandits.SECONDS", -1)
    assert (bandit_episodes(env := Cards(), 0), env.played) == ([], 0)


def test_auto_is_recorded_as_what_it_stood_for_and_opens_by_either_name(tmp_path):
    made = trainer(OTHERS["moves the cards"], up.PPO(epochs=1), run_dir=tmp_path, rollout_steps=4, engine="torch")
    made.train(64)
    for network in (None, up.Network(memory="auto")):
        saved = up.load(tmp_path, network=network).policy.network
        assert (saved.memory, saved.previous_action) == ("lru", True)


def test_an_lru_looks_less_far_past_a_time_limit():
    with_memory, without = (trainer(OTHERS["moves the cards"], memory=each).objective for each in ("lru", None))
    assert (with_memory.at(1, 20).gamma, without.at(1, 10).gamma) == pytest.approx((1 - 1 / 30, 0.99))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "steps", "least"), [("CountRecallEasy", 400_000, 0.5), ("RepeatPreviousMedium", 150_000, 0.5)]
)
def test_the_default_memory_counts_and_holds_a_long_delay(task, steps, least):
    env = f"popgym-{task}-v0"
    made = up.Trainer(env, seed=0, progress=False)
    made.train(steps)
    assert up.evaluate(made.agent(), env, episodes=50).mean > least
