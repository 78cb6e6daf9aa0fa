"""Collect, learn, repeat."""

import copy
import dataclasses
import secrets
import time
import warnings
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from upswing.agents.agent import Agent
from upswing.agents.evaluation import evaluate
from upswing.base.errors import ConfigError, GuardError, RunError, UpswingWarning
from upswing.base.findings import Finding
from upswing.base.progress import Progress, notice
from upswing.config.fields import checked
from upswing.config.network import EngineName, Network
from upswing.config.objectives import Objective
from upswing.data.rollout import Rollout
from upswing.engines.choice import make_engine, usable_device
from upswing.engines.threads import thread_count, torch_threads
from upswing.envs.making import VectorName, is_ready
from upswing.nn.policy import Policy
from upswing.objectives.learner import Learner
from upswing.runs.board import require_tensorboard
from upswing.runs.folder import RunFolder, fresh_path, require_unused
from upswing.runs.plots import draw_run
from upswing.runs.recipe import Recipe
from upswing.runs.signals import HeldSignals
from upswing.sources.ray.workers import Workers
from upswing.training.guards import Health
from upswing.training.normalisers import Normalisers
from upswing.training.presets import preset_for
from upswing.training.recorder import Recorder
from upswing.training.setup import make_collector, open_envs
from upswing.training.snapshot import Snapshot
from upswing.training.tally import Tally
from upswing.training.update import update

__all__ = ["Trainer"]

Callback = Callable[[dict[str, float]], object]


