"""What the iterations have shown of one signal, and how much of it makes a finding."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from upswing.base.sites import Site
from upswing.doctor.experience import messages
from upswing.doctor.experience.episode_ends import EndCounts
from upswing.doctor.experience.messages import Message
from upswing.doctor.report import Findings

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
    has_right_sign: bool = False
    has_wrong_sign: bool = False
    ends: EndCounts = field(default_factory=EndCounts)
    mistakes: Counter[Message] = field(default_factory=Counter)
    odd_traces: Counter[tuple[float, ...]] = field(default_factory=Counter)
    faults: dict[Message, tuple[float, ...]] = field(default_factory=dict)
    description: tuple[float, str] | None = None  # the most exact so far, after its error
    window: int | None = None  # the steps of an n-step return
    is_baseline: bool = False

    def describe(self, words: str, error: float) -> None:
        if self.description is None or (error, words) < self.description:
            self.description = error, words

    def add_fault(self, message: Message, *measured: float) -> None:
        self.faults.setdefault(message, measured)

    def add_sign(self, *, is_right: bool) -> None:
        if is_right:
            self.has_right_sign = True
        else:
            self.has_wrong_sign = True

    def report(self, findings: Findings) -> None:
        """Advantages and targets mostly come from one loop, so each kind of fault is named once."""
        for message, measured in self._all_faults():
            site = self.loss_site if message is messages.SHUFFLED else self.site
            if not findings.has(message.code):
                findings.add(message.code, site, message.text.format(*measured, name=self.name))

    def _all_faults(self) -> Iterator[Fault]:
        if self.mistakes and not (self.fitted or self.faults):
            yield self.mistakes.most_common(1)[0][0], ()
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
        if self.myopic == self.fitted and ends.terminations_cut.total >= 4 and not ends.terminations_cut.count:
            return messages.MASK_INVERTED, ()
        return None

    def _bootstrap_faults(self) -> Iterator[Fault]:
        ends = self.ends
        if (self.bootstraps or ends.rollout_ends_valued) and ends.truncations_cut.is_most():
            yield messages.TRUNCATION_AS_END, (ends.truncations_cut,)
        # A loop of Monte Carlo returns may well break off one episode in a long rollout.
        rollouts_are_short = ends.rollout_ends_cut.total > 8 + 2 * (ends.terminations_cut.total + ends.interruptions)
        if (self.bootstraps or rollouts_are_short) and ends.rollout_ends_cut.is_most(at_least=2):
            yield messages.ROLLOUT_END_CUT, (ends.rollout_ends_cut,)
        if ends.rollout_ends_looking_ahead > 1:
            yield messages.FUTURE_ONLY_AT_ROLLOUT_END, ()
        if ends.rollout_ends_undiscounted.is_most(at_least=2):
            yield messages.BOOTSTRAP_UNDISCOUNTED, (ends.rollout_ends_undiscounted,)
