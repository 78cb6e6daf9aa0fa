"""The search, and then the test of its best on fresh seeds.

The sweep's own process alone writes: one line of its run's metrics for each training that has ended. Optuna's study
lives in memory. After a kill it is taken through those lines again, so it goes on as if it had never stopped.
"""

import statistics
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from upswing.base.errors import ConfigError, GuardError
from upswing.base.findings import Finding
from upswing.base.imports import require
from upswing.base.processes import Death, Job, ProcessPool, Question, Result
from upswing.base.progress import Progress
from upswing.runs.folder import RunFolder
from upswing.runs.json_values import encode
from upswing.training.sweeps.space import Axis, grid
from upswing.training.sweeps.trial import STAGES, Interim

FRESH_SEEDS = 1_000_000  # Trial n has the seed plus n. Those for confirming start this far on.
UNPRUNED_TRIALS, UNPRUNED_STAGES = 5, 3
SAME_FAILURES = 8  # If the first trials all fail with one error, it is no fault of their settings.

Line = dict[str, Any]


class Finalist(NamedTuple):
    """`trial` is None for the settings that the sweep started from. `scores` has None for a seed that failed."""

    trial: int | None
    settings: dict[str, Any]
    found: float | None  # Its score in the search.
    scores: list[float | None]
    pace: float

    @property
    def name(self) -> str:
        return "start" if self.trial is None else f"trial {self.trial}"

    @property
    def mean(self) -> float | None:
        scores = [score for score in self.scores if score is not None]
        return statistics.fmean(scores) if scores else None

    @property
    def rank(self) -> tuple[float, ...]:
        return -self.scores.count(None), self.mean or 0.0, self.pace


def require_optuna() -> Any:
    return require("optuna", extra="sweep", purpose="A sweep")


