"""Answers that have been paid for, kept in SQLite under a hash of the full request."""

import dataclasses
import hashlib
import json
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from upswing.base.errors import RunError
from upswing.prompts.models.protocol import Decoding, Reply

APPLICATION, FORMAT = int.from_bytes(b"UPSW"), 1


def request_key(identity: Mapping[str, Any], decoding: Decoding, prompt: str | Sequence[Mapping[str, str]]) -> str:
    """The same for two requests only if the model, the decoding and the prompt all are."""
    request = {"model": identity, "decoding": dataclasses.asdict(decoding), "prompt": prompt}
    return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()


class AnswerCache:
    """Each answer is committed as it arrives. Processes may share a file; with none, it is in memory."""

    def __init__(self, path: str | PathLike[str] | None = None) -> None:
        self._path = path
        self._connection: sqlite3.Connection | None = None
        # A new file waits for its first use, so that it may lie in a run folder that is yet to be made.
        if path is not None and Path(path).exists():
            self.get("")

    def get(self, key: str) -> Reply | None:
        with self._database() as database:
            query = "SELECT answer, details FROM answers LEFT JOIN details USING (request) WHERE request = ?"
            row = database.execute(query, (key,)).fetchone()
        return None if row is None else Reply(json.loads(row[0]), **json.loads(row[1] or "{}"))

    def put(self, key: str, answer: str) -> None:
        with self._database() as database:
            if isinstance(answer, Reply) and (answer.odds or answer.ending != "whole"):
                details = json.dumps({"ending": answer.ending, "odds": answer.odds})
                database.execute("INSERT OR IGNORE INTO details VALUES (?, ?)", (key, details))
            # As JSON, because a reply that was cut short can hold half a character, which SQLite refuses.
            database.execute("INSERT OR IGNORE INTO answers VALUES (?, ?)", (key, json.dumps(answer)))

    def first_code(self, name: str, code: str) -> str:
        """The fingerprint of the first function that came here under `name`, which may be this one's, `code`."""
        with self._database() as database:
            database.execute("INSERT OR IGNORE INTO functions VALUES (?, ?)", (json.dumps(name), code))
            return str(database.execute("SELECT code FROM functions WHERE name = ?", (json.dumps(name),)).fetchone()[0])

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        try:
            if self._connection is None:
                self._connection = self._connect()
            yield self._connection
        except (sqlite3.Error, OSError) as error:
            raise RunError(
                f"Cannot use {self._path} as the cache of answers: {error}. Free some space or choose another file."
            ) from None

    def _connect(self) -> sqlite3.Connection:
        if self._path is not None:
            Path(self._path).parent.mkdir(parents=True, exist_ok=True)
        place = ":memory:" if self._path is None else self._path
        connection = sqlite3.connect(place, timeout=60, isolation_level=None, check_same_thread=False)
        try:
            self._prepare(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _prepare(self, connection: sqlite3.Connection) -> None:
        run = connection.execute
        run("BEGIN IMMEDIATE")
        if run("SELECT count(*) FROM sqlite_master").fetchone() == (0,):
            run("CREATE TABLE answers (request TEXT PRIMARY KEY, answer TEXT NOT NULL) WITHOUT ROWID")
            run(f"PRAGMA application_id = {APPLICATION}")
            run(f"PRAGMA user_version = {FORMAT}")
        run("COMMIT")
        if run("PRAGMA application_id").fetchone() != (APPLICATION,):
            raise RunError(f"{self._path} is a database, but not a cache of answers. Choose another file.")
        if (version := run("PRAGMA user_version").fetchone()[0]) > FORMAT:
            raise RunError(
                f"{self._path} has format {version}, and this Upswing reads up to {FORMAT}. Upgrade Upswing."
            )
        run("CREATE TABLE IF NOT EXISTS details (request TEXT PRIMARY KEY, details TEXT NOT NULL)")
        run("CREATE TABLE IF NOT EXISTS functions (name TEXT PRIMARY KEY, code TEXT NOT NULL)")
        run("PRAGMA journal_mode = WAL")
        run("PRAGMA synchronous = NORMAL")
