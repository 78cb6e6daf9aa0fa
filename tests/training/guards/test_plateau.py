from types import SimpleNamespace

import numpy as np
import pytest

import upswing as up
from tests import toys
from upswing.agents.sources.protocol import Episode
from upswing.base.guards import Alerts
from upswing.training.guards.stalls import PlateauCheck


def verdicts(gain, seed, episodes=20, spread=1.0):
    """The steps at which a run of 200k is called stuck. It is saved and restored at every update."""
    rng, plateau, found = np.random.default_rng(seed), PlateauCheck(), []
    for update in range(1, 101):
        returns = -5 + gain * update / 100 + spread * rng.normal(size=episodes)
        ended = [Episode(0, total, 10, {}) for total in returns]
        if plateau.is_stuck(ended, {"updates": update, "steps": 2000 * update}, update / 100):
            found.append(2000 * update)
        state, plateau = plateau.state(), PlateauCheck()
        plateau.load_state(state)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("episodes", [2, 20, 3000])
def test_a_flat_return_is_named_once_and_a_rising_one_never(episodes):
    assert all(verdicts(0, seed, episodes) == [100_000] for seed in range(2))
    assert not any(verdicts(5, seed, episodes) for seed in range(2))


@pytest.mark.parametrize(("bonus", "advice"), [(0, "--first-visit-bonus"), (0.1, "--uniform-weight")])
def test_the_bonus_is_advised_only_where_it_is_off(bonus, advice):
    plateau, rollout = PlateauCheck(), SimpleNamespace(reward=np.zeros(9), counted=np.ones(9, bool), agents=1)
    plateau.load_state({"is_watching": True, "random": [0.1], "latest": [0.0]})
    with pytest.warns(up.UpswingWarning, match=f"Rewards are rare[^.]*{advice}"):
        plateau.warn(Alerts(), 1000, rollout, up.Network(), up.PPO(first_visit_bonus=bonus))


@pytest.mark.parametrize("qk_norm", [False, True])
def test_qk_norm_is_advised_only_where_it_is_off(qk_norm):
    plateau, rollout = PlateauCheck(), SimpleNamespace(reward=np.ones(9), counted=np.ones(9, bool), agents=1)
    plateau.load_state({"is_watching": True, "random": [0.1], "latest": [0.0]})
    with pytest.warns(up.UpswingWarning) as caught:
        plateau.warn(Alerts(), 1000, rollout, up.Network(memory=up.GTrXL(qk_norm=qk_norm)), up.PPO())
    assert ("--gtrxl-qk-norm" in str(caught[0].message)) != qk_norm


def test_a_zero_sum_is_no_plateau():
    assert not verdicts(0, 0, spread=0)


@pytest.mark.slow
def test_a_task_that_needs_memory_is_named_without_it():
    objective = up.PPO(gamma=0.5, epochs=1)
    network = up.Network((16,), memory=None)
    trainer = toys.trainer("upswing/RepeatAfterMe-v0", objective, network, num_envs=16, rollout_steps=128)
    with pytest.warns(up.UpswingWarning, match="of the run's first episodes.*--memory"):
        trainer.train(60_000)
