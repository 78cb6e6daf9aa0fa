"""Collect, learn, repeat."""

import copy
import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

import torch

from upswing.agents.agent import Agent
from upswing.agents.loading import as_one
from upswing.agents.options import Options
from upswing.agents.recipe import KIND, Recipe
from upswing.agents.rules import Rule, as_rule
from upswing.base.cores import usable_cores
from upswing.base.errors import ConfigError, GuardError, RunError, UpswingWarning
from upswing.base.findings import Finding
from upswing.base.progress import notice
from upswing.base.settings import checked, from_keywords, keywords_of
from upswing.engines.choice import torch_threads
from upswing.envs.compiled.batch import ADVICE, CompiledEnvs
from upswing.envs.families.atari import AsSingleGames
from upswing.envs.pool.batch import PoolEnvs
from upswing.envs.rollout import Rollout
from upswing.envs.vector import VectorEnvs
from upswing.envs.wrappers import Wrapper
from upswing.nn.network import EngineName, Network
from upswing.nn.policy import Policy
from upswing.objectives import Objective
from upswing.runs.folder import RunFolder, fresh_path
from upswing.runs.json_values import Code
from upswing.runs.lifecycle import check_new, reopen, restore
from upswing.runs.loop import Callback, Loop, Phase
from upswing.training import autotune
from upswing.training.assessment import Assessment
from upswing.training.budget import Pacer, planned
from upswing.training.rollout_view import RolloutView
from upswing.training.settings import require_one_budget
from upswing.training.setup import could_use_pool, make_recipe, make_state, require_resumable

__all__ = ["Trainer"]

CHANGING = "objective", "rollout_steps", "target_steps", "target_seconds", "aims", "open", "imitation_updates"
IMITATION_SHARE = 0.35  # The most of a budget of time.
JUDGING_SECONDS, JUDGING_SHARE = 2.0, (0.05, 0.25)  # Kept for trying the result, within these shares of the budget.
SLOW_ENV_SECONDS, SLOW_ENV_SHARE = 2.0, 0.6  # A run that spends less in its env is not worth any advice.


