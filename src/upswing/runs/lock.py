"""One process at a time writes a run. Readers never ask."""

import errno
import os
import secrets
import sys
import weakref
from contextlib import suppress
from pathlib import Path

from upswing.base.errors import RunError

LOCK = ".lock"


class Lock:
    """Held for as long as anything in this process refers to it. The system frees it when the process dies.

    The file holds the signature of the last write to the run.
    """

    def __init__(self, folder: Path) -> None:
        self._file = (folder / LOCK).open("a+b", buffering=0)
        weakref.finalize(self, self._file.close)
        try:
            self._take()
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                self._file.close()
                raise RunError(
                    f"Another process is writing {folder}. Let it finish, or stop it. Reading the run works meanwhile."
                ) from None
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):  # Some network drives have no locks.
                raise
        self.signature = self._file.read()

    def sign(self) -> bytes:
        """Note that the run is being written, with a signature that no earlier write had."""
        self.signature = f"{os.getpid()} {secrets.token_hex(8)}\n".encode()
        self._file.truncate(0)
        self._file.write(self.signature)
        return self.signature

    def _take(self) -> None:
        self._file.seek(0)
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(self._file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            # Unlike flock, this is not inherited, so an env's subprocess cannot keep a dead trainer's run locked.
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)


_held: weakref.WeakValueDictionary[tuple[int, int, int], Lock] = weakref.WeakValueDictionary()


def acquire(folder: Path) -> Lock:
    """This process's lock on `folder`. Within a process it is shared."""
    with suppress(FileNotFoundError, KeyError):
        return _held[_identity(folder)]
    lock = Lock(folder)
    return _held.setdefault(_identity(folder), lock)


def _identity(folder: Path) -> tuple[int, int, int]:
    status = (folder / LOCK).stat()
    return os.getpid(), status.st_dev, status.st_ino
