"""Turns the evidence on advantages and value targets into findings."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from upswing.base.sites import Site
from upswing.doctor.report import Casebook

Verdict = tuple[str, str]

SLIPS = {
    "forwards": (
        "time-reversed",
        "The {} add up the past: each takes in the step before it, and not the step after, so an action is "
        "credited with rewards that came before it. Run the loop from the last step to the first.",
    ),
    "reversed": (
        "time-reversed",
        "The {} are right but in reverse order: the first step gets the last one's. They are computed from the "
        "last step to the first, so reverse the list afterwards.",
    ),
    "values swapped": (
        "time-reversed",
        "In the {}, the value of this step and that of the next have changed places. The TD error is "
        "reward + gamma * next_value - value.",
    ),
    "across streams": (
        "credit-leak",
        "The {} run along the flattened batch, so each env takes credit from another env's step. Compute them "
        "along the time axis, before flattening.",
    ),
    "across envs": (
        "credit-leak",
        "The running sum of the {} goes from one env to the next, so each takes credit from another env's step. "
        "Run it along the time axis.",
    ),
    "shifted": (
        "mispaired",
        "The {} are sound, but each is paired with the step next to its own. Check the slices, and the order in "
        "which a step's parts are stored.",
    ),
    "shifted rewards": (
        "mispaired",
        "The {} take each reward from the step next to the one that earned it. Store the reward that step() "
        "returns with the action that it was given.",
    ),
    "shuffled": (
        "mispaired",
        "The {} hold the numbers of a sound estimator, but are paired with other samples than their own, so each "
        "step learns from what another earned. Flatten and shuffle all arrays alike, with one index.",
    ),
}
WRONG_SIGN = (
    "The optimizer lowers the log-probability of each action in proportion to its advantage, as measured by the "
    "env's own rewards, so the policy learns to do badly. The loss needs one minus sign, and the advantage is the "
    "return less the baseline."
)
NO_RETURN = "so the critic learns no return, and the advantages that rest on it are wrong."
FAULTS = {
    "trace": (
        "discount-mismatch",
        "The next value is discounted by {0:.4g}, but the next advantage by {1:.4g}, which is more. No lambda does "
        "that. Use gamma for the one and gamma * lambda for the other.",
    ),
    "odd trace": (
        "discount-mismatch",
        "The next value is discounted by {0:.4g} and the next advantage by {1:.4g}, which is {2:.4g} * {3:.4g}. So the "
        "TD error and the running sum have different gammas, and lambda is in effect {4:.4g}. Use gamma for the one "
        "and gamma * lambda for the other.",
    ),
    "window": (
        "discount-mismatch",
        "The return adds up {0} rewards, but the value that follows them is discounted by {1:.4g}, as if it came one "
        "step later. Multiply it by gamma ** {0}.",
    ),
    "gamma": ("discount-mismatch", "The next value is multiplied by {0:.4g}, and a discount is at most 1."),
    "discounts": (
        "discount-mismatch",
        "The advantages are discounted by {0:.4g}, but the value targets by {1:.4g}, so the critic predicts "
        "another return than the one that it stands in for. Use one gamma for both.",
    ),
    "rewards": (
        "value-target",
        f"The value target is the step's reward alone, while the advantages discount by {{0:.4g}}, {NO_RETURN} "
        "Train it on advantages + values.",
    ),
    "advantages": ("value-target", f"The value target is the advantage, {NO_RETURN} Add the values back."),
    "standardised": (
        "value-target",
        f"The value target is the value plus the standardised advantage, {NO_RETURN} Compute the targets before "
        "the advantages are standardised.",
    ),
    "own values": (
        "value-target",
        f"The value target is the critic's own earlier value, {NO_RETURN} Train it on advantages + values.",
    ),
    "holds value": (
        "value-target",
        f"The value target holds {{0:.3g}} times the step's own value, where a return holds none, {NO_RETURN} "
        "The target is the return, which is the advantage, before standardising, plus the value.",
    ),
}


@dataclass
class Evidence:
    name: str
    site: Site  # where the numbers are made
    loss_site: Site  # where they meet their samples
    counts: Counter[str] = field(default_factory=Counter)
    slips: Counter[str] = field(default_factory=Counter)
    odd_traces: Counter[tuple[float, ...]] = field(default_factory=Counter)
    faults: dict[str, tuple[float, ...]] = field(default_factory=dict)
    description: tuple[float, str] | None = None  # the most exact so far, after its error
    window: int | None = None  # the steps of an n-step return
    is_baseline: bool = False

    def describe(self, words: str, error: float) -> None:
        self.description = min(filter(None, [self.description, (error, words)]))

    def count_ends(self, counts: Counter[str], *, is_monte_carlo: bool) -> None:
        self.counts.update({kind: int(count) for kind, count in counts.items()})
        self.counts.update(fitted=1, bootstraps=int(not is_monte_carlo))

    def report(self, casebook: Casebook) -> None:
        """Advantages and targets mostly come from one loop, so each kind of fault is named once."""
        found: list[tuple[Site, Verdict]] = []
        slip = self.slips.most_common(1)[0][0] if self.slips and not (self.counts["fitted"] or self.faults) else None
        if slip is not None:
            code, message = SLIPS[slip]
            found.append((self.loss_site if slip == "shuffled" else self.site, (code, message.format(self.name))))
        for fault, numbers in self.faults.items():
            code, message = FAULTS[fault]
            found.append((self.site, (code, message.format(*numbers))))
        if slip is None:
            found += ((self.site, verdict) for verdict in self._ends())
        for site, (code, message) in found:
            if not casebook.has(code):
                casebook.add(code, site, message)

    def most(self, part: str, whole: str, least: int = 1) -> str | None:
        """The counts in words, if `part` is most of `whole`."""
        some, every = self.counts[part], self.counts[whole]
        return f"{some} of {every}" if some >= least and 2 * some > every else None

    def _ends(self) -> Iterator[Verdict]:
        counts, name = self.counts, self.name
        terminations = self.most("terminations leak", "open terminations")
        interruptions = self.most("interruptions leak", "open interruptions")
        bootstraps = counts["bootstraps"] or counts["last steps bootstrapped"]
        side = next((side for side in ("late", "early") if self.most(f"cuts {side}", f"steps {side}")), None)
        sound = counts["terminations cut"] + counts["truncations cut"] + counts["truncations bootstrapped"]
        if side and (terminations or interruptions or (counts[f"cuts {side}"] > 1 and not sound)):
            yield "misplaced-cut", (
                f"The {name} are cut one step {side}, at {self.most(f'cuts {side}', f'steps {side}')} episode ends: "
                f"an episode's last step takes credit from what follows it, and the step "
                f"{'after' if side == 'late' else 'before'} it gets none. Mask each step with the flag that its own "
                "step() returned. If flags are stored with the next observation, that is the flag at t + 1."
            )  # fmt: skip
        elif terminations:
            yield "credit-leak", (
                f"At {terminations} terminations the {name} go on past the episode's end, so its last actions are "
                "credited with what comes after it, and failing seems to cost nothing. Multiply both the next value "
                "and the running sum by 1 - done."
            )  # fmt: skip
        elif interruptions:
            yield "credit-leak", (
                f"At {interruptions} episodes that were cut short, the {name} take in the next episode. There, stop "
                "the running sum, and bootstrap from the value of the episode's own final observation."
            )  # fmt: skip
        elif counts["myopic"] == counts["fitted"] and counts["terminations"] >= 4 and not counts["terminations cut"]:
            yield "misplaced-cut", (
                f"The {name} are cut after every step but those that end an episode, so no action is credited with "
                "a later reward. The mask is inverted: multiply by 1 - done."
            )  # fmt: skip
        if bootstraps and (share := self.most("truncations cut", "truncations")):
            yield "truncation-as-end", (
                f"At {share} truncations the {name} take the future for 0, though this loop bootstraps elsewhere. "
                "A time limit is no part of the task, so good states look bad for coming late. Bootstrap from the "
                "value of the final observation, and use 0 only where `terminated`."
            )  # fmt: skip
        # A loop of Monte Carlo returns may well break off one episode in a long rollout.
        is_short = counts["last steps"] > 8 + 2 * (counts["terminations"] + counts["interruptions"])
        if (counts["bootstraps"] or is_short) and (share := self.most("last steps cut", "last steps", 2)):
            yield "misplaced-cut", (
                f"At {share} ends of a rollout the episode goes on, but the {name} take the future for 0, as if it "
                "had ended. Bootstrap from the value of the next observation."
            )  # fmt: skip
        if counts["last steps ahead"] > 1:
            yield "time-reversed", (
                f"At the end of a rollout the {name} take in the future, and at no other step, as when each "
                "reads a next entry that is not written yet. Run the loop from the last step to the first."
            )  # fmt: skip
        if share := self.most("last steps undiscounted", "last steps", 2):
            yield "discount-mismatch", (
                f"At {share} ends of a rollout, the value that stands in for the future is not discounted, though "
                "every other step's is. Multiply it by gamma."
            )  # fmt: skip
