"""Findings as they are collected, and as they are shown."""

import linecache
import textwrap
from dataclasses import dataclass, field
from typing import Any

from upswing.base.findings import Finding
from upswing.base.sites import Site

# A fault can bring about the ones after it, and never those before it.
CAUSAL_ORDER = """
    weights-overwritten state-shape wrong-scale softmax-axis broadcast ignored-end stale-observation
    state-survives-reset wrong-action off-policy time-reversed misplaced-cut credit-leak truncation-as-end
    discount-mismatch value-target mispaired wrong-credit zero-advantage missing-log detached-graph no-gradient
    leaky-target stale-graph not-optimized stale-gradient wrong-sign constant-ratio broken-clip entropy-sign train-mode
    non-finite zero-gradient reset-step
""".split()  # noqa: SIM905
# A finding is dropped beside one that accounts for it. Advice on both could undo itself.
NO_LEARNING = ("zero-advantage", "detached-graph", "no-gradient", "not-optimized", "weights-overwritten")
ACCOUNTED_FOR_BY = {
    "constant-ratio": NO_LEARNING,
    "zero-gradient": (*NO_LEARNING, "softmax-axis", "broken-clip", "constant-ratio", "non-finite"),
    "zero-advantage": ("no-gradient", "broken-clip"),
    "broken-clip": ("missing-log",),
    "mispaired": ("broadcast", "missing-log"),
    "wrong-credit": ("broadcast", "wrong-action", "missing-log", "broken-clip", "constant-ratio", "zero-advantage"),
}
THROUGHOUT = "To watch it all, give --throughout, or watch(throughout=True)."
PARTS = ("estimator", "clip", "target", "ends", "truncations")


@dataclass
class Report:
    """What a check found, root cause first. `notes` say what it could not explain or could not look at.

    Of a watched loop, `recognised` says what it was seen to compute, and `unchecked` which checks could not be made.
    """

    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    recognised: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        count = len(self.findings)
        headline = {0: "no findings.", 1: "1 finding."}.get(count, f"{count} findings, root cause first.")
        parts = [f"Upswing doctor: {headline}", *map(_show, self.findings)]
        recognised = [f"Recognised: {', '.join(self.recognised)}."] if self.recognised else []
        remarks = [*recognised, *(f"Not checked: {what}" for what in self.unchecked), *self.notes]
        return "\n\n".join([*parts, *(textwrap.fill(remark, 100) for remark in remarks)])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def _show(finding: Finding) -> str:
    lines = [f"[{finding.code}]"]
    if finding.file and finding.line:
        lines[0] += f" {finding.file}:{finding.line}"
        if source := linecache.getline(finding.file, finding.line).strip():
            lines.append(f"  > {source}")
    message = textwrap.fill(finding.message, 100, break_on_hyphens=False, initial_indent="  ", subsequent_indent="  ")
    return "\n".join([*lines, message])


@dataclass
class Tally:
    """How often a sign of a fault was seen, and where first."""

    count: int = 0
    site: Site | None = None

    def add(self, site: Site) -> None:
        self.count += 1
        self.site = self.site or site


class Findings:
    """The findings of one watched run: one for each code and line."""

    def __init__(self) -> None:
        self._findings: dict[tuple[str, Site], Finding] = {}
        self._withdrawn: set[str] = set()
        self._unless: dict[tuple[str, Site], tuple[str, ...]] = {}
        self._recognised: dict[str, str] = {}
        self.unchecked: list[str] = []

    def add(
        self,
        code: str,
        site: Site,
        message: str,
        *,
        explains: BaseException | None = None,
        unless: tuple[str, ...] = (),
    ) -> None:
        """The finding is dropped if the run has one of the codes in `unless`."""
        self._unless.setdefault((code, site), unless + ACCOUNTED_FOR_BY.get(code, ()))
        self._findings.setdefault((code, site), Finding(code, message, *site))
        if explains is not None:
            self.explain(explains)

    def explain(self, error: BaseException) -> None:
        # A mark on the error, since holding it here would keep the frames of its traceback alive.
        error._upswing_explained = True  # type: ignore[attr-defined]

    def has(self, *codes: str) -> bool:
        return any(code in codes for code, _ in self._findings)

    def has_at(self, site: Site, code: str) -> bool:
        return (code, site) in self._findings

    def withdraw(self, code: str) -> None:
        """Drop a code whose findings prove harmless, or follow from another and are mended with it."""
        self._withdrawn.add(code)

    def recognise(self, part: str, words: str) -> None:
        """Say what a part of the algorithm, one of `PARTS`, was seen to be."""
        self._recognised.setdefault(part, words)

    def recognised(self) -> list[str]:
        return [self._recognised[part] for part in PARTS if part in self._recognised]

    def in_causal_order(self) -> list[Finding]:
        dropped = {key for key, causes in self._unless.items() if key[0] in self._withdrawn or self.has(*causes)}
        kept = (finding for key, finding in self._findings.items() if key not in dropped)
        return sorted(kept, key=lambda finding: CAUSAL_ORDER.index(finding.code))


def is_explained(error: BaseException | None) -> bool:
    return error is not None and (hasattr(error, "_upswing_explained") or is_explained(error.__cause__))
