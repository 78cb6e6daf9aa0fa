"""The loops that call a task's own functions on each of B envs. They are all that is compiled for a new task.

Each is made around the function that it calls, and runs compiled or, to find where a task raised, in plain Python.
Compiled code has no way to pass an exception on, so a loop marks the env in `outcome [B, 5]` and goes on.
"""

from collections.abc import Callable
from typing import Any

from upswing.compiler.kernels.jit import Array
from upswing.compiler.kernels.stepping import CUT, NOBODY, OVER, RAISED
from upswing.envs.tasks.dialect import dense, fuller

Function = Callable[..., Any]


def step_agent(step: Function) -> Function:
    def step_all(
        states: Array, action: Array, obs: Array, reward: Array, present: Array, left: Array, rng: Any, outcome: Array
    ) -> None:
        for b in range(len(states)):
            state, chosen, shown = dense(states[b]), dense(action[b, 0]), dense(obs[b, 0])
            try:
                reward[b, 0], over = step(state, chosen, shown, fuller(rng))
                outcome[b, OVER] = over
                if over != 0 and over != 1:  # It is the reward, as the step in plain Python will say.
                    outcome[b, RAISED] = True
            except Exception:
                outcome[b, RAISED] = True

    return step_all


def step_team(step: Function) -> Function:
    def step_all(
        states: Array, action: Array, obs: Array, reward: Array, present: Array, left: Array, rng: Any, outcome: Array
    ) -> None:
        for b in range(len(states)):
            try:
                ends = step(dense(states[b]), action[b], obs[b], dense(reward[b]), present[b], left[b], fuller(rng))
                outcome[b, OVER], outcome[b, CUT] = ends
            except Exception:
                outcome[b, RAISED] = True

    return step_all


def step_game(step: Function) -> Function:
    def step_all(
        states: Array, action: Array, reward: Array, moved: Array, to_move: Array, rng: Any, outcome: Array
    ) -> None:
        for b in range(len(states)):
            player = 0
            for a in range(moved.shape[1]):
                player = a if moved[b, a] else player
            state, chosen, paid = dense(states[b]), dense(action[b, player]), dense(reward[b])
            try:
                following, outcome[b, OVER] = step(state, player, chosen, paid, fuller(rng))
                if 0 <= following < to_move.shape[1]:
                    to_move[b, int(following)] = True
                else:
                    outcome[b, NOBODY] = not outcome[b, OVER]
            except Exception:
                outcome[b, RAISED] = True

    return step_all


def reset_agent(reset: Function) -> Function:
    def reset_ended(ended: Array, states: Array, obs: Array, present: Array, rng: Any, outcome: Array) -> None:
        for b in range(len(states)):
            if ended[b]:
                present[b, 0] = True
                try:
                    reset(dense(states[b]), dense(obs[b, 0]), fuller(rng))
                except Exception:
                    outcome[b, RAISED] = True

    return reset_ended


def reset_team(reset: Function) -> Function:
    def reset_ended(ended: Array, states: Array, obs: Array, present: Array, rng: Any, outcome: Array) -> None:
        for b in range(len(states)):
            if ended[b]:
                try:
                    reset(dense(states[b]), obs[b], present[b], fuller(rng))
                except Exception:
                    outcome[b, RAISED] = True

    return reset_ended


def reset_game(reset: Function) -> Function:
    def reset_ended(ended: Array, states: Array, obs: Array, to_move: Array, rng: Any, outcome: Array) -> None:
        for b in range(len(states)):
            if ended[b]:
                try:
                    first = reset(dense(states[b]), fuller(rng))
                    if 0 <= first < to_move.shape[1]:
                        to_move[b, int(first)] = True
                    else:
                        outcome[b, NOBODY] = True
                except Exception:
                    outcome[b, RAISED] = True

    return reset_ended


def fill_each_env(fill: Function) -> Function:
    """For `fill(state, out)`."""

    def fill_all(states: Array, out: Array, outcome: Array) -> None:
        for b in range(len(states)):
            try:
                fill(dense(states[b]), dense(out[b]))
            except Exception:
                outcome[b, RAISED] = True

    return fill_all


def fill_each_player(fill: Function) -> Function:
    """For `fill(state, player, out)`, on zeros, of the players that are `asked`."""

    def fill_all(states: Array, asked: Array, out: Array, outcome: Array) -> None:
        for b in range(len(states)):
            for player in range(asked.shape[1]):
                if asked[b, player]:
                    for j in range(out.shape[2]):
                        out[b, player, j] = 0
                    try:
                        fill(dense(states[b]), player, dense(out[b, player]))
                    except Exception:
                        outcome[b, RAISED] = True

    return fill_all
