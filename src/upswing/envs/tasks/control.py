"""CartPole and Pendulum, with Gymnasium's physics and random draws, and CartPole without its velocities."""

import math

import numpy as np
from gymnasium.spaces import Box, Discrete
from numba.extending import register_jitable
from numpy.random import Generator

from upswing.base.settings import checked
from upswing.envs.tasks.rules import Array
from upswing.envs.tasks.task import Task

GRAVITY, POLE_MASS, TOTAL_MASS, HALF_POLE, PUSH, TICK = 9.8, 0.1, 1.1, 0.5, 10.0, 0.02
MAX_POSITION, MAX_ANGLE = 2.4, 12 * math.tau / 360


def cartpole() -> Task:
    """Keep a pole upright for +1 a step. Sees position, speed, angle and spin."""
    return _cartpole([2 * MAX_POSITION, np.inf, 2 * MAX_ANGLE, np.inf])


def stateless_cartpole() -> Task:
    """CartPole seeing only position and angle, so that speed and spin must be remembered."""
    return _cartpole([2 * MAX_POSITION, 2 * MAX_ANGLE])


def _cartpole(bounds: list[float]) -> Task:
    high = np.array(bounds, np.float32)
    return Task(Box(-high, high), Discrete(2), np.zeros(4), _reset_cart, _step_cart)


@register_jitable
def _show_cart(state: Array, obs: Array) -> None:
    for i in range(len(obs)):
        obs[i] = state[i if len(obs) == 4 else 2 * i]


def _reset_cart(state: Array, obs: Array, rng: Generator) -> None:
    for i in range(4):
        state[i] = -0.05 + 0.1 * rng.random()
    _show_cart(state, obs)


def _step_cart(state: Array, action: Array, obs: Array, rng: Generator) -> tuple[float, bool]:
    speed, spin = state[1], state[3]
    cos, sin = math.cos(state[2]), math.sin(state[2])
    push = ((PUSH if action[0] == 1 else -PUSH) + POLE_MASS * HALF_POLE * spin**2 * sin) / TOTAL_MASS
    turn = (GRAVITY * sin - cos * push) / (HALF_POLE * (4 / 3 - POLE_MASS * cos**2 / TOTAL_MASS))
    state[0] += TICK * speed
    state[1] += TICK * (push - POLE_MASS * HALF_POLE * turn * cos / TOTAL_MASS)
    state[2] += TICK * spin
    state[3] += TICK * turn
    _show_cart(state, obs)
    return 1.0, abs(state[0]) > MAX_POSITION or abs(state[2]) > MAX_ANGLE


MAX_SPIN, MAX_TORQUE, PENDULUM_TICK = 8.0, 2.0, 0.05


def pendulum(g: float = 10.0) -> Task:
    """Swing a pendulum up and hold it there, under gravity `g`. Sees the angle's cosine and sine, and the spin."""
    g, high = checked("g", g, float), np.array([1, 1, MAX_SPIN], np.float32)
    return Task(Box(-high, high), Box(-MAX_TORQUE, MAX_TORQUE, (1,)), [0, 0, g], _reset_pendulum, _step_pendulum)


@register_jitable
def _show_pendulum(state: Array, obs: Array) -> None:
    obs[0], obs[1], obs[2] = math.cos(state[0]), math.sin(state[0]), state[1]


def _reset_pendulum(state: Array, obs: Array, rng: Generator) -> None:
    state[0] = -math.pi + math.tau * rng.random()
    state[1] = -1 + 2 * rng.random()
    _show_pendulum(state, obs)


def _step_pendulum(state: Array, action: Array, obs: Array, rng: Generator) -> tuple[float, bool]:
    angle, spin, gravity = state[0], state[1], state[2]
    torque = min(max(action[0], -MAX_TORQUE), MAX_TORQUE)
    cost = ((angle + math.pi) % math.tau - math.pi) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
    spin += (1.5 * gravity * math.sin(angle) + 3 * torque) * PENDULUM_TICK
    state[1] = min(max(spin, -MAX_SPIN), MAX_SPIN)
    state[0] += state[1] * PENDULUM_TICK
    _show_pendulum(state, obs)
    return -cost, False
