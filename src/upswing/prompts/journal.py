"""A file that gains one line of JSON for each thing paid for, so that a kill loses none."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from upswing.runs.folder import require_no_link
from upswing.runs.storage import DamagedError, writing


class CallJournal:
    """Without a `path`, it keeps nothing."""

    def __init__(self, path: Path | None) -> None:
        if path:
            require_no_link(path)
        self._path = path

    def append(self, *entries: Any) -> None:
        if self._path:
            with writing(self._path), self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(entries) + "\n")

    def replay(self, take: Callable[..., None]) -> None:
        """Call `take` with the entries of each line."""
        if not (self._path and self._path.exists()):
            return
        with writing(self._path), self._path.open("r+b") as file:
            # A kill can cut the last line short, and the next one must not be joined to it.
            data = file.read()
            whole = data[: data.rfind(b"\n") + 1]
            file.truncate(len(whole))
        for number, line in enumerate(whole.splitlines(), 1):
            try:
                take(*json.loads(line))
            except (ValueError, TypeError):
                raise DamagedError(f"{self._path} is damaged at line {number:,}. Delete that line.") from None
