"""The one place where a user's file becomes text."""

import codecs
import re
import warnings
from os import PathLike
from pathlib import Path

from upswing.base.errors import DataError, UpswingWarning

CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")
WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
# What Windows and spreadsheets save in. Old mainframes' and DOS's code pages would win on short files.
GUESSED = (
    "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1250", "cp1251", "cp1252", "cp1253", "cp1255", "cp1256",
    "koi8-r", "cp932", "euc-jp", "gb18030", "big5", "cp949",
)  # fmt: skip
WESTERN_LEAD = 0.05  # A few accents fit many encodings equally badly, and are most often Windows-1252.
SAMPLE_BYTES = 2**16


def read_text(path: str | PathLike[str], *, max_bytes: int, encoding: str | None = None) -> str:
    """The file's text, with `\\n` line endings and no byte-order mark.

    Without `encoding`, that of a file which is not UTF-8 is guessed, with a warning unless the file names it in a
    byte-order mark. A file that is missing, empty, binary or larger than `max_bytes` is refused.
    """
    path = Path(path)
    try:
        with path.open("rb") as file:
            data = b"" if path.stat().st_size > max_bytes else file.read(max_bytes + 1)
        if max(len(data), path.stat().st_size) > max_bytes:
            raise DataError(f"{path} is larger than the limit of {max_bytes / 2**20:,.0f} MiB. Use a part of it.")
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check the path.") from None

    guess = None if encoding or _is_utf8(data) else _guess_encoding(data, path)
    encoding = encoding or guess or "utf-8"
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
    if guess and not data.startswith(WIDE_MARKS):
        warnings.warn(
            f"{path} is not UTF-8. It was read as {guess}, which gives {_excerpt(text)!r}. "
            "If that is wrong, name its --encoding.",
            UpswingWarning,
            stacklevel=2,
        )
    return text


def _is_utf8(data: bytes) -> bool:
    """True also where a few bytes are damaged: any other reading would garble all the rest."""
    text = data.decode("utf-8", errors="ignore")
    broken, intact = len(data) - len(text.encode()), len(text) - len(text.encode("ascii", errors="ignore"))
    head = text[:SAMPLE_BYTES]
    return broken <= intact and 10 * len(CONTROL.findall(head)) <= len(head)


def _guess_encoding(data: bytes, path: Path) -> str:
    import chardet

    # Lines of plain ASCII are the same in all of them, and would pass for English.
    telling = data if b"\0" in data else b"\n".join(line for line in data.splitlines() if not line.isascii()) or data
    guesses = chardet.detect_all(telling, ignore_threshold=True, include_encodings=GUESSED, compat_names=False)
    best = max(guesses, key=lambda guess: guess["confidence"] + WESTERN_LEAD * (guess["encoding"] == "cp1252"))
    if best["encoding"] is None:
        raise DataError(f"{path} is a binary file, not text. Save it as plain UTF-8.")
    return best["encoding"]


def _excerpt(text: str) -> str:
    """A few characters around the first that is not ASCII."""
    first = re.search(r"[^\x00-\x7f]", text)
    start = max(first.start() - 10, 0) if first else 0
    return text[start : start + 30]
