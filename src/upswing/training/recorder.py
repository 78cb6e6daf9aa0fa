"""What a trainer writes into its run folder, and when."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from upswing.runs.board import Board
from upswing.runs.folder import RunFolder
from upswing.runs.recipe import Recipe
from upswing.runs.storage import DamagedError
from upswing.training.tally import Tally

SAVE_PERIOD, SAVE_SHARE = 15.0, 0.02  # Seconds between checkpoints, unless they would take over this share of the time.


class Recorder:
    """Writes from `begin` to `pause`. In between pauses, another process may take the run over."""

    def __init__(self, run: RunFolder, recipe: Recipe, tally: Tally) -> None:
        self.run, self._recipe, self._tally = run, recipe, tally
        self._board: Board | None = None
        self._begun = False
        self._best: float | None = None
        self._saved_updates = tally.updates
        self._due = time.monotonic() + self._period(0) if run.checkpoints() else -math.inf

    @property
    def is_behind(self) -> bool:
        """Whether there has been an update since the last checkpoint."""
        return self._tally.updates > self._saved_updates

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def begin(self) -> None:
        """Claim the run, and forget what a stopped process logged past its last checkpoint."""
        if self._begun:
            return
        self.run.rewind_metrics(self._tally.updates)
        if self._recipe.tensorboard and self._board is None:
            self._board = Board(self.run.path, self._tally.steps)
        self._begun = True

    def log(self) -> None:
        self.run.log(self._tally.metrics)
        if self._board:
            self._board.log(self._tally.metrics, self._tally.steps)

    def save(self, state: Callable[[], Mapping[str, Any]]) -> None:
        """Gathering the `state` counts towards the cost of a checkpoint."""
        began = time.monotonic()
        self.begin()
        if self._board:
            self._board.flush()
        self.run.save(state())
        self._saved_updates, now = self._tally.updates, time.monotonic()
        self._due = now + self._period(now - began)

    def save_if_best(self, score: float, state: Mapping[str, Any]) -> None:
        if self._best is None:
            # The best may be newer than the checkpoint that was resumed from, so it keeps its own score.
            self._best = -math.inf
            with suppress(DamagedError):
                self._best = self.run.load("best")["score"] if self.run.checkpoints("best") else -math.inf
        if score >= self._best:
            self.run.save({**state, "score": score, "steps": self._tally.steps}, "best", keep=2)
            self._best = score

    def pause(self) -> None:
        self._begun = False
        self.run.release()

    def close(self) -> None:
        self.pause()
        board, self._board = self._board, None
        if board:
            board.close()

    def _period(self, cost: float) -> float:
        asked = self._recipe.save_every
        return max(SAVE_PERIOD, cost / SAVE_SHARE) if asked is None else asked
