"""The one form in which the guards and the doctor report a fault."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """A fault and its cause.

    `code` is a stable name for the kind of fault, such as `non-finite`. `message` says what is wrong, what it
    does to learning and what to try. `file` and `line` point into the user's code, where a line is to blame.
    """

    code: str
    message: str
    file: str | None = None
    line: int | None = None
