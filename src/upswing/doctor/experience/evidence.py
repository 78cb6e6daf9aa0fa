"""What the iterations have shown of one signal, and how much of it makes a finding."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median

from upswing.base.sites import Site
from upswing.doctor.experience import messages
from upswing.doctor.experience.agreement import Agreement
from upswing.doctor.experience.episode_ends import EndCounts
from upswing.doctor.experience.messages import Message
from upswing.doctor.report import Findings

AGREES = 0.5  # The least correlation that a sound estimator has been seen to have with the nearest of the usual ones.
Fault = tuple[Message, tuple[object, ...]]  # with what fills the message's fields


@dataclass
class Evidence:
    """On a policy's advantages, or on one critic's targets. The counts are of step tables."""

    name: str
    site: Site  # where the numbers are made
    loss_site: Site  # where they meet their samples
    fitted: int = 0  # by an estimator with no mistake
    myopic: int = 0  # with a gamma of 0
    searched: int = 0  # for a mistake
    bootstraps: bool = False  # within a rollout, and not only at its end
    signs: set[bool] = field(default_factory=set)  # whether they rise with the reward
    ends: EndCounts = field(default_factory=EndCounts)
    mistakes: Counter[Message] = field(default_factory=Counter)
    odd_traces: Counter[tuple[float, ...]] = field(default_factory=Counter)
    agreements: list[Agreement] = field(default_factory=list)  # of the tables that no rule fits
    faults: dict[Message, tuple[float, ...]] = field(default_factory=dict)
    description: tuple[float, str] | None = None  # the most exact so far, after its error
    is_baseline: bool = False

    @property
    def correlation(self) -> float:
        return median(each.correlation for each in self.agreements)

    def describe(self, words: str, error: float) -> None:
        if self.description is None or (error, words) < self.description:
            self.description = error, words

    def add_fault(self, message: Message, *measured: float) -> None:
        self.faults.setdefault(message, measured)

    def report(self, findings: Findings) -> None:
        """Advantages and targets mostly come from one loop, so each kind of fault is named once."""
        for message, measured in self.all_faults():
            site = self.loss_site if message is messages.SHUFFLED else self.site
            if not findings.has(message.code):
                findings.add(message.code, site, message.text.format(*measured, name=self.name))

    def all_faults(self) -> Iterator[Fault]:
        if self.mistakes and not (self.fitted or self.faults):
            yield self.mistakes.most_common(1)[0][0], ()
            return
        if self.agreements and not (self.fitted or self.faults):
            likes = [each.like for each in self.agreements]
            if "a shuffle" in likes:
                yield messages.SHUFFLED, (self.correlation,)
            elif self.name == "advantages" and set(likes) == {"own rewards"}:
                yield messages.NEVER_SUMMED, ()
            elif self.name == "advantages" and max(abs(each.correlation) for each in self.agreements) < AGREES:
                yield messages.DISAGREEING, (self.correlation,)
            return
        yield from self.faults.items()
        if fault := self._mask_fault():
            yield fault
        yield from self._bootstrap_faults()

    def _mask_fault(self) -> Fault | None:
        """One wrong mask shows in several ways, so only the most exact is named."""
        ends = self.ends
        leaks = ends.terminations_leaking.is_most() or ends.interruptions_leaking.is_most()
        any_end_is_right = ends.terminations_cut.count or ends.truncations_cut.count or ends.truncations_valued.count
        cuts, words = ends.cut_late, ("late", "after")
        if not cuts.is_most():
            cuts, words = ends.cut_early, ("early", "before")
        if cuts.is_most() and (leaks or (cuts.count > 1 and not any_end_is_right)):
            return messages.CUT_ONE_STEP_OFF, (cuts, *words)
        if ends.terminations_leaking.is_most():
            return messages.LEAK_AT_TERMINATIONS, (ends.terminations_leaking,)
        if ends.interruptions_leaking.is_most():
            return messages.LEAK_AT_INTERRUPTIONS, (ends.interruptions_leaking,)
        return (messages.NEVER_SUMMED, ()) if self.myopic == self.fitted > 0 else None

    def _bootstrap_faults(self) -> Iterator[Fault]:
        ends = self.ends
        if (self.bootstraps or ends.rollout_ends_valued) and ends.truncations_cut.is_most():
            yield messages.TRUNCATION_AS_END, (ends.truncations_cut,)
        # A loop of Monte Carlo returns may well break off one episode in a long rollout.
        rollouts_are_short = ends.rollout_ends_cut.total > 8 + 2 * (ends.terminations_cut.total + ends.interruptions)
        if (self.bootstraps or rollouts_are_short) and ends.rollout_ends_cut.is_most(at_least=2):
            yield messages.ROLLOUT_END_CUT, (ends.rollout_ends_cut,)
        if ends.last_steps_zero.count >= max(2, 0.9 * ends.last_steps_zero.total):
            yield messages.LAST_STEP_ZERO, (ends.last_steps_zero,)
        if ends.rollout_ends_stale.is_most(at_least=2):
            yield messages.BOOTSTRAP_STALE, (ends.rollout_ends_stale,)
        if ends.rollout_ends_undiscounted.is_most(at_least=2):
            yield messages.BOOTSTRAP_UNDISCOUNTED, (ends.rollout_ends_undiscounted,)
