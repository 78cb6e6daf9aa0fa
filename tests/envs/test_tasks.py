import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.utils.env_checker import check_env
from numpy.testing import assert_allclose, assert_array_equal
from pettingzoo.test import parallel_api_test, parallel_seed_test

import upswing as up
from tests import toys
from upswing.envs import Task, tasks
from upswing.envs.tasks import junction
from upswing.envs.tasks.roads import lay_roads


def test_the_stateless_cartpole_is_gymnasiums_without_its_velocities():
    envs = gymnasium.make("upswing/StatelessCartPole-v0"), gymnasium.make("CartPole-v1")
    assert_array_equal(envs[0].reset(seed=1)[0], envs[1].reset(seed=1)[0][[0, 2]])
    for action in (0, 1, 1):
        (obs, *results), (expected, *expected_results) = (env.step(action) for env in envs)
        assert (obs.tolist(), results) == (expected[[0, 2]].tolist(), expected_results)
    assert envs[0].spec.max_episode_steps == envs[1].spec.max_episode_steps


@pytest.mark.parametrize("id", [*tasks.SINGLE, *tasks.TEAMS])
def test_the_compiled_form_equals_the_plain_one(id):
    plain = tasks.make_env(id) if id in tasks.TEAMS else gymnasium.make(id)
    network = up.Network(hidden=(), comm=up.CommNet(range=2.0) if "Easy" in id else None)
    compiled = toys.collector(id, 230, network=network)
    expected = toys.collector(plain, 230, network=network, compile_env=False)
    ours, theirs = compiled.collect(), expected.collect()
    assert compiled.is_exact and not expected.is_compiled
    assert ours.ended.any()
    for name in ("valid", "start", "obs", "position", "reward", "terminated", "truncated"):
        mine, other = (getattr(rollout, name)[:230] for rollout in (ours, theirs))
        where = ... if name == "valid" else ours.counted
        assert_allclose(mine[where], other[where], atol=1e-4, err_msg=name)
    assert_allclose(ours.obs[231:][ours.truncated], theirs.obs[231:][ours.truncated], atol=1e-4)
    assert [episode.info for episode in compiled.episodes] == [episode.info for episode in expected.episodes]


@pytest.mark.parametrize("id", tasks.SINGLE)
@pytest.mark.filterwarnings("ignore:.*Box")
def test_gymnasiums_checker_passes(id):
    check_env(gymnasium.make(id).unwrapped)


@pytest.mark.parametrize("id", tasks.TEAMS)
@pytest.mark.filterwarnings("ignore:No agents present but not all possible_agents")
def test_pettingzoos_checks_pass(id):
    parallel_api_test(tasks.make_env(id), num_cycles=100)
    parallel_seed_test(lambda: tasks.make_env(id))


@pytest.mark.parametrize(
    ("id", "answer", "steps"),
    [("RepeatAfterMe-v0", lambda seen: ([0, 0, *seen])[-3], 99), ("RepeatInitialObs-v0", lambda seen: seen[0], 100)],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_repeat_tasks_pay_for_the_right_bit(id, answer, steps, sign):
    env = gymnasium.make(f"upswing/{id}")
    for seed in range(4):
        seen, total, ended = [env.reset(seed=seed)[0]], 0, False
        while not ended:
            obs, reward, ended, *_ = env.step(answer(seen) if sign > 0 else 1 - answer(seen))
            seen, total = [*seen, obs], total + reward
        assert total == sign * steps
        assert any(seen[1:]) == (id == "RepeatAfterMe-v0")


def test_levers_pays_the_authors_score():
    env = tasks.make_env("upswing/Levers-v0", pool=6)
    for pulls, score in (([0, 1, 2, 3, 4], 1), ([2] * 5, 0), ([0, 0, 1, 1, 4], 0.5)):
        assert len(set(env.reset()[0].values())) == 5
        assert set(env.step(dict(zip(env.agents, pulls, strict=True)))[1].values()) == {score}
    chance = up.evaluate(toys.trainer("upswing/Levers-v0").agent(), "upswing/Levers-v0", episodes=4000, greedy=False)
    assert chance.mean == pytest.approx(0.59, abs=0.01)


@pytest.mark.parametrize(
    ("size", "lanes", "entries", "routes"),
    [
        (7, ((3,), (), (3,), ()), 2, 4),
        (14, ((7,), (6,), (6,), (7,)), 4, 12),
        (18, ((5, 13), (4, 12), (4, 12), (5, 13)), 8, 56),
    ],
)
def test_routes_run_cell_by_cell_from_edge_to_edge(size, lanes, entries, routes):
    roads = lay_roads(size, *lanes)
    assert (roads.entries, len(roads.routes)) == (entries, routes)
    for route, length in zip(roads.routes, roads.lengths, strict=True):
        assert (np.abs(np.diff(route[:length], axis=0)).sum(1) == 1).all()
        assert all({0, size - 1} & set(end) for end in route[[0, length - 1]].tolist())


def test_two_cars_that_both_go_collide_in_the_junction():
    env = junction.easy(arrival_rate=1.0).env()
    env.reset(seed=0)
    rewards = [env.step(dict.fromkeys(env.agents, 1))[1] for _ in range(3)]
    assert_allclose([each["agent_0"] for each in rewards], [-0.01, -0.02, -5.03])
    assert_allclose([rewards[2][agent] for agent in ("agent_1", "agent_2")], [-5.03, -0.02])
    assert len(env.agents) == 5
    assert env.step(dict.fromkeys(env.agents, 0))[4]["agent_0"]["failure"] == 1


def test_the_arrival_rate_rises_in_training_and_is_final_in_evaluation():
    trainer = toys.trainer("upswing/TrafficJunctionEasy-v0", up.PPO(anneal_steps=64))
    rates = []
    for _ in range(4):
        trainer.step()
        with trainer._batch.objects() as envs:
            rates.append(envs[0].state[junction.RATE])
    assert_allclose(rates, [0.1, 0.2, 0.3, 0.3])
    assert junction.easy().state[junction.RATE] == 0.3


def test_a_time_limit_given_as_an_argument_reaches_the_compiled_form():
    metrics = toys.trainer("upswing/Pendulum-v1", env_kwargs={"max_episode_steps": 3}).step()
    assert_array_equal([metrics["episode_length"], metrics["episodes"]], [3, 4])


def test_a_box_of_whole_numbers_reaches_a_task_rounded():
    task = Task(
        Discrete(1), Box(-2, 2, (1,), np.int64), [0], lambda *_: None, lambda _, action, *__: (action[0], False)
    )
    compiled, plain = (toys.collector(task, 20, compile_env=how).collect() for how in (True, False))
    assert_array_equal(compiled.reward.ravel(), np.rint(2 * compiled.action.ravel()).clip(-2, 2))
    assert_array_equal(compiled.reward, plain.reward)
