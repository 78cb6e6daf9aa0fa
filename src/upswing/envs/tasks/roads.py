"""The traffic junction's maps: lanes, the routes along them, and pictures."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Cell = tuple[int, int]
EAST, WEST, SOUTH, NORTH = (0, 1), (0, -1), (1, 0), (-1, 0)
PIXELS = 24
GRASS, ROAD, CRASH = (226, 234, 218), (92, 96, 104), (228, 26, 28)
PAINTS = [
    (86, 180, 233),
    (240, 228, 66),
    (0, 178, 130),
    (230, 159, 0),
    (204, 121, 167),
    (250, 250, 250),
    (0, 114, 200),
    (170, 140, 255),
]


class Roads(NamedTuple):
    place: np.ndarray  # [size, size]: each road cell's number, and -1 off the road.
    routes: np.ndarray  # [routes, longest, 2]: cells as (row, column). An entry's routes are together.
    lengths: np.ndarray  # [routes]
    entries: int


def lay_roads(size: int, east: Sequence[int], west: Sequence[int], south: Sequence[int], north: Sequence[int]) -> Roads:
    """Lanes along the given rows and columns, and a shortest route from each entry to each exit but its own road's."""
    lanes: list[tuple[Cell, list[Cell]]] = []
    for heading, lines in ((EAST, east), (WEST, west), (SOUTH, south), (NORTH, north)):
        for line in lines:
            cells = [(i, line) if heading[0] else (line, i) for i in range(size)]
            lanes.append((heading, cells[:: sum(heading)]))
    headings: dict[Cell, list[Cell]] = {}
    for heading, cells in lanes:
        for cell in cells:
            headings.setdefault(cell, []).append(heading)

    paths = []
    for _, (entry, *_) in lanes:
        reached = _shortest_paths(entry, headings)
        paths += [reached[cells[-1]] for _, cells in lanes if np.abs(np.subtract(cells[-1], entry)).sum() > 1]
    routes, place = np.zeros((len(paths), max(map(len, paths)), 2), np.int64), np.full((size, size), -1)
    for route, path in zip(routes, paths, strict=True):
        route[: len(path)] = path
    for number, cell in enumerate(sorted(headings)):
        place[cell] = number
    return Roads(place, routes, np.array([len(path) for path in paths]), len(lanes))


def _shortest_paths(entry: Cell, headings: dict[Cell, list[Cell]]) -> dict[Cell, list[Cell]]:
    paths, frontier = {entry: [entry]}, deque([entry])
    while frontier:
        cell = frontier.popleft()
        for down, right in headings[cell]:
            following = cell[0] + down, cell[1] + right
            if following in headings and following not in paths:
                paths[following] = [*paths[cell], following]
                frontier.append(following)
    return paths


def draw(roads: Roads, cars: Sequence[tuple[int, int]]) -> np.ndarray:
    """An RGB picture of cars, each a route and a distance along it: painted by entry, or red in a shared cell."""
    picture = np.where(roads.place[..., None] >= 0, ROAD, GRASS).astype(np.uint8).repeat(PIXELS, 0).repeat(PIXELS, 1)
    cells = [tuple(roads.routes[car]) for car in cars]
    for (route, _), (row, column) in zip(cars, cells, strict=True):
        paint = CRASH if cells.count((row, column)) > 1 else PAINTS[route * roads.entries // len(roads.routes)]
        picture[row * PIXELS + 4 : (row + 1) * PIXELS - 4, column * PIXELS + 4 : (column + 1) * PIXELS - 4] = paint
    return picture
