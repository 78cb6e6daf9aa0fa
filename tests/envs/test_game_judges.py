"""The benchmarks' judges, which every figure about games rests on."""

import numpy as np
import pytest

from benchmarks import game_judges as judges
from upswing.envs import tasks

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("moves", "plies", "best"),
    [
        ("010101", 4, [0]),  # A win comes before a block.
        ("01010", 2, [0]),
        ("2233", 2, range(7)),
        ("2233", 4, [1, 4]),  # Three in a row with both ends open.
        ("223", 3, range(7)),
        ("223", 4, [1, 4]),
    ],
)
def test_the_search_sees_exactly_as_far_as_it_says(moves, plies, best):
    env = tasks.make_env("upswing/ConnectFour-v0")
    env.reset()
    for move in moves:
        env.step(int(move))
    chances = judges.search(plies)(env.last()[0], env.agent_selection)
    assert chances.tolist() == [(column in best) / len(best) for column in range(7)]


def test_kuhn_move_for_move_as_openspiels():
    game = pytest.importorskip("pyspiel").load_game("kuhn_poker")
    env, rng = judges.kuhn_poker().env(), np.random.default_rng(0)
    for seed in range(200):
        env.reset(seed=seed)
        state = game.new_initial_state()
        for card in env.state()[:2]:
            state.apply_action(int(card))
        while not state.is_terminal():
            obs, _, terminated, *_ = env.last()
            assert (obs["observation"].tolist(), terminated) == (state.information_state_tensor(), False)
            env.step(action := rng.integers(2))
            state.apply_action(action)
        assert (list(env.rewards.values()), all(env.terminations.values())) == (state.returns(), True)


def test_kuhns_equilibrium_cannot_be_exploited():
    pytest.importorskip("pyspiel")
    # By the moves so far, the chance of betting with a jack, a queen and a king.
    bets = {"": (0, 0, 0), "p": (1 / 3, 0, 1), "b": (0, 1 / 3, 1), "pb": (0, 1 / 3, 1)}

    def equilibrium(obs, player):
        seen = obs["observation"]
        chance = bets["".join("pb"[i % 2] for i in seen[5:].nonzero()[0])][seen[2:5].argmax()]
        return 1 - chance, chance

    assert judges.exploitability("kuhn_poker", equilibrium) == pytest.approx(0, abs=1e-9)
    assert judges.exploitability("kuhn_poker", judges.uniform) == pytest.approx(11 / 24)
