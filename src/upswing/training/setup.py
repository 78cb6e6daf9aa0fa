"""Where a trainer's envs run: in its own process, or shared out among workers."""

import math
from collections.abc import Mapping
from typing import Any

import gymnasium

from upswing.base.errors import ConfigError
from upswing.base.progress import notice
from upswing.config.fields import checked
from upswing.config.objectives import IMPALA
from upswing.engines.interface import Engine
from upswing.envs.making import VectorName, is_ready, make_envs
from upswing.envs.protocol import Envs
from upswing.envs.tasks.compiled import CompiledEnvs
from upswing.envs.vector import VectorEnvs
from upswing.runs.recipe import Recipe
from upswing.sources.collector import Collector
from upswing.sources.ray.worker import Job
from upswing.sources.ray.workers import Workers


def open_envs(env: Any, asked: int | None, default: int, options: Mapping[str, Any]) -> tuple[Envs, int]:
    """A batch, and the number of envs in all. Where workers make the real envs, it only shows what they are like."""
    asked, workers = checked("num_envs", asked, int | None, at_least=1), options["workers"]
    if workers and is_ready(env):
        raise ConfigError("Each worker makes envs of its own. Give the env's id or a callable, not a ready env.")
    size = 1 if workers else asked or default
    vector: VectorName = "sync" if workers else options["vector"]
    batch = make_envs(env, options["env_kwargs"], size, max_agents=options["max_agents"], vector=vector)
    if options["vector"] == "async" and isinstance(batch, CompiledEnvs):
        notice("This task is compiled, which is faster than subprocesses, so vector='async' is not used.")

    if workers and not isinstance(batch, VectorEnvs):
        total = workers * math.ceil((asked or default) / workers)
        if asked not in (None, total):
            notice(f"Playing {total} envs rather than {asked}, so that {workers} workers have equal shares.")
        return batch, total
    total = batch.size * max(workers, 1)
    if asked not in (None, total):
        raise ConfigError(f"num_envs is {asked}, but the env given holds {total}. Leave num_envs out.")
    return batch, total


def make_collector(
    env: Any, batch: Envs, recipe: Recipe, engine: Engine, seed: int, ray_address: str | None
) -> Collector | Workers:
    if not recipe.workers:
        return Collector(batch, engine, recipe.rollout_steps, seed)
    batch.close()
    job = Job(
        env,
        recipe.env_kwargs,
        gymnasium.registry.get(env) if isinstance(env, str) else None,  # It may be registered in this process alone.
        recipe.max_agents,
        recipe.vector,
        recipe.network,
        "torch" if recipe.engine == "torch" else "auto",
        recipe.num_envs // recipe.workers,
        recipe.rollout_steps,
    )
    in_step, compiled = not isinstance(recipe.objective, IMPALA), isinstance(batch, CompiledEnvs)
    return Workers(job, engine.policy, recipe.workers, seed, in_step=in_step, compiled=compiled, address=ray_address)
