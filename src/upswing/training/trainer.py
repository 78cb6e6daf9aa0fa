"""Collect, learn, repeat."""

import copy
import dataclasses
import secrets
import time
import warnings
from collections import deque
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from upswing.agent import Agent, load_weights
from upswing.base.errors import ConfigError, GuardError, UpswingWarning
from upswing.base.findings import Finding
from upswing.base.progress import Progress, notice
from upswing.collection.collector import Collector, Episode, mean_info
from upswing.config.fields import checked
from upswing.config.network import EngineName, Network
from upswing.config.objectives import AWR, IMPALA, PPO, Objective, Reinforce
from upswing.config.presets import preset_for
from upswing.engines.choice import make_engine, usable_device
from upswing.engines.threads import torch_threads
from upswing.envs.compiled import CompiledBatch
from upswing.envs.sources import make_batch
from upswing.nn.policy import Policy
from upswing.objectives import awr, impala, ppo, reinforce
from upswing.objectives.learner import Learner
from upswing.objectives.replay import Replay
from upswing.rollout import Rollout
from upswing.runs.folder import RunFolder, fresh_path, require_unused
from upswing.runs.recipe import Recipe
from upswing.training.guards import Health, all_or_nothing, check_rescoring, policy_shift
from upswing.training.normalisers import Normalisers

__all__ = ["Trainer"]

RECENT_EPISODES = 100


