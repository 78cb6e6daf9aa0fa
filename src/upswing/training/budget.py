"""From a budget of steps or of time to a run's target, and to the settings that the recipe has left open for it."""

import dataclasses
import time

from upswing.agents.recipe import Recipe
from upswing.agents.sources.collector import Collector
from upswing.training import autotune
from upswing.training.state import TrainState

TRIAL_SHARE, LONGEST_TRIAL = 0.01, 0.05  # The env is timed for this share of a budget, or at most these seconds.
SLACK, LEAST_SLACK = 0.1, 0.005  # How far the end may miss: as a share of the time left, and of the whole budget.
SMOOTHING = 0.05  # The pace is that of about this share of the budget.


def planned(recipe: Recipe, state: TrainState, epochs: int | None = None) -> Recipe:
    """With the settings that follow from its target. If that changes the rollout's length, `state` takes it up."""
    if not set(recipe.open) & set(autotune.FOR_BUDGET):
        return recipe
    rollout, steps = state.source.rollout, recipe.target_steps or autotune.USUAL_STEPS
    can_change = "rollout_steps" in recipe.open and isinstance(state.source, Collector)
    length = None if can_change else recipe.rollout_steps
    epochs = autotune.EPOCHS[0] if autotune.is_brisk(recipe) else epochs or autotune.epochs_for(steps)
    values = autotune.shape_for(steps, epochs, rollout, length)
    values["lr"] = autotune.lr_for(steps, recipe.settled(values, values))
    if recipe.target_steps:
        values |= autotune.exploration_for(recipe, rollout.actions)
    recipe = recipe.settled(autotune.FOR_BUDGET, values)
    if recipe.rollout_steps != rollout.steps:
        state.begin_again(recipe.rollout_steps)
    return recipe


class Pacer:
    """Turns seconds into a target of steps, and corrects it as training shows its pace. Its clock starts at once."""

    def __init__(self, seconds: float, reserve: float = 0.0) -> None:
        """This share of the time is left in `reserve`, for after the last update."""
        self._seconds, self._began = seconds, time.perf_counter() - reserve * seconds
        self._last: tuple[int, float] | None = None
        self._steps = self._time = 0.0  # Sums that fade, whose ratio is the pace.

    @property
    def left(self) -> float:
        return self._seconds - (time.perf_counter() - self._began)

    def begin(self, recipe: Recipe, state: TrainState) -> Recipe:
        """Planned for a first target. The env is timed for it only where the batch's shape depends on that."""
        totals, learner, epochs = state.totals, state.learner, None
        if totals.updates > 1:
            steps = max(1, int(self._seconds * totals.steps / totals.seconds))
        else:
            is_timed = "epochs" in recipe.open or "rollout_steps" in recipe.open
            step_seconds = self._time_env(state) if is_timed and isinstance(state.source, Collector) else 0.0
            size, engine = learner.policy.uses, learner.engine.name
            steps, epochs = autotune.within(max(self.left, 0), step_seconds, size, state.source.rollout, engine)
        recipe = recipe.aimed_at(totals.steps + steps, totals.steps)
        return planned(dataclasses.replace(recipe, target_seconds=self._seconds), state, epochs)

    def follow(self, recipe: Recipe, state: TrainState) -> Recipe:
        """Call it after each update. It gives the same recipe for as long as that ends near enough on time."""
        assert recipe.target_steps
        steps, in_env = state.totals.steps, state.source.seconds.get("env", 0) / state.updates
        target = self._target(steps, recipe.target_steps, in_env)
        return recipe if target == recipe.target_steps else recipe.aimed_at(target, steps, goes_back=False)

    def _target(self, steps: int, present: int, in_env: float) -> int:
        left, last = self.left, self._last
        self._last = steps, left
        if last is None:  # The first update pays for compiling, so only its time in the env says anything.
            return steps if left <= in_env / 2 else max(present, steps + 1)
        took = last[1] - left
        kept = max(0.0, 1 - took / (SMOOTHING * self._seconds))
        self._steps, self._time = kept * self._steps + steps - last[0], kept * self._time + took
        if left <= took / 2:
            return steps
        pace = self._steps / self._time
        slack = pace * max(SLACK * left, LEAST_SLACK * self._seconds)
        is_near = present > steps and abs(present - steps - pace * left) <= slack
        return present if is_near else steps + max(1, round(pace * left))

    def _time_env(self, state: TrainState) -> float:
        """Seconds for each step. A compiled env takes next to none. Any other is played for a moment, and reset."""
        if state.source.is_compiled:
            return autotune.COMPILED_STEP_SECONDS
        length, limit = state.source.rollout.steps, min(TRIAL_SHARE * self._seconds, LONGEST_TRIAL)
        state.begin_again(1)
        try:
            steps = state.source.collect().ended.size  # This one compiles the policy.
            began = time.perf_counter() - state.source.seconds["env"]
            while time.perf_counter() - began < limit:
                steps += state.source.collect().ended.size
            return state.source.seconds["env"] / steps
        finally:
            state.begin_again(length)
