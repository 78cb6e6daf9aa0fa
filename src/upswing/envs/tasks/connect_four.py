"""Connect Four, with the rules, actions and rewards of PettingZoo's."""

import numpy as np
from gymnasium.spaces import Box, Discrete
from numpy.random import Generator

from upswing.base.settings import checked
from upswing.envs.tasks.rules import Array
from upswing.envs.tasks.task import TurnTask

# The state is the board, row by row from the top: 1 for player 0's disc, -1 for player 1's, and 0 for none.
ROWS, COLUMNS, IN_A_ROW = 6, 7, 4
DIRECTIONS = ((0, 1), (1, 0), (1, 1), (1, -1))


def connect_four(planes: bool = False) -> TurnTask:
    """Drop a disc into one of seven columns. Four in a line earn +1, and the other player -1.

    A player sees, for each cell, whether it holds its own disc and whether the other's: 84 numbers for a dense net,
    or with `planes` PettingZoo's `[6, 7, 2]`, which is an image.
    """
    shape = (ROWS, COLUMNS, 2) if checked("planes", planes, bool) else (ROWS * COLUMNS * 2,)
    return TurnTask(
        Box(0, 1, shape, np.int8),
        Discrete(COLUMNS),
        np.zeros(ROWS * COLUMNS),
        _reset,
        _step,
        observe=_observe,
        mask=_mask,
        render=_render,
    )


def _reset(board: Array, rng: Generator) -> int:
    for cell in range(len(board)):
        board[cell] = 0
    return 0


def _step(board: Array, player: int, action: Array, reward: Array, rng: Generator) -> tuple[int, bool]:
    row, column, disc = ROWS - 1, int(action[0]), 1 - 2 * player
    while row > 0 and board[row * COLUMNS + column]:
        row -= 1
    board[row * COLUMNS + column] = disc
    for down, right in DIRECTIONS:
        if 1 + _run(board, row, column, down, right) + _run(board, row, column, -down, -right) >= IN_A_ROW:
            reward[player], reward[1 - player] = 1, -1
            return 1 - player, True
    full = True
    for top in range(COLUMNS):
        full &= board[top] != 0
    return 1 - player, full


def _run(board: Array, row: int, column: int, down: int, right: int) -> int:
    """How many discs like the one in a cell follow it in one direction."""
    disc, count = board[row * COLUMNS + column], 0
    row, column = row + down, column + right
    while 0 <= row < ROWS and 0 <= column < COLUMNS and board[row * COLUMNS + column] == disc:
        row, column, count = row + down, column + right, count + 1
    return count


def _observe(board: Array, player: int, obs: Array) -> None:
    disc = 1 - 2 * player
    for cell in range(len(board)):
        obs[2 * cell], obs[2 * cell + 1] = board[cell] == disc, board[cell] == -disc


def _mask(board: Array, player: int, legal: Array) -> None:
    for column in range(COLUMNS):
        legal[column] = board[column] == 0


def _render(board: Array, player: int) -> str:
    rows = [" ".join(".XO"[int(disc)] for disc in row) for row in board.reshape(ROWS, COLUMNS)]
    return "\n".join([*rows, " ".join(map(str, range(COLUMNS))), "player_0 is X and player_1 is O."])
