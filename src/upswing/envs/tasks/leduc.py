"""Leduc poker (Southey et al. 2005), with the rules, actions and information states of OpenSpiel's.

The deck has two jacks, two queens and two kings. Each player puts in 1 chip and gets a card. There is a round of
betting, then a public card, then another round; player 0 opens both. A round has at most two raises, of 2 chips in
the first and 4 in the second. At the showdown a pair with the public card wins, and otherwise the higher card.
"""

import numpy as np
from gymnasium.spaces import Box, Discrete
from numpy.random import Generator

from upswing.envs.tasks.rules import Array
from upswing.envs.tasks.task import TurnTask

FOLD, CALL, RAISE = range(3)
CARDS, LONGEST_ROUND, MOST_RAISES = 6, 4, 2
# The state, which a central critic reads as it is: each player's card and the public one, one-hot; for each move of
# each round, whether it was a call and whether a raise; what each player has put in; and three counters.
HANDS, PUBLIC, BETS = 0, 2 * CARDS, 3 * CARDS
STAKES = BETS + 2 * LONGEST_ROUND * 2
ROUND, MOVES, RAISES = range(STAKES + 2, STAKES + 5)


def leduc_poker() -> TurnTask:
    """Fold (0), call or check (1), or raise (2), for the chips won.

    A player sees 30 bits that recall the whole hand: its seat, its card, the public card and every bet.
    """
    return TurnTask(
        Box(0, 1, (2 + CARDS + STAKES - PUBLIC,)),
        Discrete(3),
        np.zeros(RAISES + 1),
        _reset,
        _step,
        observe=_observe,
        mask=_mask,
        render=_render,
    )


def _reset(state: Array, rng: Generator) -> int:
    for i in range(len(state)):
        state[i] = 0
    for player in range(2):
        _deal(state, HANDS + CARDS * player, rng)
        state[STAKES + player] = 1
    return 0


def _step(state: Array, player: int, action: Array, reward: Array, rng: Generator) -> tuple[int, bool]:
    other, move = 1 - player, int(action[0])
    if move == FOLD:
        reward[player], reward[other] = -state[STAKES + player], state[STAKES + player]
        return other, True
    state[BETS + 2 * int(LONGEST_ROUND * state[ROUND] + state[MOVES]) + move - CALL] = 1
    state[STAKES + player] = state[STAKES + other] + (2 + 2 * state[ROUND] if move == RAISE else 0)
    state[MOVES] += 1
    state[RAISES] += move == RAISE
    if move == RAISE or state[MOVES] == 1:
        return other, False
    if state[ROUND] == 0:
        state[ROUND], state[MOVES], state[RAISES] = 1, 0, 0
        _deal(state, PUBLIC, rng)
        return 0, False
    reward[0] = state[STAKES] * np.sign(_strength(state, 0) - _strength(state, 1))
    reward[1] = -reward[0]
    return other, True


def _deal(state: Array, place: int, rng: Generator) -> None:
    card = int(rng.random() * CARDS)
    while state[HANDS + card] or state[HANDS + CARDS + card]:
        card = int(rng.random() * CARDS)
    state[place + card] = 1


def _rank(state: Array, place: int) -> int:
    """Of the card in a place: 0 for a jack, 1 for a queen, 2 for a king, and -1 if there is none."""
    for card in range(CARDS):
        if state[place + card]:
            return card // 2
    return -1


def _strength(state: Array, player: int) -> int:
    rank = _rank(state, HANDS + CARDS * player)
    return rank + (CARDS if rank == _rank(state, PUBLIC) else 0)


def _observe(state: Array, player: int, obs: Array) -> None:
    obs[player] = 1
    for card in range(CARDS):
        obs[2 + card] = state[HANDS + CARDS * player + card]
    for i in range(STAKES - PUBLIC):
        obs[2 + CARDS + i] = state[PUBLIC + i]


def _mask(state: Array, player: int, legal: Array) -> None:
    legal[FOLD] = state[STAKES + player] < state[STAKES + 1 - player]
    legal[CALL], legal[RAISE] = True, state[RAISES] < MOST_RAISES


def _render(state: Array, player: int) -> str:
    names = ("jack", "queen", "king", "not yet dealt")
    rounds = [[("call", "raise")[move] for move in bets.nonzero()[1]] for bets in state[BETS:STAKES].reshape(2, -1, 2)]
    lines = [
        f"player_{player}'s card: {names[_rank(state, HANDS + CARDS * player)]}",
        f"Public card: {names[_rank(state, PUBLIC)]}",
        *(f"Round {number}: {', '.join(moves)}" for number, moves in enumerate(rounds, 1) if moves),
        f"In the pot: {state[STAKES]:g} from player_0 and {state[STAKES + 1]:g} from player_1",
    ]
    if state[ROUND] == 1 and state[MOVES] > 1 and state[STAKES] == state[STAKES + 1]:
        return "\n".join([*lines, f"player_{1 - player} shows a {names[_rank(state, HANDS + CARDS * (1 - player))]}"])
    return "\n".join([*lines, "0 folds, 1 calls or checks, 2 raises"])
