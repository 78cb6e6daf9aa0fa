"""The one place where a user's file becomes text."""

import re
import warnings
from os import PathLike
from pathlib import Path

from upswing.base.errors import DataError, UpswingWarning

CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")
UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# What Windows and spreadsheets save in. Old mainframes' and DOS's code pages would win on short files.
CODE_PAGES = (
    "cp1250", "cp1251", "cp1252", "cp1253", "cp1255", "cp1256", "koi8-r", "cp932", "euc-jp", "gb18030", "big5", "cp949",
)  # fmt: skip
LEAST_CONFIDENCE = 0.14  # A word or two of another script scores just above this, and a wrong guess below.


def read_text(path: str | PathLike[str], *, max_bytes: int, encoding: str | None = None) -> str:
    """The file's text, with `\\n` line endings and no byte-order mark.

    Without `encoding` it is detected, and a warning names it unless it is Unicode. A file is refused if it is missing,
    empty, binary or larger than `max_bytes`, or if its encoding is in doubt.
    """
    path = Path(path)
    data = _read_bytes(path, max_bytes)
    encoding = encoding or _detect_encoding(data, path)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise DataError(f"{encoding!r} is not an encoding that Python knows. Try utf-8 or cp1252.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"{path}, line {line}, is not {encoding} text. Save it as plain UTF-8, or name its --encoding."
        ) from None
    if CONTROL.search(text):
        raise DataError(f"{path} is a binary file, not text. Save it as plain UTF-8.")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise DataError(f"{path} is empty.")
    return text


def _read_bytes(path: Path, max_bytes: int) -> bytes:
    too_large = DataError(f"{path} is larger than the limit of {max_bytes / 2**20:,.0f} MiB. Use a part of it.")
    try:
        if path.stat().st_size > max_bytes:
            raise too_large
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > max_bytes:  # A pipe has no size.
        raise too_large
    return data


def _detect_encoding(data: bytes, path: Path) -> str:
    import chardet

    # Lines of plain ASCII are the same in every code page, and would pass for English. UTF-16 has no such lines.
    sample = data if b"\0" in data else b"\n".join(line for line in data.splitlines() if not line.isascii())
    found = chardet.detect(sample, max_bytes=len(data) + 1, include_encodings=UNICODE + CODE_PAGES, compat_names=False)
    encoding = found["encoding"]
    if encoding is None:
        raise DataError(f"{path} is a binary file, not text. Save it as plain UTF-8.")
    if encoding in UNICODE:
        return encoding
    # Western text is nearly all ASCII, so it never scores high. Any other reading of it must be a confident one.
    text, western = sample.decode(encoding, "replace"), sample.decode("cp1252", "replace")
    if found["confidence"] < LEAST_CONFIDENCE and text != western:
        raise DataError(
            f"{path} is not UTF-8, and its encoding is in doubt: {encoding} gives {_excerpt(text)!r}, and cp1252 gives "
            f"{_excerpt(western)!r}. Save it as plain UTF-8, or name its --encoding."
        )
    warnings.warn(
        f"{path} is not UTF-8. It was read as {encoding}, which gives {_excerpt(text)!r}. "
        "If that is wrong, name its --encoding.",
        UpswingWarning,
        stacklevel=3,
    )
    return encoding


def _excerpt(text: str) -> str:
    """A few characters around the first that is not ASCII."""
    first = re.search(r"[^\x00-\x7f]", text)
    start = max(first.start() - 10, 0) if first else 0
    return text[start : start + 30]
