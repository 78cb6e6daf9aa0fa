"""Judges of a game player that owe nothing to its training: a search for Connect Four, and exploitability for poker.

A policy here is a function `(obs, player) -> probabilities`, where `obs` is what the game's PettingZoo form shows.

python benchmarks/game_judges.py   # how the judges rate random play
"""

import numba
import numpy as np
from gymnasium.spaces import Box, Discrete

from upswing.envs import TurnTask, tasks

ROWS, COLUMNS = 6, 7
PASS, BET = range(2)
MOVES, BETS = 2, 3  # Kuhn poker's state is each player's card, the count of moves, and then each move.


def uniform(obs, player):
    return obs["action_mask"] / obs["action_mask"].sum()


def search(plies=4):
    """The Connect Four policy that looks `plies` moves ahead, sees only wins and losses, and breaks ties at random."""

    def policy(obs, player):
        own, other = np.moveaxis(obs["observation"].reshape(ROWS, COLUMNS, 2), -1, 0)
        board, values = (own - other).astype(np.int8), np.full(COLUMNS, -2)
        for column in obs["action_mask"].nonzero()[0]:
            values[column] = _value(board, column, 1, plies)
        return (values == values.max()) / (values == values.max()).sum()

    return policy


@numba.njit("boolean(int8[:, :], int64, int64)")
def _completes_a_line(board, row, column):
    for down, right in ((0, 1), (1, 0), (1, 1), (1, -1)):
        length = 1
        for way in (1, -1):
            r, c = row + way * down, column + way * right
            while 0 <= r < ROWS and 0 <= c < COLUMNS and board[r, c] == board[row, column]:
                r, c, length = r + way * down, c + way * right, length + 1
        if length >= 4:
            return True
    return False


@numba.njit("int64(int8[:, :], int64, int64, int64)")
def _value(board, column, disc, plies):
    """1 if dropping `disc` in `column` forces a win within `plies` moves, -1 if it allows a loss, and otherwise 0."""
    row = ROWS - 1
    while board[row, column]:
        row -= 1
    board[row, column], replies, worst = disc, 0, 1
    won = _completes_a_line(board, row, column)
    for reply in range(COLUMNS if plies > 1 and not won else 0):
        if board[0, reply] == 0 and worst > -1:
            replies, worst = replies + 1, min(worst, -_value(board, reply, -disc, plies - 1))
    board[row, column] = 0
    return worst if won or replies else 0


def connect_four_results(policy, opponent, games=400, seed=0):
    """`policy`'s result in each game: 1, 0 or -1. It takes each seat in turn, and both draw their moves."""
    env, rng, results = tasks.make_env("upswing/ConnectFour-v0"), np.random.default_rng(seed), np.zeros(games)
    for game in range(games):
        env.reset()
        seat = env.possible_agents[game % 2]
        while not any(env.terminations.values()):
            player = env.agent_selection
            chances = _normalised((policy if player == seat else opponent)(env.observe(player), player))
            env.step(rng.choice(COLUMNS, p=chances))
        results[game] = env.rewards[seat]
    return results


def exploitability(game, policy):
    """What a best response gains against `policy`, in chips a hand and averaged over the seats, by OpenSpiel's exact
    routine. `game` is "kuhn_poker" or "leduc_poker", whose observations here are OpenSpiel's information states."""
    import pyspiel
    from open_spiel.python.algorithms import exploitability as exact
    from open_spiel.python.policy import TabularPolicy

    table = TabularPolicy(rules := pyspiel.load_game(game))
    for state, chances in zip(table.states, table.action_probability_array, strict=True):
        obs = {
            "observation": np.array(state.information_state_tensor(), np.float32),
            "action_mask": np.array(state.legal_actions_mask(), np.int8),
        }
        chances[:] = _normalised(policy(obs, f"player_{state.current_player()}"))
        if chances[obs["action_mask"] == 0].any():
            raise ValueError(f"The policy makes an illegal move at {state.information_state_string()}.")
    return exact.nash_conv(rules, table, use_cpp_br=True) / rules.num_players()


def _normalised(chances):
    return np.asarray(chances, np.float64) / np.sum(chances, dtype=np.float64)


def kuhn_poker():
    """Kuhn poker with OpenSpiel's actions and information states. Its `.env()` is a PettingZoo AEC env."""

    def reset(state, rng):
        state[:] = 0
        state[0] = rng.integers(3)
        state[1] = (state[0] + 1 + rng.integers(2)) % 3
        return 0

    def step(state, player, action, reward, rng):
        count, other = int(state[MOVES]), 1 - player
        state[BETS + count], state[MOVES] = action[0], count + 1
        facing_a_bet = count > 0 and state[BETS + count - 1] == BET
        if count == 0 or (action[0] == BET and not facing_a_bet):
            return other, False
        folds = facing_a_bet and action[0] == PASS
        winner = other if folds or state[other] > state[player] else player
        reward[winner] = 2 if action[0] == BET else 1
        reward[1 - winner] = -reward[winner]
        return other, True

    def observe(state, player, obs):
        obs[player] = obs[2 + int(state[player])] = 1
        for move in range(int(state[MOVES])):
            obs[5 + 2 * move + int(state[BETS + move])] = 1

    def mask(state, player, legal):
        legal[PASS] = legal[BET] = True

    return TurnTask(Box(0, 1, (11,)), Discrete(2), np.zeros(BETS + 3), reset, step, observe=observe, mask=mask)


def main():
    for plies in (2, 4):
        points = (1 + connect_four_results(uniform, search(plies)).mean()) / 2
        print(f"Random play takes {points:.1%} of the points from a {plies}-ply search.")
    for game in ("kuhn_poker", "leduc_poker"):
        print(f"Its exploitability in {game} is {exploitability(game, uniform):.4f}.")


if __name__ == "__main__":
    main()
