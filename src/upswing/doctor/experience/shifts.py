"""Which rounds of a loop are followed. A loop does the same in each, and following one costs as much as running it."""

from collections import Counter
from collections.abc import Iterable

from upswing.doctor.experience.journal import Move

FIRST_ROUNDS, FIRST_STEPS = 3, 1024  # are all followed
EVERY = 31  # and of the later rounds, one in this many
ENOUGH_ENDS = 8
MOST_EXTRA_ROUNDS = 48  # for the sake of a kind of end


class Shifts:
    def __init__(self) -> None:
        self._rounds = self._steps = self._extra = 0
        self._calls = 0  # of `step`, in this round
        self._ends: set[str] = set()
        self._latest: list[Move] = []

    def see(self, moves: list[Move]) -> None:
        self._steps, self._calls, self._latest = self._steps + len(moves), self._calls + 1, moves
        for move in moves:
            if move.terminated or move.truncated:
                self._ends.add("terminations" if move.terminated else "truncations")

    def wants_next(self, examined: Iterable[Counter[str]]) -> bool:
        """Ask once a round, with each policy's counts of the ends that have been examined."""
        ends, calls, self._ends, self._calls = self._ends, self._calls, set(), 0
        self._rounds += 1
        if self._rounds < FIRST_ROUNDS or self._steps < FIRST_STEPS or self._rounds % EVERY == 0:
            return True
        if any(move.stream.age + calls >= move.stream.limit for move in self._latest):
            ends.add("truncations")
        lacks = any(counts[kind] < ENOUGH_ENDS for counts in examined for kind in ends)
        self._extra += lacks
        return lacks and self._extra <= MOST_EXTRA_ROUNDS