class Trainer:
    """Trains one policy on one env.

    `env` is a Gymnasium id, `"module:callable"`, a callable that makes a Gymnasium or PettingZoo parallel env, a
    `Task`, or a ready vector env. What is left as None comes from the task's preset, or else the library's
    defaults. With `run_dir`, the config, the metrics and checkpoints are saved there.

    `workers` share the `num_envs` out among Ray actors, and `vector="async"` gives each env a subprocess.
    `init_from` is a run whose policy to start from. `save_every` is in seconds. Every `eval_every` steps,
    `eval_episodes` greedy episodes are played, and the best policy so far is kept as the checkpoint `best`.
    """

    def __init__(
        self,
        env: Any,
        objective: Objective | None = None,
        network: Network | None = None,
        *,
        env_kwargs: Mapping[str, Any] | None = None,
        num_envs: int | None = None,
        rollout_steps: int | None = None,
        seed: int | None = None,
        engine: EngineName = "auto",
        device: str | torch.device = "cpu",
        threads: int | None = None,
        workers: int = 0,
        run_dir: str | PathLike[str] | None = None,
        progress: bool = True,
        max_agents: int | None = None,
        ray_address: str | None = None,
        vector: VectorName = "sync",
        init_from: str | PathLike[str] | None = None,
        save_every: float | None = None,
        eval_every: int | None = None,
        eval_episodes: int = Recipe.eval_episodes,
        tensorboard: bool = False,
    ) -> None:
        preset, origin = preset_for(env), None if init_from is None else RunFolder.open(init_from, "agent")
        objective = checked("objective", objective, Objective | None) or preset.objective
        network = checked("network", network, Network | None)
        network = network or (Recipe.of(origin).network if origin else preset.network)
        rollout_steps = checked("rollout_steps", rollout_steps, int | None, at_least=1)
        options: dict[str, Any] = {
            "env_kwargs": dict(checked("env_kwargs", env_kwargs, Mapping | None) or {}),
            "max_agents": checked("max_agents", max_agents, int | None, at_least=1),
            "workers": checked("workers", workers, int, at_least=0),
            "vector": checked("vector", vector, VectorName),
            "rollout_steps": rollout_steps or preset.rollout_steps_for(objective),
            "seed": secrets.randbelow(2**31) if seed is None else checked("seed", seed, int, at_least=0, below=2**63),
            "engine": checked("engine", engine, EngineName),
            "device": str(usable_device(device)),
            "threads": checked("threads", threads, int | None, at_least=1),
            "init_from": origin and str(origin.path),
            "save_every": checked("save_every", save_every, float | None, at_least=0),
            "eval_every": checked("eval_every", eval_every, int | None, at_least=1),
            "eval_episodes": checked("eval_episodes", eval_episodes, int, at_least=1),
            "tensorboard": checked("tensorboard", tensorboard, bool),
        }
        if checked("ray_address", ray_address, str | None) and not workers:
            raise ConfigError("ray_address says where workers run, but there are none. Give workers=N, or --workers N.")
        if eval_every and is_ready(env):
            raise ConfigError("eval_every needs envs of its own. Give the env's id or a callable, not a ready env.")
        if tensorboard:
            require_tensorboard()
        if run_dir is not None:
            require_unused(run_dir)

        batch, num_envs = open_envs(env, num_envs, preset.num_envs, options)
        name = env if isinstance(env, str) else None
        self.recipe = recipe = Recipe(
            name, interface=batch.interface, objective=objective, network=network, num_envs=num_envs, **options
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(recipe.seed)
            self.policy = Policy(batch.interface, network).to(device)
        threads = thread_count(threads, self.policy)
        self._engine, self._reason = make_engine(self.policy, engine, objective.max_grad_norm, threads)
        rng = np.random.default_rng(recipe.seed)
        self._learner = Learner(self._engine, objective, rng)
        self._normalisers = Normalisers(self.policy, objective.gamma, num_envs)
        self._health, self._tally = Health(), Tally()
        self._snapshot = Snapshot(self._learner, self._normalisers, self._health, self._tally)
        if origin:
            self._snapshot.start_from(origin, recipe)
        self._collector = make_collector(env, batch, recipe, self._engine, int(rng.integers(2**31)), ray_address)

        self._env, self._progress, self._learning_seconds = env, progress, 0.0
        self._midway = False  # Whether an update was begun and not finished.
        self._recorder = None if run_dir is None else self._new_run(run_dir)

    @classmethod
    def resume(
        cls,
        run_dir: str | PathLike[str],
        env: Any = None,
        network: Network | None = None,
        *,
        progress: bool = True,
        workers: int | None = None,
        ray_address: str | None = None,
        device: str | torch.device | None = None,
    ) -> Self:
        """The trainer as it was at a run's last checkpoint. Its `train()` goes on to the run's target.

        `env` and `network` are needed where they held code. `workers` and `device` replace the run's own.
        """
        run = RunFolder.open(run_dir, "agent")
        run.claim()
        try:
            recipe = Recipe.of(run, network)
            env, env_kwargs = recipe.env_to_use(env)
            state = run.load() if run.checkpoints() else None
            changes: dict[str, Any] = {"env_kwargs": env_kwargs, "workers": workers, "device": device}
            options = recipe.options() | {name: value for name, value in changes.items() if value is not None}
            if options["workers"] and recipe.num_envs % checked("workers", options["workers"], int, at_least=0):
                raise ConfigError(f"workers must divide the run's {recipe.num_envs} envs, and {workers} does not.")
            options["init_from"] = None if state else recipe.init_from
            trainer = cls(env, **options, ray_address=ray_address, progress=progress)
            recipe.interface.require_fit(trainer.recipe.interface)
            if state:
                trainer._snapshot.restore(state, trainer._collector, run)
            else:
                notice(f"{run.path} stopped before its first checkpoint, so it starts again from step 0.")
        except BaseException:
            run.release()
            raise
        kept: dict[str, Any] = {"target_steps": recipe.target_steps, "init_from": recipe.init_from}
        trainer.recipe = dataclasses.replace(trainer.recipe, **kept)
        trainer._recorder = Recorder(run, trainer.recipe, trainer._tally)
        return trainer

    @property
    def steps(self) -> int:
        """Env steps taken in all. A team's step counts once."""
        return self._tally.steps

    @property
    def metrics(self) -> dict[str, float]:
        """Those of the latest update."""
        return self._tally.metrics

    @property
    def engine_name(self) -> str:
        return self._engine.name

    @property
    def findings(self) -> list[Finding]:
        """What the guards have warned about."""
        return self._health.alerts.findings

    def train(self, total_steps: int | None = None, *, callback: Callback | None = None) -> dict[str, float]:
        """Train until `total_steps` env steps have been taken in all, and return the latest metrics.

        Without `total_steps` the target is the last one given, which a resumed run remembers. `callback` gets each
        update's metrics, and stops training by returning True. Ctrl-C and SIGTERM wait for the update and save it.
        """
        target = self.recipe.target_steps if total_steps is None else total_steps
        if target is None:
            raise ConfigError("This run has no step target yet. Give one: train(total_steps), or --steps.")
        target = checked("total_steps", target, int, at_least=1)
        checked("callback", callback, Callback | None)
        try:
            if self.steps < target:
                self._train(target, callback)
            else:
                message = f"{self.steps:,} steps have been taken already, so train({target:,}) does nothing."
                warnings.warn(f"{message} The target counts all steps, not further ones.", UpswingWarning, stacklevel=2)
        finally:
            if self._recorder:
                self._recorder.pause()
        return self.metrics

    def step(self) -> dict[str, float]:
        """Collect one rollout, learn from it, and return the metrics."""
        recorder, objective = self._recorder, self.recipe.objective
        if recorder:
            recorder.begin()
        began, self._midway = time.perf_counter(), True
        done = min(1.0, self.steps / objective.anneal_steps) if objective.anneal_steps else 0.0
        self._learner.lr = objective.lr * (1 - done * (1 - objective.anneal_to))
        try:
            with torch_threads(self.recipe.threads, self.policy):
                rollout = self._collector.collect(done)
                collected = time.perf_counter()
                update(rollout, self._learner, self._normalisers, self._health, earlier=self._tally.updates)
        except GuardError as error:
            raise GuardError(self._with_outcome(error.finding)) from None

        self._learning_seconds += time.perf_counter() - collected
        self._measure(rollout, time.perf_counter() - began)
        self._midway = False
        if recorder:
            recorder.log()
            if recorder.is_due:
                recorder.save(self._state)
        return self.metrics

    def agent(self) -> Agent:
        """An agent with a copy of the policy as it is now."""
        engine: EngineName = "torch" if self.engine_name == "torch" else "auto"
        return Agent(copy.deepcopy(self.policy), engine, masked=self._collector.rollout.masked)

    def save(self) -> Path:
        """Write a checkpoint, and return the run folder. A trainer that has none makes one under `runs/`."""
        self._recorder = self._recorder or self._new_run(fresh_path(self.recipe.env or "run"))
        self._recorder.save(self._state)
        self._recorder.pause()
        return self._recorder.run.path

    def close(self) -> None:
        """Close the envs and the workers that this trainer made, and let go of its run folder."""
        try:
            self._collector.close()
        finally:
            if self._recorder:
                self._recorder.close()

    def _train(self, target: int, callback: Callback | None) -> None:
        objective = self.recipe.objective
        objective = dataclasses.replace(objective, anneal_steps=objective.anneal_steps or target)
        self.recipe = dataclasses.replace(self.recipe, objective=objective, target_steps=target)
        if self._recorder:
            self._recorder.run.update_config(self.recipe.to_json())
        if self._progress:
            notice(f"Engine: {self.engine_name} ({self._reason}). Seed: {self.recipe.seed}.")

        with HeldSignals() as signals:
            try:
                self._loop(target, callback, signals)
            except RunError:
                raise  # The folder cannot be written.
            except GuardError:
                self._draw()  # But save nothing: the last checkpoint is a better place to go on from.
                raise
            except BaseException:
                self._save_progress()
                raise
            self._save_progress()
            if self._recorder and signals.received:
                notice(f"Saved at step {self.steps:,}. To go on: {self.recipe.resume_command(self._recorder.run)}")
        self._draw()

    def _loop(self, target: int, callback: Callback | None, signals: HeldSignals) -> None:
        title = self.recipe.env or "training"
        with Progress(title, target, unit="steps", start=self.steps, enabled=self._progress) as progress:
            while self.steps < target and not signals.received:
                metrics = self.step()
                headline: dict[str, float] = {name: metrics[name] for name in ("return", "entropy") if name in metrics}
                progress.update(self.steps, headline, self._collector.seconds | {"learn": self._learning_seconds})
                if callback and callback(dict(metrics)):
                    return

    def _measure(self, rollout: Rollout, seconds: float) -> None:
        steps, every = int(np.count_nonzero(rollout.stepped)), self.recipe.eval_every
        metrics = self._tally.add(steps, self._collector.episodes, seconds)
        metrics |= {"lr": self._learner.lr} | self._learner.metrics
        if isinstance(self._collector, Workers):
            metrics |= self._collector.metrics
        if steps:
            log_std = self.policy.action_head.log_std
            self._health.see(rollout, metrics, None if log_std is None else log_std.detach().max().exp().item())
        if every and self.steps // every > (self.steps - steps) // every:
            metrics["eval_return"] = self._evaluate()

    def _evaluate(self) -> float:
        """Always on the same episodes, so that scores compare. Training's random streams are untouched."""
        recipe = self.recipe
        how: dict[str, Any] = {"episodes": recipe.eval_episodes, "seed": recipe.seed, "env_kwargs": recipe.env_kwargs}
        score = evaluate(self.agent(), self._env, **how).mean
        if self._recorder:
            self._recorder.save_if_best(score, self._snapshot.of_policy(self._collector))
        return score

    def _with_outcome(self, finding: Finding) -> Finding:
        outcome = "The weights are as they were before this update"
        if self._recorder and (saved := self._recorder.run.checkpoints()):
            outcome += f"; the last good checkpoint is {saved[0]}"
        return dataclasses.replace(finding, message=f"{finding.message} {outcome}.")

    def _new_run(self, path: str | PathLike[str]) -> Recorder:
        return Recorder(RunFolder.create(path, "agent", self.recipe.to_json()), self.recipe, self._tally)

    def _save_progress(self) -> None:
        # Where resuming is exact, an older checkpoint is worth more than one from the middle of an update.
        if self._recorder and self._recorder.is_behind and not (self._midway and self._collector.is_exact):
            self._recorder.save(self._state)

    def _draw(self) -> None:
        if self._recorder:
            draw_run(self._recorder.run)

    def _state(self) -> dict[str, Any]:
        return self._snapshot.take(self._collector, with_envs=not self._midway)