class Trainer:
    """Trains one policy on one env.

    `env` is a Gymnasium id, `"module:callable"`, a callable that makes a Gymnasium or PettingZoo parallel env, a
    `Task`, or a ready vector env. What is left as None comes from the task's preset, or else the library's
    defaults. With `run_dir`, the config, the metrics and checkpoints are saved there.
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
    ) -> None:
        preset = preset_for(env)
        objective = checked("objective", objective, Objective | None) or preset.objective
        network = checked("network", network, Network | None) or preset.network
        num_envs = checked("num_envs", num_envs, int | None, at_least=1)
        rollout_steps = checked("rollout_steps", rollout_steps, int | None, at_least=1)
        max_agents = checked("max_agents", max_agents, int | None, at_least=1)
        self._threads = checked("threads", threads, int | None, at_least=1)
        rollout_steps = rollout_steps or preset.rollout_steps_for(objective)
        seed = secrets.randbelow(2**31) if seed is None else checked("seed", seed, int, at_least=0, below=2**63)
        engine, device = checked("engine", engine, EngineName), usable_device(device)
        env_kwargs = dict(checked("env_kwargs", env_kwargs, Mapping | None) or {})
        checked("workers", workers, int, at_least=0, at_most=0)
        if run_dir is not None:
            require_unused(run_dir)

        batch = make_batch(env, env_kwargs, num_envs or preset.num_envs, max_agents=max_agents)
        if num_envs not in (None, batch.size):
            raise ConfigError(f"num_envs is {num_envs}, but the env given holds {batch.size}. Leave num_envs out.")
        name = env if isinstance(env, str) else None
        self.recipe = Recipe(
            name,
            env_kwargs,
            max_agents,
            batch.interface,
            objective,
            network,
            batch.size,
            rollout_steps,
            seed,
            engine,
            str(device),
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.policy = Policy(batch.interface, network).to(device)
        self._engine, self._reason = make_engine(self.policy, engine, objective.max_grad_norm)
        rng = np.random.default_rng(seed)
        self._collector = Collector(batch, self._engine, rollout_steps, int(rng.integers(2**31)))
        self._learner = Learner(self._engine, objective, rng)
        self._normalisers = Normalisers(self.policy, objective.gamma, batch.size)
        self._health = Health()

        self.steps = self._updates = self._episodes = 0
        self._seconds = self._learning_seconds = 0.0
        self._recent: deque[Episode] = deque(maxlen=RECENT_EPISODES)
        self._metrics: dict[str, float] = {}
        self._progress = progress
        self._run = None if run_dir is None else RunFolder.create(run_dir, "agent", self.recipe.to_json())

    @classmethod
    def resume(
        cls,
        run_dir: str | PathLike[str],
        env: Any = None,
        network: Network | None = None,
        *,
        progress: bool = True,
    ) -> Self:
        """The trainer as it was at a run's last checkpoint. `env` and `network` are needed where they held code."""
        run = RunFolder.open(run_dir, "agent")
        recipe = Recipe.of(run, network)
        env, env_kwargs = recipe.env_to_use(env)
        names = "num_envs", "rollout_steps", "seed", "engine", "device", "max_agents"
        options = {name: getattr(recipe, name) for name in names}
        trainer = cls(env, recipe.objective, recipe.network, env_kwargs=env_kwargs, progress=progress, **options)
        recipe.interface.require_fit(trainer.recipe.interface)
        trainer.recipe, trainer._run = recipe, run
        trainer._load_state(run)
        return trainer

    @property
    def engine_name(self) -> str:
        return self._engine.name

    @property
    def findings(self) -> list[Finding]:
        """What the guards have warned about."""
        return self._health.alerts.findings

    def train(self, total_steps: int) -> dict[str, float]:
        """Train until `total_steps` env steps have been taken in all, and return the latest metrics."""
        total_steps = checked("total_steps", total_steps, int, at_least=1)
        if self.steps >= total_steps:
            message = f"{self.steps:,} steps have been taken already, so train({total_steps:,}) does nothing."
            warnings.warn(f"{message} The target counts all steps, not further ones.", UpswingWarning, stacklevel=2)
            return self._metrics
        objective = self.recipe.objective
        objective = dataclasses.replace(objective, anneal_steps=objective.anneal_steps or total_steps)
        self.recipe = dataclasses.replace(self.recipe, objective=objective, target_steps=total_steps)
        if self._run:
            self._run.update_config(self.recipe.to_json())
        if self._progress:
            notice(f"Engine: {self.engine_name} ({self._reason}). Seed: {self.recipe.seed}.")

        title = self.recipe.env or "training"
        with Progress(title, total_steps, unit="steps", start=self.steps, enabled=self._progress) as progress:
            while self.steps < total_steps:
                metrics = self.step()
                headline: dict[str, float] = {name: metrics[name] for name in ("return", "entropy") if name in metrics}
                progress.update(self.steps, headline, self._collector.seconds | {"learn": self._learning_seconds})
        if self._run:
            self.save()
        return self._metrics

    def step(self) -> dict[str, float]:
        """Collect one rollout, learn from it, and return the metrics."""
        began, objective, batch = time.perf_counter(), self.recipe.objective, self._collector.batch
        done = min(1.0, self.steps / objective.anneal_steps) if objective.anneal_steps else 0.0
        self._learner.lr = objective.lr * (1 - done * (1 - objective.anneal_to))
        if isinstance(batch, CompiledBatch):
            batch.set_progress(done)
        try:
            with torch_threads(self._threads, self.policy):
                rollout = self._collector.collect()
                collected = time.perf_counter()
                self._learn(rollout)
        except GuardError as error:
            raise GuardError(self._with_outcome(error.finding)) from None

        self._learning_seconds += time.perf_counter() - collected
        self._report(rollout, time.perf_counter() - began)
        return self._metrics

    def agent(self) -> Agent:
        """An agent with a copy of the policy as it is now."""
        return Agent(copy.deepcopy(self.policy), "torch" if self.engine_name == "torch" else "auto")

    def save(self) -> Path:
        """Write a checkpoint, and return the run folder. A trainer that has none makes one under `runs/`."""
        if self._run is None:
            self._run = RunFolder.create(fresh_path(self.recipe.env or "run"), "agent", self.recipe.to_json())
        self._run.save(self._state())
        return self._run.path

    def close(self) -> None:
        """Close the envs that this trainer made."""
        self._collector.batch.close()

    def _learn(self, rollout: Rollout) -> None:
        objective, learner = self.recipe.objective, self._learner
        if not rollout.counted.any():
            return
        if self._updates == 0:
            check_rescoring(self._engine, rollout)
        if objective.normalize_returns:
            self._normalisers.see_rewards(rollout)
        learner.metrics = {}
        with all_or_nothing(self._engine):
            try:
                match objective:
                    case PPO():
                        ppo.update(objective, learner, rollout)
                    case IMPALA():
                        impala.update(objective, learner, rollout)
                    case AWR():
                        awr.update(objective, learner, rollout)
                    case Reinforce():
                        reinforce.update(objective, learner, rollout)
            finally:
                # It takes a pass over the rollout, so after the first few updates it is measured only now and then.
                if learner.metrics.get("grad_norm") and (self._updates < 2 or self._updates % 32 == 0):
                    self._health.see_shift(policy_shift(self._engine, rollout), learner.lr)
        if self.policy.network.normalize_observations:
            self._normalisers.see_observations(rollout)

    def _report(self, rollout: Rollout, seconds: float) -> None:
        steps, ended = int(np.count_nonzero(rollout.stepped)), self._collector.episodes
        self.steps, self._updates, self._episodes = (
            self.steps + steps,
            self._updates + 1,
            self._episodes + len(ended),
        )
        self._seconds += seconds
        self._recent.extend(ended)
        metrics: dict[str, float] = {
            "steps": self.steps,
            "updates": self._updates,
            "episodes": self._episodes,
        }
        metrics |= {"seconds": self._seconds, "steps_per_second": steps / seconds}
        if recent := ended if len(ended) > RECENT_EPISODES else self._recent:
            metrics["return"] = sum([episode.total for episode in recent]) / len(recent)
            metrics["episode_length"] = sum([episode.length for episode in recent]) / len(recent)
            metrics |= {f"info/{name}": mean for name, mean in mean_info(recent).items()}
        self._metrics = metrics | {"lr": self._learner.lr} | self._learner.metrics
        if steps:
            log_std = self.policy.action_head.log_std
            self._health.see(rollout, self._metrics, None if log_std is None else log_std.detach().max().exp().item())
        if self._run:
            self._run.log(self._metrics)

    def _with_outcome(self, finding: Finding) -> Finding:
        outcome = "The weights are as they were before this update"
        if self._run and (saved := self._run.checkpoints()):
            outcome += f"; the last good checkpoint is {saved[0]}"
        return dataclasses.replace(finding, message=f"{finding.message} {outcome}.")

    def _state(self) -> dict[str, Any]:
        replay = self._learner.replay
        return {
            "policy": self.policy.state_dict(),
            "optimizer": self._engine.state(),
            "normalisers": self._normalisers.state(),
            "collector": self._collector.state(),
            "replay": replay and replay.state(),
            "rng": self._learner.rng.bit_generator.state,
            "counts": [self.steps, self._updates, self._episodes, self._seconds],
            "recent": [list(episode) for episode in self._recent],
            "metrics": self._metrics,
        }

    def _load_state(self, run: RunFolder) -> None:
        state, recipe = run.load(), self.recipe
        load_weights(self.policy, state["policy"], run)
        self._engine.load_state(state["optimizer"])
        self._normalisers.load_state(state["normalisers"])
        if not self._collector.load_state(state["collector"]):
            notice("The env's own state cannot be saved, so every env starts a new episode.")
        if state["replay"] and isinstance(recipe.objective, AWR):
            self._learner.replay = Replay(
                self.policy, recipe.rollout_steps, recipe.num_envs, recipe.objective.replay_steps
            )
            self._learner.replay.load_state(state["replay"])
        self._learner.rng.bit_generator.state = state["rng"]
        self.steps, self._updates, self._episodes, self._seconds = state["counts"]
        self._recent.extend(Episode(*episode) for episode in state["recent"])
        self._metrics = state["metrics"]
