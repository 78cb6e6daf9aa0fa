"""Cheap checks on numbers that every kind of training shares."""

import warnings
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from upswing.base.errors import GuardError, UpswingWarning
from upswing.base.findings import Finding


def first_non_finite(values: ArrayLike) -> tuple[int, ...] | None:
    """The index of the first inf or NaN in row-major order, or None if there is none."""
    finite = np.isfinite(np.asarray(values))
    if finite.all():
        return None
    return tuple(int(i) for i in np.unravel_index(finite.argmin(), finite.shape))


def require_finite(values: ArrayLike, describe: Callable[[float, tuple[int, ...]], str]) -> None:
    """Stop at the first inf or NaN, with the message that `describe(value, index)` gives."""
    index = first_non_finite(values)
    if index is not None:
        raise GuardError(Finding("non-finite", describe(float(np.asarray(values)[index]), index)))


class Alerts:
    """The findings of one run that do not stop it. Each code warns once."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []

    def warn(self, code: str, message: str) -> None:
        if all(finding.code != code for finding in self.findings):
            self.findings.append(Finding(code, message))
            warnings.warn(f"[{code}] {message}", UpswingWarning, stacklevel=2)
