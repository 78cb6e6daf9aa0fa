"""The folder in which machine code and plans are kept between processes.

A file's name is a digest of all that its content depends on, so no file is ever out of date, and whoever writes one
writes the same. Any trouble with the folder costs only the time to compile.
"""

import functools
import hashlib
import os
import stat
import sys
import uuid
from contextlib import suppress
from pathlib import Path

from upswing.base.progress import notice

DIGEST_SIZE = 32
TROUBLE = OSError, RuntimeError  # The second where the user has no home.


def digest(*parts: object) -> str:
    """Of values whose `repr` says all about them."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def source_digest(*patterns: str) -> str:
    """Of the compiler's own files. Take it on import, since they may be replaced while a process runs."""
    paths = (path for pattern in patterns for path in sorted(Path(__file__).parent.glob(pattern)))
    return digest(*map(file_digest, paths))


@functools.cache
def file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def folder() -> Path:
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return Path(chosen, "upswing")
    variable, usual = ("LOCALAPPDATA", "~/AppData/Local") if sys.platform == "win32" else ("XDG_CACHE_HOME", "~/.cache")
    usual = "~/Library/Caches" if sys.platform == "darwin" else usual
    return Path(os.environ.get(variable) or usual, "upswing").expanduser()


def read(name: str) -> bytes | None:
    """What is read gets run. So a file counts as missing if it is damaged, or if another user may have written it."""
    with suppress(*TROUBLE), (folder() / name).open("rb") as file:
        if _is_trusted(os.fstat(file.fileno())):
            seal, content = file.read(DIGEST_SIZE), file.read()
            return content if seal == _seal(name, content) else None
    return None


def keep(name: str, content: bytes) -> None:
    """A reader sees all of it or nothing, also while others write the same name."""
    with suppress(*TROUBLE):
        draft = folder() / f"{name}.{uuid.uuid4().hex}"
        draft.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(draft, "xb", opener=functools.partial(os.open, mode=0o644)) as file:
                file.write(_seal(name, content) + content)
            draft.replace(folder() / name)
        finally:
            draft.unlink(missing_ok=True)


@functools.cache
def explain_wait() -> None:
    """Say once that a kernel was not in the cache."""
    notice("Compiling kernels for this machine. Later runs load them from a cache.")


def _seal(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _is_trusted(status: os.stat_result) -> bool:
    if sys.platform == "win32":  # Its files have no such bits, and the user's folders are private.
        return True
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
