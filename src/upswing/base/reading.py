"""The one place where a user's file becomes text."""

import codecs
import re
from os import PathLike
from pathlib import Path

from upswing.base.errors import DataError

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")


def read_text(path: str | PathLike[str], *, max_bytes: int, encoding: str | None = None) -> str:
    """The file's text, with `\\n` line endings and no byte-order mark.

    Without `encoding`, UTF-8, UTF-16, marked UTF-32 and Windows-1252 are told apart by their bytes. A file that
    is missing, empty, binary or larger than `max_bytes` is refused.
    """
    path = Path(path)
    try:
        with path.open("rb") as file:
            data = b"" if path.stat().st_size > max_bytes else file.read(max_bytes + 1)
        if max(len(data), path.stat().st_size) > max_bytes:
            raise DataError(f"{path} is larger than the limit of {max_bytes / 2**20:,.0f} MiB. Use a part of it.")
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check the path.") from None

    encoding = encoding or _detect_encoding(data)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise DataError(f"{encoding!r} is not an encoding that Python knows. Try utf-8 or cp1252.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}, line {line}, is not {encoding} text. Save it as plain UTF-8.") from None
    if CONTROL.search(text):
        raise DataError(f"{path} is a binary file, not text. Save it as plain UTF-8.")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise DataError(f"{path} is empty.")
    return text


def _detect_encoding(data: bytes) -> str:
    for mark, encoding in MARKS:
        if data.startswith(mark):
            return encoding
    # Spaces, digits and line ends put zeros in UTF-16, all on one side. A stray zero in UTF-8 does too, but
    # reading that as UTF-16 would lose its spaces and line ends.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if max(even, odd) > 4 * min(even, odd) and len(data) % 2 == 0:
        encoding = "utf-16-le" if odd > even else "utf-16-be"
        blanks = sum(map(data.decode(encoding, errors="ignore").count, " \n\r"))
        if max(even, odd) * 4 >= len(data) or blanks * 2 > sum(map(data.count, (b" ", b"\n", b"\r"))):
            return encoding
    decoded = data.decode("utf-8", errors="replace")
    broken = decoded.count("\ufffd") - data.count("\ufffd".encode())
    # Mostly valid UTF-8 is damaged UTF-8: reading it as Windows-1252 would garble the rest in silence.
    intact = len(decoded) - len(decoded.encode("ascii", errors="ignore")) - broken
    return "cp1252" if broken > intact else "utf-8"
