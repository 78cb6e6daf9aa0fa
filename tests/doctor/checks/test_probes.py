"""Each probe fails for the mistake that it is there for, and for no other."""

import numpy as np
import pytest

from upswing.base.errors import ConfigError
from upswing.doctor import ProbeEnv, check_algorithm
from upswing.doctor.checks.probes import PROBES


def tabular(mistake=None):
    """Q-learning from random play, keyed by an episode's first and latest observations."""

    def key(seen):
        return seen[-1].argmax(), None if mistake == "forgets" else seen[0].argmax()

    def train(make_env, gamma):
        env, random, table = make_env(), np.random.default_rng(0), {}
        gamma = 1.0 if mistake == "no discount" else gamma
        for episode in range(400):
            seen, ended = [env.reset(seed=episode)[0]], False
            while not ended:
                action, row = random.integers(2), table.setdefault(key(seen), np.zeros(2))
                observation, reward, terminated, truncated, _ = env.step(action)
                seen.append(observation)
                ended = terminated or truncated
                stops = {"truncation ends": ended, "never ends": False}.get(mistake, terminated)
                following = 0 if stops else table.get(key(seen), np.zeros(2)).max()
                row[action] += 0.05 * (reward + gamma * following - row[action])

        def predict(seen):
            row = table[key(seen)]
            action = row.argmin() if mistake == "descends" else row.argmax()
            return action, None if mistake == "no critic" else row.max()

        return predict

    return train


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "codes"),
    [
        (None, []),
        ("no critic", []),
        ("never ends", ["probe-value"]),
        ("no discount", ["probe-discount"]),
        ("truncation ends", ["probe-time-limit"]),
        ("descends", ["probe-policy"]),
        ("forgets", ["probe-memory"]),
    ],
)
def test_the_broken_part_is_named(mistake, codes):
    assert [finding.code for finding in check_algorithm(tabular(mistake), probes=list(PROBES)).findings] == codes


def test_an_unknown_probe_is_refused():
    with pytest.raises(ConfigError, match="time-limit"):
        ProbeEnv("limit")