class Trainer:
    """Trains a policy on one env.

    `env` is a Gymnasium id, `"module:callable"`, a callable that makes a Gymnasium or PettingZoo env, a `Task`, or a
    ready vector env. `objective` and `network` change only the settings that they name: the others come from the
    task's preset, or else from the recipe. With `run_dir`, the config, the metrics and checkpoints are saved
    there. `ray_address` is the cluster for `workers`.

    With `data` it learns from recorded episodes alone: a Minari dataset, its id or its folder, or a list of dicts
    with Minari's keys. `env` may then be None, if the data has spaces. The other keywords are the flags of
    `upswing train`.
    """

    @keywords_of(Options)
    def __init__(
        self,
        env: Any,
        objective: Objective | None = None,
        network: Network | None = None,
        *,
        run_dir: str | PathLike[str] | None = None,
        progress: bool = True,
        ray_address: str | None = None,
        **options: Any,
    ) -> None:
        chosen = from_keywords(Options, options, "Trainer")
        objective = checked("objective", objective, Objective | None)
        network = checked("network", network, Network | None)
        if checked("ray_address", ray_address, str | None) and not chosen.workers:
            raise ConfigError("ray_address says where workers run, but there are none. Give workers=N, or --workers N.")
        if chosen.starts_from_rule and not isinstance(chosen.init_from, Code):
            as_rule(chosen.init_from)  # Now, and not once there is a folder.
        if run_dir is not None:  # Without one, `save` may make a folder later.
            check_new(run_dir, tensorboard=chosen.tensorboard)

        self.recipe, batch = make_recipe(env, objective, network, chosen, announce=progress)
        try:
            self._state, self._reason = make_state(env, batch, self.recipe, ray_address)
        except BaseException:
            batch.close()
            raise
        try:
            self._assessment = Assessment(env, self.recipe, self._state, announce=progress)
        except BaseException:
            self._state.source.close()
            raise
        self._rule = self.recipe.init_from if self.recipe.starts_from_rule else None
        self._progress, self._batch = progress, batch
        self._may_suggest_pool = progress and could_use_pool(env, batch, self.recipe)
        self._unrecorded: dict[str, Any] = {}  # What resuming changed. The config takes it once training goes on.
        self._loop = self._loop_in(None if run_dir is None else self._new_run(run_dir))

    @classmethod
    def resume(
        cls,
        run_dir: str | PathLike[str],
        env: Any = None,
        network: Network | None = None,
        *,
        objective: Objective | type[Objective] | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        wrappers: Sequence[Wrapper] | None = None,
        data: Any = None,
        init_from: Rule | str | None = None,
        eval_env: Any = None,
        best_by: Callable[[dict[str, float]], Any] | str | None = None,
        progress: bool = True,
        workers: int | None = None,
        ray_address: str | None = None,
        device: str | torch.device | None = None,
    ) -> Self:
        """The trainer as it was at a run's last checkpoint. Its `train()` goes on to the run's target.

        `env`, `network`, `objective`, `env_kwargs`, `wrappers`, `data`, `eval_env` and `best_by` are needed where they
        held code, and a rule as `init_from` if it has yet to be imitated. The objective's settings stay the run's own.
        `workers` and `device` replace the run's.
        """
        given: dict[str, Any] = {"workers": workers, "device": device, "env_kwargs": env_kwargs, "wrappers": wrappers}
        given |= {"eval_env": eval_env, "best_by": best_by}
        changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        with ExitStack() as on_error:
            run = on_error.enter_context(reopen(run_dir, KIND))
            recipe = dataclasses.replace(Recipe.of(run, network, objective), **changes)
            require_resumable(run, recipe, data, eval_env)
            env, arguments = recipe.env_to_use(env) if recipe.plays_env else (recipe.interface, recipe.env_kwargs)
            options: dict[str, Any] = recipe.options() | {"env_kwargs": arguments}
            if data is not None:
                options["data"] = data
            if recipe.starts_from_rule:  # Only a rule that is given here is ever imported or called.
                options["init_from"] = init_from or Code(str(recipe.init_from))
            elif init_from is not None:
                raise ConfigError("This run did not start from a rule, so leave init_from out.")
            elif run.checkpoints():
                options["init_from"] = None
            trainer = cls(env, recipe.objective, recipe.network, **options, ray_address=ray_address, progress=progress)
            on_error.callback(trainer.close)
            recipe.interface.require_fit(trainer.recipe.interface)
            restore(run, trainer._state, announce=progress)
            on_error.pop_all()  # The trainer holds the run until it has trained.
        if isinstance(env, str) and env != recipe.env:
            changes |= {"env": env, "env_kwargs": arguments}
        if data is not None:
            changes["data"] = trainer.recipe.data
        trainer.recipe = dataclasses.replace(recipe, **changes)
        trainer._unrecorded, trainer._loop = changes, trainer._loop_in(run)
        return trainer

    @property
    def policy(self) -> Policy:
        """The module that is being trained."""
        if len(names := list(self.policies)) > 1:
            raise ConfigError(f"This trainer has the policies {names}. Choose one: trainer.policies[name].")
        return self._state.learner.policy

    @property
    def policies(self) -> dict[str, Policy]:
        """Each module by its name. One that all agents share is named `shared`."""
        return {name: learner.policy for name, learner in self._state.learners.items()}

    @property
    def objective(self) -> Objective:
        """The objective in use: the settings that were named, on top of the task's preset or the recipe."""
        return self._state.learner.objective

    @property
    def rollout(self) -> RolloutView:
        """A copy of the latest rollout. In a turn-based game, only the mover is valid in each step."""
        if not self._state.has_collected:
            raise ConfigError("There is no rollout yet. Call step() or train() first.")
        return RolloutView.of(self._state.source.rollout)

    @property
    def steps(self) -> int:
        """Env steps taken in all. A team's step counts once."""
        return self._state.totals.steps

    @property
    def metrics(self) -> dict[str, float]:
        """Those of the latest update."""
        return self._state.totals.metrics

    @property
    def engine_name(self) -> str:
        return self._state.learner.engine.name

    @property
    def env_engine(self) -> Literal["compiled", "python"]:
        """What plays the envs now."""
        return "compiled" if self._state.source.is_compiled else "python"

    @property
    def findings(self) -> list[Finding]:
        """What the guards have warned about."""
        return self._state.learner.health.alerts.findings

    def train(
        self, total_steps: int | None = None, *, seconds: float | None = None, callback: Callback | None = None
    ) -> dict[str, float]:
        """Train until `total_steps` env steps have been taken in all, or for `seconds`, and return the latest metrics.

        The first budget also decides the settings that the recipe leaves open. Seconds are turned into steps, which
        the run records. With neither, the target is the last one, which a resumed run remembers. `callback` gets each
        update's metrics. Numbers that it adds to them are logged, and it stops training by returning True. Ctrl-C
        and SIGTERM wait for the update and save it.
        """
        target = checked("total_steps", total_steps, int | None, at_least=1)
        seconds = checked("seconds", seconds, float | None, above=0)
        checked("callback", callback, Callback | None)
        require_one_budget({"steps": target, "seconds": seconds})
        if not (target or seconds):
            target, seconds = self.recipe.target_steps, None if self.recipe.target_steps else self.recipe.target_seconds
        if not (target or seconds):
            raise ConfigError("This run has no budget yet. Give total_steps or seconds=, or --steps or --seconds.")
        try:
            if target and self.steps >= target:
                message = f"{self.steps:,} steps have been taken already, so train({target:,}) does nothing."
                warnings.warn(f"{message} The target counts all steps, not further ones.", UpswingWarning, stacklevel=2)
                return self.metrics
            state, pacer = self._state, None
            if seconds:
                reserve = min(max(JUDGING_SECONDS / seconds, JUDGING_SHARE[0]), JUDGING_SHARE[1])
                pacer = Pacer(seconds, reserve if state.shortlist else 0.0)
            self._imitate(target, lambda: bool(pacer and seconds and pacer.left < (1 - IMITATION_SHARE) * seconds))
            recipe = self.recipe
            self._adopt(pacer.begin(recipe, state) if pacer else planned(recipe.aimed_at(target, self.steps), state))
            if self._progress:
                notice(f"Engine: {self.engine_name} ({self._reason}). Seed: {self.recipe.seed}.")
                self._announce_env()
            title = recipe.env or "training"
            shown = "rating" if state.ladder else "return", "log_likelihood", "entropy"
            update = partial(self._update, pacer)
            phase = Phase(title, "steps", update, lambda: self.steps, self._target, shown, state.seconds)
            self._loop.run(phase, callback=callback)
            if state.shortlist and not state.shortlist.returned:  # The callback has stopped it.
                self.metrics.update(self._assessment.conclude(self.recipe, self._loop.folder))
                self._loop.save()
        finally:
            self._loop.pause()
        return self.metrics

    def step(self) -> dict[str, float]:
        """Collect one rollout, learn from it, and return the metrics."""
        self._imitate(None, lambda: False)
        if self.recipe.open:
            self._adopt(planned(self.recipe, self._state))
        return self._loop.step(self._update)

    def set_env(self, **attributes: Any) -> None:
        """Set these attributes on every training env, from the next step on. Checkpoints keep them.

        The envs that are evaluated on stay as they are made.
        """
        if self._assessment.shares_env:
            raise ConfigError(
                "Limits and a rule are tried on this same ready env, which must not change. Give eval_env."
            )
        self._state.set_attributes(attributes)
        if (recipe := autotune.discounting_again(self.recipe)) is not self.recipe:
            self._adopt(recipe)
            if self._progress:
                notice("An action may now have lasting effects, so gamma is no longer 0. To keep it so, name it.")
        self._loop.note_change()

    def agent(self) -> Agent:
        """An agent with a copy of the policy as it is now.

        After `train` with limits or a rule, it is the latest policy that was seen to keep or match them.
        """
        engine: EngineName = "torch" if self.engine_name == "torch" else "auto"
        how: dict[str, Any] = {"preparation": self.recipe.preparation, "contested": self._state.contested}
        returned, sides = self._state.shortlist and self._state.shortlist.returned, {}
        for name, learner in self._state.learners.items():
            policy = copy.deepcopy(learner.policy)
            if returned:
                policy.load_state_dict(returned["policy"])
                how["randomized"] = returned["randomized"]
            sides[name] = Agent(policy, engine, masked=learner.rollout.masked, owns_policy=True, **how)
        return as_one(self.recipe, sides)

    def save(self) -> Path:
        """Write a checkpoint, and return the run folder. A trainer that has none makes one under `runs/`."""
        run = self._loop.folder or self._new_run(fresh_path(self.recipe.env or "run"))
        self._loop.folder = run
        self._loop.save()
        self._loop.pause()
        return run.path

    def close(self) -> None:
        """Close the envs and the workers that this trainer made, and let go of its run folder."""
        try:
            self._assessment.close()
            self._state.source.close()
        finally:
            self._loop.pause()

    def _announce_env(self) -> None:
        if self.env_engine == "compiled":
            notice("Env: compiled.")
        elif isinstance(self._batch, PoolEnvs):
            notice(f"Env: python, in {self._batch.processes} processes.")
        elif isinstance(self._batch, VectorEnvs) and isinstance(self._batch.env, AsSingleGames):
            notice("Env: ale_py's vector env.")
        elif isinstance(self._batch, CompiledEnvs) and self.recipe.compile_env:
            notice(f"Env: python, because of {self._batch.obstacle}. To have it compiled, {ADVICE}")

    def _target(self) -> int:
        return self.recipe.target_steps or 0

    def _adopt(self, recipe: Recipe) -> None:
        if recipe.objective is not self.recipe.objective:
            self._state.learner.take_up(recipe.objective)
        self.recipe = recipe
        if self._loop.folder:
            config = recipe.to_json()
            self._loop.folder.update_config({key: config[key] for key in (*CHANGING, *self._unrecorded)})

    def _imitate(self, target: int | None, is_late: Callable[[], bool]) -> None:
        rule, shortlist = self._rule, self._state.shortlist
        if rule is None or not shortlist or shortlist.rule:
            return
        if isinstance(rule, Code):
            raise RunError("This run has yet to imitate its rule, which it does not keep. Give it again, as init_from.")
        with torch_threads(self.recipe.threads, self.policy):
            updates = self._assessment.imitate(as_rule(rule), self.recipe, target, self._see_first, is_late)
        self._adopt(dataclasses.replace(self.recipe, imitation_updates=updates))

    def _see_first(self, rollout: Rollout) -> None:
        values = autotune.horizons_for(rollout, explores=self.recipe.target_steps is not None)
        self._adopt(self.recipe.settled(autotune.FOR_ROLLOUT, values))

    def _update(self, pacer: Pacer | None = None) -> dict[str, float]:
        recipe, before = self.recipe, self.steps
        for learner in self._state.learners.values():
            learner.structure.require_trainable()
            if self._loop.folder:  # Now, and not when there is work to lose.
                learner.structure.require_savable()
        try:
            with torch_threads(recipe.threads, self._state.learner.policy):
                metrics = self._state.update(recipe.progress(before), self._see_first if recipe.open else None)
        except GuardError as error:
            raise GuardError(self._with_outcome(error.finding)) from None
        if self._progress and recipe.chosen and self._state.updates == 1:
            notice(f"Recipe: {autotune.describe(self.recipe)}.")
        if pacer and (paced := pacer.follow(self.recipe, self._state)) is not self.recipe:
            self._adopt(paced)
        if self._may_suggest_pool:
            self._suggest_pool(self._state.seconds())
        metrics |= self._assessment.after_update(self.recipe, before, self.agent, self._loop.folder)
        return metrics

    def _suggest_pool(self, seconds: Mapping[str, float]) -> None:
        in_env = seconds.get("env", 0)
        share = in_env / sum(seconds.values())
        if in_env > SLOW_ENV_SECONDS and share > SLOW_ENV_SHARE:
            self._may_suggest_pool = False
            notice(
                f"The env takes {share:.0%} of the time, on one of {usable_cores()} cores. With --vector pool, or "
                "vector='pool', it runs on all of them and gives the same result."
            )

    def _with_outcome(self, finding: Finding) -> Finding:
        outcome = "The weights are as they were before this update"
        if self._loop.folder and (saved := self._loop.folder.checkpoints()):
            outcome += f"; the last good checkpoint is {saved[0]}"
        return dataclasses.replace(finding, message=f"{finding.message} {outcome}.")

    def _new_run(self, path: str | PathLike[str]) -> RunFolder:
        return RunFolder.create(path, KIND, self.recipe.to_json())

    def _loop_in(self, run: RunFolder | None) -> Loop:
        recipe = self.recipe
        return Loop(
            self._state,
            run,
            progress=self._progress,
            save_every=recipe.save_every,
            resume_hint=recipe.resume_command(run) if run else None,
        )