class Search:
    """`job_for(settings, seed)` is a trial with those settings on top of the ones that the sweep starts from."""

    def __init__(
        self,
        run: RunFolder,
        space: Mapping[str, Axis],
        job_for: Callable[[Mapping[str, Any], int], Job],
        pool: ProcessPool,
        *,
        prune: bool,
        progress: bool,
    ) -> None:
        self._run, self._space, self._job_for, self._pool, self._progress = run, space, job_for, pool, progress
        self._optuna = optuna = require_optuna()
        self._seed, lines = run.config["seed"], run.metrics()
        self.trials = [line for line in lines if "trial" in line]
        self._confirmed = {(line["confirms"], line["seed"]): line for line in lines if "confirms" in line}
        self._distributions = {name: axis.distribution(optuna) for name, axis in space.items()}
        self._asked: dict[int, Any] = {}  # Optuna's running trials, by our numbers.
        self._reports: dict[int, list[Interim]] = {}  # What those have reported.
        self._told = 0  # How many of `trials` the study knows.

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            sampler = optuna.samplers.TPESampler(seed=self._seed % 2**32, multivariate=True, constant_liar=True)
        pruner = optuna.pruners.MedianPruner(UNPRUNED_TRIALS, UNPRUNED_STAGES) if prune else optuna.pruners.NopPruner()
        self._study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)

    @property
    def ranked(self) -> list[Line]:
        """The complete trials, best first."""
        complete = [line for line in self.trials if line["state"] == "complete"]
        return sorted(complete, key=lambda line: (line["score"], line["pace"]), reverse=True)

    def search(self, count: int) -> None:
        """Run those of the first `count` trials that have not ended. A small enough space is tried in full."""
        draws = grid(self._space, count)
        waiting = sorted(set(range(count)) - {line["trial"] for line in self.trials})
        if waiting:
            for line in self.trials[self._told :]:
                self._replay(line, draws)
        with Progress("searching", count, unit="trials", start=count - len(waiting), enabled=self._progress) as display:
            for number, outcome in self._outcomes(waiting, lambda number: self._ask(number, draws)):
                asked = self._asked.pop(number)
                line = {"trial": number, "seed": self._seed + number, "settings": encode(self.settings(asked.params))}
                line["curve"] = self._reports.pop(number, [])  # A process that died sends none of its own.
                line |= outcome | {"drawn": asked.params}
                self._run.log(line)
                self.trials.append(line)
                self._study.tell(asked, line.get("score"), self._state(line))
                self._told += 1
                best = {"best": self.ranked[0]["score"]} if self.ranked else {}
                display.update(len(self.trials), best | {state: self.count(state) for state in ("pruned", "failed")})
                if len(self.trials) == SAME_FAILURES and len({line.get("error") for line in self.trials}) == 1:
                    self._require_success()
        self._require_success()

    def confirm(self, finalists: int, seeds: int) -> list[Finalist]:
        """The best trials and the starting settings, each trained again on the same fresh seeds. Best first."""
        entries: dict[int | None, tuple[dict[str, Any], float | None]] = {}
        for line in self.ranked:
            settings = self.settings(line["drawn"])
            if len(entries) < finalists and all(settings != other for other, _ in entries.values()):
                entries[line["trial"]] = settings, line["score"]
        entries[None] = {}, None
        fresh = range(self._seed + FRESH_SEEDS, self._seed + FRESH_SEEDS + seeds)
        keys = [(trial, seed) for trial in entries for seed in fresh]
        waiting = [key for key in keys if key not in self._confirmed]

        done = len(keys) - len(waiting)
        with Progress("confirming", len(keys), unit="runs", start=done, enabled=self._progress) as display:
            for key, outcome in self._outcomes(waiting, lambda key: (entries[key[0]][0], key[1])):
                outcome["fresh_score"] = outcome.pop("score", None)
                self._confirmed[key] = {"confirms": key[0], "seed": key[1], **outcome}
                self._run.log(self._confirmed[key])
                done += 1
                display.update(done, {})

        results = []
        for trial, (settings, found) in entries.items():
            lines = [self._confirmed[trial, seed] for seed in fresh]
            pace = statistics.fmean(line.get("pace", 0.0) for line in lines)
            results.append(Finalist(trial, settings, found, [line["fresh_score"] for line in lines], pace))
        return sorted(results, key=lambda finalist: finalist.rank, reverse=True)

    def settings(self, drawn: Mapping[str, Any]) -> dict[str, Any]:
        return {name: axis.value(drawn[name]) for name, axis in self._space.items()}

    def count(self, state: str) -> int:
        return sum(line["state"] == state for line in self.trials)

    def _ask(self, number: int, draws: Sequence[Mapping[str, int]]) -> tuple[dict[str, Any], int]:
        if number < len(draws):
            self._study.enqueue_trial(draws[number])
        self._asked[number] = self._study.ask(self._distributions)
        return self.settings(self._asked[number].params), self._seed + number

    def _replay(self, line: Line, draws: Sequence[Mapping[str, int]]) -> None:
        """Tell the study of a trial that had ended. Asking for it again brings the sampler's random state along."""
        self._ask(line["trial"], draws)
        asked, trial = self._asked.pop(line["trial"]), self._optuna.trial
        curve = {stage: value for stage, value in line.get("curve", ()) if stage < STAGES}
        if asked.params == line["drawn"]:
            for stage, value in curve.items():
                asked.report(value, stage)
            self._study.tell(asked, line.get("score"), self._state(line))
        else:  # It ran beside others. Optuna passes over a trial that failed, so the true one can stand in.
            self._study.tell(asked, state=trial.TrialState.FAIL)
            known = {"params": line["drawn"], "distributions": self._distributions, "value": line.get("score")}
            self._study.add_trial(trial.create_trial(**known, intermediate_values=curve, state=self._state(line)))
        self._told += 1

    def _outcomes(
        self, keys: Sequence[Any], choose: Callable[[Any], tuple[Mapping[str, Any], int]]
    ) -> Iterator[tuple[Any, Line]]:
        """Keep every process busy. Settings are chosen only when there is room, so they profit from all that ended."""
        waiting, pool = list(reversed(keys)), self._pool
        while waiting or pool.is_busy:
            while waiting and pool.has_room:
                key = waiting.pop()
                settings, seed = choose(key)
                try:
                    pool.start(key, self._job_for(settings, seed))
                except ConfigError as error:  # Values that work alone may not work together.
                    yield key, {"state": "failed", "error": str(error)}
            if not pool.is_busy:
                return
            for key, event in pool.listen(timeout=1.0):
                match event:  # Output is dropped, since this process has shown what a trainer says as it starts.
                    case Question(report):
                        pool.answer(key, self._should_prune(key, report))
                    case Result(outcome):
                        yield key, outcome
                    case Death(cause):
                        yield key, {"state": "failed", "error": f"Its process {cause}."}

    def _should_prune(self, key: Any, report: Interim) -> bool:
        if not (asked := self._asked.get(key)):
            return False
        asked.report(report.value, report.stage)
        self._reports.setdefault(key, []).append(report)
        return bool(asked.should_prune())

    def _state(self, line: Line) -> Any:
        """Optuna learns nothing from a trial that it knows as failed, and would try such settings again."""
        states = self._optuna.trial.TrialState
        return states.COMPLETE if line["state"] == "complete" else states.PRUNED

    def _require_success(self) -> None:
        if not self.ranked:
            last = self.trials[-1]
            message = f"All {len(self.trials)} trials failed. Trial {last['trial']} did so with: {last.get('error')}"
            raise GuardError(Finding("trials-failed", message))
