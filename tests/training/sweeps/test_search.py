"""The search itself, with a pool that looks each outcome up in place of training."""

import statistics

import pytest

import upswing as up
from upswing.base.processes import Death, Question, Result
from upswing.objectives import OBJECTIVES
from upswing.runs.folder import RunFolder
from upswing.training.sweeps.search import Search
from upswing.training.sweeps.space import read_axis, stock_space
from upswing.training.sweeps.trial import Interim

SPACE = {"x": read_axis("x", {"low": 0, "high": 1}, whole=False)}


class Lookup:
    """A pool of one. `score(x, seed)` is a trial's return at every stage, or None if it fails."""

    def __init__(self, score):
        self.score, self.job, self.started = score, None, []

    has_room = property(lambda self: self.job is None)
    is_busy = property(lambda self: self.job is not None)

    def start(self, key, job):
        settings, seed = job
        self.job, self.value, self.stage, self.stops = key, self.score(settings.get("x"), seed), 0, False
        self.started.append(key)

    def answer(self, key, stops):
        self.stops = stops

    def listen(self, timeout):
        key, curve = self.job, [(stage + 1, self.value) for stage in range(self.stage)]
        if self.value is not None and not self.stops and self.stage < 5:
            self.stage += 1
            return [(key, Question(Interim(self.stage, self.value)))]
        self.job, complete = None, {"state": "complete", "score": self.value, "pace": 0}
        outcome = {"state": "pruned"} if self.stops else complete
        return [
            (key, Result({"state": "failed", "error": "NaN"} if self.value is None else outcome | {"curve": curve}))
        ]


@pytest.fixture
def search(tmp_path):
    run = RunFolder.create(tmp_path, "sweep", {"seed": 0})
    yield lambda pool, prune=True, space=SPACE: Search(run, space, lambda *job: job, pool, prune=prune, progress=False)
    run.release()


@pytest.mark.parametrize("prune", [True, False])
def test_it_closes_in_on_the_peak_and_keeps_away_from_failures(search, prune):
    made = search(Lookup(lambda x, seed: None if x > 0.6 else -abs(x - 0.3)), prune)
    made.search(60)
    assert made.ranked[0]["settings"]["x"] == pytest.approx(0.3, abs=0.01)
    assert made.count("failed") > 0 and (made.count("pruned") > 10 if prune else not made.count("pruned"))
    assert sum(line["state"] == "failed" for line in made.trials[20:]) < 8  # Drawing at random would give 16.


def test_a_few_choices_are_each_tried(search):
    space = {"x": read_axis("x", [1, 2, 3], whole=True), "y": read_axis("y", ["a", "b"], whole=False)}
    made = search(Lookup(lambda x, seed: x), space=space)
    made.search(6)
    assert len({tuple(line["settings"].values()) for line in made.trials}) == 6


def test_fresh_seeds_unseat_a_lucky_trial(search):
    made = search(Lookup(lambda x, seed: 9 if seed == 2 else x or 0), prune=False)
    made.search(12)
    best, *others = made.confirm(3, 2)
    assert made.ranked[0]["trial"] == 2 != best.trial
    assert best.scores == [max(line["settings"]["x"] for line in made.trials)] * 2
    assert {2, None} <= {each.trial for each in others}


def test_going_on_repeats_nothing_that_ended(search):
    def score(x, seed):
        return x or 0

    first = search(Lookup(score))
    first.search(9)
    second = search(pool := Lookup(score))
    second.search(12)
    finalists = second.confirm(2, 2)
    assert pool.started[:3] == [9, 10, 11] and len(pool.started) == 3 + 3 * 2
    assert second.trials[9]["drawn"] != first.trials[0]["drawn"]
    assert search(pool := Lookup(score)).confirm(2, 2) == finalists and not pool.started


def test_trials_that_all_fail_alike_stop_the_sweep(search):
    with pytest.raises(up.UpswingError, match=r"All 8 trials failed.*NaN"):
        search(Lookup(lambda x, seed: None)).search(100)


@pytest.mark.parametrize("kind", OBJECTIVES.values())
def test_each_stock_space_holds_only_values_that_its_objective_takes(kind):
    space = stock_space(kind())
    for name in space.keys() - {"rollout_steps"}:
        for value in read_axis(name, space[name], whole=False).examples:
            assert getattr(kind(**{name: value}), name) == value
    assert stock_space(type("Own", (kind,), {})()) == space


class Dying(Lookup):
    """Its process is lost after three reports if x is near the peak, and the sweep itself at the trial `killed_at`."""

    def __init__(self, killed_at=None):
        super().__init__(lambda x, seed: 0 if x is None else (seed % 7) / 20 - abs(x - 0.3))
        self.killed_at = killed_at

    def listen(self, timeout):
        if self.job == self.killed_at and self.stage == 2:
            raise KeyboardInterrupt
        if self.stage == 3 and 0.1 < self.value < 0.2:
            key, self.job = self.job, None
            return [(key, Death("died"))]
        return super().listen(timeout)


@pytest.mark.parametrize("kills", [[3], [14], [0, 9, 10, 21]])
@pytest.mark.parametrize("choices", [None, [0.1, 0.2, 0.3, 0.4, 0.5]])
def test_a_killed_search_ends_as_an_unbroken_one(search, tmp_path_factory, kills, choices):
    space = {"x": read_axis("x", choices, whole=False)} if choices else SPACE
    run = RunFolder.create(tmp_path_factory.mktemp("whole"), "sweep", {"seed": 0})
    whole = Search(run, space, lambda *job: job, Dying(), prune=True, progress=False)
    whole.search(24)
    for trial in kills:
        with pytest.raises(KeyboardInterrupt):
            search(Dying(trial), space=space).search(24)
    resumed = search(Dying(), space=space)
    resumed.search(24)
    assert search(None).trials == run.metrics()
    assert resumed.confirm(2, 2) == whole.confirm(2, 2)
    assert whole.count("failed") and whole.count("pruned")


@pytest.mark.parametrize("peak", [0.1, 0.9])
def test_trials_that_ran_side_by_side_still_guide_the_search(search, tmp_path, peak):
    run = RunFolder.open(tmp_path)
    for number in range(40):
        x = number / 40
        run.log({"trial": number, "state": "complete", "score": -abs(x - peak), "pace": 0, "drawn": {"x": x}})
    made = Search(run, SPACE, lambda *job: job, Lookup(lambda x, seed: -abs(x - peak)), prune=False, progress=False)
    made.search(45)
    assert statistics.median(line["drawn"]["x"] for line in made.trials[40:]) == pytest.approx(peak, abs=0.1)
