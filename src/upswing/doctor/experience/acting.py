"""`stale-observation` and `state-survives-reset`: what the policy is given when it acts."""

from collections import Counter
from itertools import islice

from upswing.base.sites import Site
from upswing.doctor.experience.journal import Move, Stream
from upswing.doctor.provenance import ancestors
from upswing.doctor.report import Casebook

REMEMBERED_OBSERVATIONS = 100_000
SURVIVES = (
    "The last episode's memory leaks into the new one, and the policy acts from states that it will not have when "
    "it is evaluated. Zero the state, all its parts, for each env whose episode has ended."
)


class ActingRecord:
    def __init__(self) -> None:
        self.is_blind = False  # stale within episodes, so that no sample is what it seems
        self._observations: set[int] = set()
        self._previous: dict[Stream, tuple[int | None, tuple[int, ...], tuple[int, ...], bool]] = {}
        self._counts: Counter[str] = Counter()
        self._sites: dict[str, Site] = {}

    def see(self, move: Move) -> None:
        counts, reading = self._counts, move.decision.reading
        if len(self._observations) > REMEMBERED_OBSERVATIONS:
            self._observations.clear()
            self._previous.clear()
        carried = bool(move.decision.fed_back or (reading.carried and reading.carried[move.row]))
        previous = self._previous.get(move.stream)
        self._previous[move.stream] = move.key, move.shown, move.final, carried
        if move.final:
            counts["steps"] += 1
            counts["seen before"] += move.final[0] in self._observations
        # Among a list of envs, a row that holds this env's last observation is this env's.
        if previous is not None and move.decision.is_draw and move.key in previous[1] and move.key not in move.shown:
            move.is_sure = True
        if move.is_sure and move.key in self._observations and move.key not in move.shown and _also_sees(move):
            move.is_sure = False
        if previous is not None and move.is_sure and not move.is_idle:
            key, shown, final, carried_before = previous
            when = "later" if move.age else "first"
            counts[when] += 1
            if move.shown and move.key not in move.shown:
                if move.key in self._observations:
                    self._count("old", move)
                    counts["old first"] += not move.age
                if move.key == key or move.key in (shown if move.age else (*shown, *final)):
                    self._count(f"stale {when}", move)
            elif move.key == key or move.key in (shown if move.age else (*shown, *final)):
                counts[f"unchanged {when}"] += 1
            # A vector env's idle step belongs to neither episode, so a reset on either side of it will do.
            if not move.age and carried and (carried_before or not move.follows_idle):
                counts["survived"] += 1
                self._sites.setdefault("survived", move.decision.fed_back or reading.state_site)
        self._observations.update(move.shown, move.final)

    def forget_streams(self) -> None:
        """Some of their steps have gone unseen."""
        self._previous.clear()

    def report(self, casebook: Casebook) -> None:
        self._report_stale(casebook)
        survived, starts = self._counts["survived"], self._counts["first"]
        if survived and survived >= starts / 2:
            casebook.add(
                "state-survives-reset",
                self._sites["survived"],
                f"At {survived} of {starts} episode starts, this is given the state that the last episode left. "
                + SURVIVES,
            )

    def _count(self, kind: str, move: Move) -> None:
        self._counts[kind] += 1
        self._sites.setdefault(kind, move.decision.reading.site)

    def _report_stale(self, casebook: Casebook) -> None:
        counts = self._counts

        def always(when: str, least: int) -> bool:
            stale = counts[f"stale {when}"]
            return stale >= least and stale + counts[f"unchanged {when}"] >= 0.98 * counts[when]

        # Where observations recur, an old one may be the script's own encoding of the new one.
        if counts["old"] >= 2 and counts["seen before"] < 0.25 * counts["steps"]:
            kind, only_first = "old", counts["old"] == counts["old first"]
        elif always("later", 16) and (counts["old"] or counts["first"] > counts["stale first"]):
            kind, only_first = "stale later", False
        elif always("first", 4) and not counts["stale later"] and counts["old first"]:
            kind, only_first = "stale first", True
        else:
            return
        self.is_blind = counts[kind] > counts["later"] / 2 and not only_first
        where = (
            f"At {counts[kind]} of {counts['first']} episode starts"
            if only_first
            else f"In {counts[kind]} of {counts['first'] + counts['later']} steps"
        )
        casebook.add(
            "stale-observation",
            self._sites[kind],
            f"{where}, the policy is given an earlier observation here, and not the one that the env has just "
            "returned, so it acts on a state that is gone. "
            + (
                "Keep the observation that reset() returns."
                if only_first
                else "After step(), go on from its observation."
            ),
        )


def _also_sees(move: Move) -> bool:
    """Whether the policy has read the new observation too, as it does where each frame has its own pass."""
    nodes = islice(ancestors([move.decision.node], lambda node: node.derived), 256)
    return any(node.reading is not None and not set(move.shown).isdisjoint(node.reading.keys) for node in nodes)
