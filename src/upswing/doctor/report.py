"""Findings as they are collected, and as they are shown."""

import linecache
import textwrap
from dataclasses import dataclass, field

from upswing.base.findings import Finding
from upswing.doctor.sites import Site

# A fault can bring about the ones after it, and never those before it.
CAUSAL_ORDER = (
    "weights-overwritten",
    "state-shape",
    "wrong-scale",
    "softmax-axis",
    "broadcast",
    "detached-graph",
    "no-gradient",
    "leaky-target",
    "stale-graph",
    "not-optimized",
    "stale-gradient",
    "wrong-sign",
    "train-mode",
    "non-finite",
)


@dataclass
class Report:
    """What a check found, root cause first. `notes` say what it could not explain or could not look at."""

    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        count = len(self.findings)
        headline = {0: "no findings.", 1: "1 finding."}.get(count, f"{count} findings, root cause first.")
        parts = [f"Upswing doctor: {headline}", *map(_show, self.findings)]
        return "\n\n".join([*parts, *(textwrap.fill(note, 100) for note in self.notes)])

    def _repr_pretty_(self, printer: object, cycle: bool) -> None:
        printer.text(str(self))  # type: ignore[attr-defined]


def _show(finding: Finding) -> str:
    lines = [f"[{finding.code}]"]
    if finding.file and finding.line:
        lines[0] += f" {finding.file}:{finding.line}"
        if source := linecache.getline(finding.file, finding.line).strip():
            lines.append(f"  > {source}")
    indent = {"initial_indent": "  ", "subsequent_indent": "  "}
    return "\n".join([*lines, textwrap.fill(finding.message, 100, break_on_hyphens=False, **indent)])  # type: ignore[arg-type]


class Casebook:
    """The findings of one watched run: one for each code and line."""

    def __init__(self) -> None:
        self._findings: dict[tuple[str, Site], Finding] = {}
        self._withdrawn: set[str] = set()

    def add(self, code: str, site: Site, message: str, *, explains: BaseException | None = None) -> None:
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

    def findings(self) -> list[Finding]:
        kept = (finding for finding in self._findings.values() if finding.code not in self._withdrawn)
        return sorted(kept, key=lambda finding: CAUSAL_ORDER.index(finding.code))


def is_explained(error: BaseException | None) -> bool:
    return error is not None and (hasattr(error, "_upswing_explained") or is_explained(error.__cause__))
