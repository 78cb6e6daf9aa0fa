"""Are the samples in the loss steps that the env really took, drawn from the policy that is being trained?

Until the policy first steps, it must give a fresh sample the very probabilities that drew it, and a ratio of 1.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from upswing.base.sites import Site
from upswing.doctor.experience import messages
from upswing.doctor.experience.env_steps import EnvStep
from upswing.doctor.experience.episode_ends import Share
from upswing.doctor.experience.fingerprints import Numbers, numbers
from upswing.doctor.report import Findings
from upswing.doctor.tracing.provenance import Node, Weight
from upswing.doctor.tracing.tape import Entry

VERSIONS, ROWS = 32, 256  # So many of the policy's first versions are compared with what acted, on so many rows each.
GAP = 0.05  # Of the spread of the policy's outputs. bf16 rounds by less.
STALE_UPDATES = 4


@dataclass
class FreshSamples:
    """Those of one version of the policy. `outputs` are each step's in acting, and how far off its score's are."""

    outputs: dict[EnvStep, tuple[Numbers, float]] = field(default_factory=dict)
    log_ratios: dict[EnvStep | int, float] = field(default_factory=dict)
    acting_weights: float = np.nan  # a checksum, if another network than the learner acted

    def agrees(self, step: EnvStep | int) -> bool:
        acted, off = self.outputs[step] if isinstance(step, EnvStep) and step in self.outputs else (0, np.inf)
        return bool(off < 2e-6 * max(1, np.abs(acted).max()))

    @property
    def gap(self) -> float:
        if len(self.outputs) < 4:
            return np.nan
        acted, off = zip(*self.outputs.values(), strict=True)
        return float(np.mean(off) / (np.hstack(acted).std() + 1e-6))


class SampleCheck:
    def __init__(self) -> None:
        self._versions: dict[int, FreshSamples] = defaultdict(FreshSamples)
        self._site = self._state_site = self._ratio_site = self._drawn_at = Site("", 0)
        self._noise: Node | None = None  # dropout or batch norm in the policy
        self._void: dict[str, dict[EnvStep, float]] = defaultdict(dict)  # the weights of steps that were none
        self._earlier: set[int | None] = set()  # the keys of the steps of earlier iterations
        self._reused: list[int] = []  # those among this iteration's samples
        self._reuse: list[bool] = []  # whether each iteration went through them all

    @property
    def runs_past_ends(self) -> bool:
        return any(self._learnt(kind).is_most() for kind in ("terminated", "truncated"))

    @property
    def has_other_ratio(self) -> bool:
        return self._ratio_fault() is not None

    def see_weights(self, site: Site, weights: dict[EnvStep, float], untied: list[int]) -> None:
        """`untied` are the keys of samples that have signed weights, and are not of this iteration."""
        self._site = self._site if self._site.line else site
        self._reused += self._earlier.intersection(untied)  # type: ignore[arg-type]
        for step, weight in weights.items():
            if (kind := "reset" if step.is_idle else step.past_end) and len(self._void[kind]) < ROWS:
                self._void[kind].setdefault(step, weight)

    def see_scores(self, score: Entry, steps: list[EnvStep | None], version: int) -> None:
        """`steps` are the fresh ones of each row. Of an action's several scores, the nearest counts."""
        if score.policy is None or score.policy.numel() % len(steps) or (fresh := self._fresh(version)) is None:
            return
        rows = score.node.input_rows
        if rows.is_rescaled and any(step.decision.input_rows.is_rescaled for step in steps if step):
            return  # A running normaliser may have moved on.
        for step, scored in list(zip(steps, numbers(score.policy).reshape(len(steps), -1), strict=True))[:ROWS]:
            if step and step.decision.policy is not None and (len(fresh.outputs) < ROWS or step in fresh.outputs):
                acted = numbers(step.decision.policy.reshape(step.decision.rows, -1)[step.row])
                if acted.shape == scored.shape:
                    acted /= acted.sum() if len(acted) == step.stream.choices and acted.min() >= 0 else 1
                    off = min(np.abs(acted - scored).max(), fresh.outputs.get(step, (0, np.inf))[1])
                    fresh.outputs[step] = acted, off
                    self._drawn_at, actor = step.decision.site, step.decision.input_rows.model
                    if isinstance(actor, Weight) and actor is not rows.model and (tensor := actor.tensor()) is not None:
                        fresh.acting_weights = float(tensor.detach().sum())
                    self._noise = self._noise or score.node.noise or step.decision.node.noise
        self._state_site = rows.state_site or self._state_site

    def see_ratio(self, ratio: Entry, steps: list[EnvStep | None] | None, version: int) -> None:
        """Without `steps`, no row could be tied to one, and all count."""
        if (fresh := self._fresh(version)) is not None and not (steps and ratio.value.numel() % len(steps)):
            values = np.log(numbers(ratio.value).reshape(len(steps) if steps else -1, -1 if steps else 1)[:ROWS, 0])
            rows = zip(steps, values, strict=False) if steps else enumerate(values)
            fresh.log_ratios |= {step: abs(value) for step, value in rows if step is not None}
            self._ratio_site = (ratio.comparison or ratio).node.site

    def agrees(self, step: EnvStep, version: int) -> bool:
        return version in self._versions and self._versions[version].agrees(step)

    def close(self, steps: list[EnvStep]) -> None:
        """An iteration is over. A replay buffer is drawn from, where one that was never emptied is swept."""
        if self._earlier and len(self._reuse) < VERSIONS:
            self._reuse.append(0.8 * len(self._earlier) < len(set(self._reused)) > 0.9 * len(self._reused))
        self._earlier.update(step.key for step in steps if all(self._reuse) and len(self._reuse) < VERSIONS)
        self._reused = []

    def report(self, findings: Findings) -> None:
        for kind, message in messages.VOID_STEPS.items():
            if (learnt := self._learnt(kind)).is_most():
                findings.add(message.code, self._site, message.text.format(learnt))
        if len(self._reuse) >= 2 and all(self._reuse):
            findings.add(messages.NEVER_EMPTIED.code, self._site, messages.NEVER_EMPTIED.text.format(len(self._reuse)))
        if fault := self._policy_fault() or self._ratio_fault():
            (code, text), site, *measured = fault
            if not findings.has(code):
                findings.add(
                    code,
                    site,
                    text.format(*measured, acting=self._drawn_at.seen_from(site)),
                    unless=tuple(set(messages.OTHER_CAUSES) - {code}),
                )

    def _fresh(self, version: int) -> FreshSamples | None:
        return self._versions[version] if version in self._versions or len(self._versions) < VERSIONS else None

    def _learnt(self, kind: str) -> Share:
        """One weight for them all is what standardising makes of a mask."""
        weights = np.array([*self._void[kind].values()])
        return Share.of((weights != 0) & (len(set(weights)) > 1))

    def _policy_fault(self) -> messages.Measured | None:
        versions = [fresh for fresh in self._versions.values() if np.isfinite(fresh.gap)]
        if not versions:
            return None
        gaps, checksums = [fresh.gap for fresh in versions], {fresh.acting_weights for fresh in versions}
        is_own, has_ratio = np.isnan([*checksums]).all(), self._ratio_site.line > 0
        if (
            len(gaps) >= STALE_UPDATES
            and len(checksums) == 1
            and not is_own
            and (has_ratio or gaps[0] < GAP)
            and gaps[-1] > 1e-3
        ):
            return messages.STALE_COPY, self._drawn_at, len(gaps), gaps[-1]
        rows = [(step, not fresh.agrees(step)) for fresh in versions for step in fresh.outputs if not step.is_idle]
        before = Share.of(np.array([differs for step, differs in rows if not step.follows_end]))
        at_start = Share.of(np.array([differs for step, differs in rows if step.follows_end and not step.age]))
        if (
            self._state_site.line
            and at_start.count >= max(2, 0.8 * at_start.total)
            and before.count < 0.05 * before.total
        ):
            return messages.RESET_AT_OTHER_STEPS, self._state_site, at_start
        # Where some rows agree to the last digit, rounding is no excuse for the others.
        far = [off > 1e-4 for fresh in versions for _, off in fresh.outputs.values()]
        is_partly = sum(far) >= max(8, 0.05 * len(far)) and sum(not differs for _, differs in rows) > 0.1 * len(rows)
        if (is_own and is_partly) or (min(gaps[1:] or gaps) > GAP and (is_own or (has_ratio and gaps[0] > GAP))):
            if self._noise:
                return messages.NOISY_POLICY, self._noise.site, max(gaps)
            return messages.OTHER_POLICY, self._state_site if self._state_site.line else self._site, max(gaps)
        return None

    def _ratio_fault(self) -> messages.Measured | None:
        versions = [fresh for fresh in self._versions.values() if fresh.log_ratios]
        sure = np.array([size for fresh in versions for step, size in fresh.log_ratios.items() if fresh.agrees(step)])
        if (off := Share.of(sure > 1e-4)).count >= max(3, 0.05 * off.total):
            return messages.OLD_LOG_PROBABILITIES, self._ratio_site, off, float(np.median(sure[sure > 1e-4]))
        sizes = [np.median([*fresh.log_ratios.values()]) for fresh in versions]
        if len(sizes) > 1 and min(sizes) > 0.03:
            return messages.RATIO_NOT_ONE, self._ratio_site, len(sizes), float(np.median(sizes))
        return None
