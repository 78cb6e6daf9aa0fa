"""What a user can cause. Every message says what happened, where, and what to try."""

from upswing.base.findings import Finding


class UpswingError(Exception):
    """The base of every error that Upswing raises on purpose."""


class ConfigError(UpswingError, ValueError):
    """An option or argument has a value that cannot work."""


class ShapeError(UpswingError, ValueError):
    """Arrays do not have the shapes or types that a function documents."""


class EnvError(UpswingError):
    """An env cannot be made, or breaks the interface that it claims."""


class DataError(UpswingError):
    """A user's file cannot be read as what it should hold."""


class RunError(UpswingError):
    """A run folder is missing, taken, damaged or of another format."""


class MissingExtraError(UpswingError, ImportError):
    """A feature needs an optional dependency that is not installed."""


class GuardError(UpswingError):
    """A guard stopped training before it could do harm. `finding` says why."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding

    def __str__(self) -> str:
        return self.finding.message


class UpswingWarning(UserWarning):
    """Training goes on, but something deserves a look."""
