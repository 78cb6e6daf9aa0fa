"""The traffic junction of Sukhbaatar et al. (2016).

Cars follow fixed routes and choose to brake (0) or go (1). In a step all cars move and age; those sharing a cell
collide, which changes nothing else; those at a route's end leave; then each entry may spawn a car, even onto
another. A car earns -0.01 times its age, and -5 on a step in which it collides. Any collision fails the episode.
"""

import functools

import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete
from numpy.random import Generator

from upswing.base.settings import checked
from upswing.envs.tasks.roads import draw, lay_roads
from upswing.envs.tasks.rules import Array
from upswing.envs.tasks.task import TeamTask

# The state is a header, then three numbers for each slot. An empty slot's route is -1.
FAILURE, COLLISIONS, DELIVERED, CLOCK, RATE, CARS = range(6)
ROUTE, DISTANCE, AGE = range(3)
OWN = 3  # An observation is the car's id, place and route, then the id and route, from 1, of another in each cell.
TIME_COST, CRASH_COST = 0.01, 5.0
CURRICULUM = 0.5  # The share of training over which the arrival rate rises.


def easy(arrival_rate: float = 0.3, vision: int = 0) -> TeamTask:
    """Two one-way roads, and cars that see only their own cell."""
    return _junction(7, ((3,), (), (3,), ()), 5, 20, vision, 0.1, arrival_rate)


def medium(arrival_rate: float = 0.2, vision: int = 1) -> TeamTask:
    """Two two-way roads."""
    return _junction(14, ((7,), (6,), (6,), (7,)), 10, 40, vision, 0.05, arrival_rate)


def hard(arrival_rate: float = 0.1, vision: int = 1) -> TeamTask:
    """Four two-way roads, which make four junctions."""
    return _junction(18, ((5, 13), (4, 12), (4, 12), (5, 13)), 20, 40, vision, 0.025, arrival_rate)


@functools.cache
def _junction(
    size: int, lanes: tuple[tuple[int, ...], ...], slots: int, steps: int, vision: int, first_rate: float, rate: float
) -> TeamTask:
    rate = checked("arrival_rate", rate, float, above=0, at_most=1)
    vision = checked("vision", vision, int, at_least=0, at_most=size)
    place, routes, lengths, entries = roads = lay_roads(size, *lanes)

    def reset(state: Array, obs: Array, present: Array, rng: Generator) -> None:
        state[FAILURE] = state[COLLISIONS] = state[DELIVERED] = 0
        for car in range(slots):
            state[CARS + 3 * car + ROUTE] = -1
        state[CLOCK] = steps
        while state[CLOCK] == steps:  # An episode needs a car.
            state[CLOCK] = 0
            _arrive(state, present, entries, len(routes), steps, rng)
        _look(state, present, place, routes, vision, obs)

    def step(
        state: Array, action: Array, obs: Array, reward: Array, present: Array, left: Array, rng: Generator
    ) -> tuple[bool, bool]:
        _drive(state, action, present, routes, lengths, reward, left)
        _arrive(state, present, entries, len(routes), steps, rng)
        _look(state, present, place, routes, vision, obs)
        return False, state[CLOCK] == steps

    def locate(state: Array, position: Array) -> None:
        for car in range(slots):
            position[car, 0], position[car, 1] = _cell(state, routes, car)

    def schedule(states: Array, progress: float) -> None:
        states[:, RATE] = np.interp(progress, (0, CURRICULUM), (min(first_rate, rate), rate))

    def render(state: Array) -> Array:
        cars = state[CARS:].reshape(slots, 3).astype(int)
        return draw(roads, [(route, distance) for route, distance, _ in cars.tolist() if route >= 0])

    seen = [slots + 1, len(routes) + 1] * (2 * vision + 1) ** 2
    return TeamTask(
        MultiDiscrete([slots, place.max() + 1, len(routes), *seen]),
        Discrete(2),
        [0, 0, 0, 0, rate, *[-1, 0, 0] * slots],
        reset,
        step,
        info=("failure", "collisions", "delivered"),
        schedule=schedule,
        render=render,
        slots=slots,
        most_arrivals=entries * steps,
        locate=locate,
    )


def _cell(state: Array, routes: Array, car: int) -> tuple[int, int]:
    route, distance = int(state[CARS + 3 * car + ROUTE]), int(state[CARS + 3 * car + DISTANCE])
    return routes[route, distance, 0], routes[route, distance, 1]


def _drive(
    state: Array, action: Array, present: Array, routes: Array, lengths: Array, reward: Array, left: Array
) -> None:
    cars = range(len(present))
    for car in cars:
        if present[car]:
            state[CARS + 3 * car + DISTANCE] += action[car, 0]
            state[CARS + 3 * car + AGE] += 1
    for car in cars:
        if present[car]:
            cell, crashed = _cell(state, routes, car), False
            for other in cars:
                crashed |= other != car and present[other] and _cell(state, routes, other) == cell
            reward[car] = -TIME_COST * state[CARS + 3 * car + AGE] - CRASH_COST * crashed
            state[COLLISIONS] += crashed
    state[FAILURE] = state[COLLISIONS] > 0
    for car in cars:
        if present[car] and state[CARS + 3 * car + DISTANCE] == lengths[int(state[CARS + 3 * car + ROUTE])] - 1:
            present[car], left[car], state[CARS + 3 * car + ROUTE] = False, True, -1
            state[DELIVERED] += 1


def _arrive(state: Array, present: Array, entries: int, routes: int, steps: int, rng: Generator) -> None:
    """End a step by spawning. While the roads are empty there is nothing to decide, so further steps pass too."""
    choices, count = routes // entries, 0
    for car in range(len(present)):
        count += present[car]
    while state[CLOCK] < steps:
        state[CLOCK] += 1
        for entry in range(entries if state[CLOCK] < steps else 0):
            if count < len(present) and rng.random() < state[RATE]:
                car = 0
                while present[car]:
                    car += 1
                present[car], count = True, count + 1
                state[CARS + 3 * car + ROUTE] = entry * choices + int(rng.random() * choices)
                state[CARS + 3 * car + DISTANCE] = state[CARS + 3 * car + AGE] = 0
        if count:
            break


def _look(state: Array, present: Array, place: Array, routes: Array, vision: int, obs: Array) -> None:
    for car in range(len(present)):
        if not present[car]:
            continue
        row, column = _cell(state, routes, car)
        obs[car, 0], obs[car, 1], obs[car, 2] = car, place[row, column], state[CARS + 3 * car + ROUTE]
        for other in range(len(present)):
            if other != car and present[other]:
                down, right = _cell(state, routes, other)
                down, right = down - row, right - column
                if abs(down) <= vision and abs(right) <= vision:
                    at = OWN + 2 * ((down + vision) * (2 * vision + 1) + right + vision)
                    obs[car, at], obs[car, at + 1] = other + 1, state[CARS + 3 * other + ROUTE] + 1
