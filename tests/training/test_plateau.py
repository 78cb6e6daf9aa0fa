import numpy as np
import pytest

import upswing as up
from tests import toys
from upswing.data.source import Episode
from upswing.training.plateau import Plateau


def verdicts(gain, seed, episodes=20, spread=1.0):
    """The steps at which a run of 200k is called stuck. It is saved and restored at every update."""
    rng, plateau, found = np.random.default_rng(seed), Plateau(), []
    for update in range(1, 101):
        returns = -5 + gain * update / 100 + spread * rng.normal(size=episodes)
        ended = [Episode(0, total, 10, {}) for total in returns]
        if plateau.is_stuck(ended, {"updates": update, "steps": 2000 * update}, update / 100):
            found.append(2000 * update)
        state, plateau = plateau.state(), Plateau()
        plateau.load_state(state)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("episodes", [2, 20, 3000])
def test_a_flat_return_is_named_once_and_a_rising_one_never(episodes):
    assert all(verdicts(0, seed, episodes) == [100_000] for seed in range(2))
    assert not any(verdicts(5, seed, episodes) for seed in range(2))


def test_a_zero_sum_is_no_plateau():
    assert not verdicts(0, 0, spread=0)


@pytest.mark.slow
def test_a_task_that_needs_memory_is_named_without_it():
    objective = up.PPO(gamma=0.5, epochs=1)
    trainer = toys.trainer("upswing/RepeatAfterMe-v0", objective, up.Network((16,)), num_envs=16, rollout_steps=128)
    with pytest.warns(up.UpswingWarning, match="random policy's.*--memory"):
        trainer.train(60_000)
