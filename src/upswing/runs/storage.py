"""Files that are whole or absent, and carry the format's version."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import Any

from upswing.base.errors import RunError

FORMAT = 1


class DamagedError(RunError):
    """A saved file is missing, cut short or altered."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write, a full disk above all, into an error that names the place."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is intact. "
            "Free some space or choose another folder."
        ) from error


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failed read, for want of permission above all, into an error that names the place."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot read {error.filename or path}: {error.strerror or error}. Check its permissions and its drive."
        ) from None


def write_bytes(path: Path, data: bytes) -> None:
    """Replace `path` in one step, so that a kill leaves the old content or the new."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            partial.unlink(missing_ok=True)  # In another's run it may be a link to any file.
            with partial.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def sync_folder(path: Path) -> None:
    """Put a folder's list of names on the disk, where the system can do that."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_bytes(path, (json.dumps({"format": FORMAT, **content}, indent=2) + "\n").encode())


@contextmanager
def opened(path: Path) -> Iterator[BufferedReader]:
    """A missing file is damage. One that may not be read is not, and must not be passed over for an older one."""
    with reading(path):
        try:
            with path.open("rb") as file:
                yield file
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
            raise DamagedError(f"Cannot read {path}: {error.strerror}.") from None


def read_json(path: Path) -> dict[str, Any]:
    """What `write_json` was given. A newer format is refused."""
    with opened(path) as file:
        data = file.read()
    try:
        content = json.loads(data)
        newer = content["format"] > FORMAT
    except (ValueError, KeyError, TypeError):
        raise DamagedError(f"{path} is damaged: it is not JSON with a format version.") from None
    version = content.pop("format")
    if newer:
        raise RunError(f"{path} has format {version}, and this Upswing reads up to {FORMAT}. Upgrade Upswing.")
    return dict(content)
