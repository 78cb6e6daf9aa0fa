"""From what a user gave `Trainer` to a recipe with nothing left open, and to the state that train."""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import torch

from upswing.agents.options import Options
from upswing.agents.recipe import Recipe
from upswing.agents.sources.collector import Collector
from upswing.agents.sources.games.game import Game
from upswing.agents.sources.protocol import Source
from upswing.agents.sources.ray.worker import Assignment
from upswing.agents.sources.ray.workers import Workers
from upswing.agents.sources.recorded.source import Recorded
from upswing.agents.sources.recorded.store import Store
from upswing.base.cores import usable_cores
from upswing.base.errors import ConfigError, UpswingWarning
from upswing.base.guards import Alerts
from upswing.base.overrides import settings
from upswing.base.progress import notice
from upswing.engines.choice import make_engine, usable_device
from upswing.engines.interface import Engine
from upswing.engines.threads import thread_count
from upswing.engines.torch.precision import has_bf16
from upswing.envs.families.catalog import family_of
from upswing.envs.making import is_ready, make_envs
from upswing.envs.protocol import Envs, HasWorld
from upswing.envs.tasks.compiled import CompiledEnvs
from upswing.envs.vector import VectorEnvs
from upswing.nn.network import Network
from upswing.nn.policy import Policy
from upswing.nn.spaces.sides import sides_of
from upswing.objectives import Cloning, Objective
from upswing.runs.folder import RunFolder
from upswing.runs.lifecycle import seed_or_drawn
from upswing.runs.metrics import require_tensorboard
from upswing.training.guards import Health
from upswing.training.learner import Learner
from upswing.training.offline import open_data
from upswing.training.presets import GAME, Preset, preset_for, preset_for_data
from upswing.training.state import TrainState


def settle(
    env: Any, objective: Objective | None, network: Network | None, options: Options, *, announce: bool = False
) -> tuple[Recipe, Envs | Store]:
    """The recipe, and the envs that were made to learn their spaces, or else the data. `announce` describes them."""
    if options.processes and options.vector != "pool":
        raise ConfigError("processes is the size of a pool, but there is none. Give vector='pool', or --vector pool.")
    if options.eval_every and is_ready(env):
        raise ConfigError("eval_every needs envs of its own. Give the env's id or a callable, not a ready env.")
    if options.tensorboard:
        require_tensorboard()
    preset, device = (preset_for if options.data is None else preset_for_data)(env), usable_device(options.device)
    origin = None if options.init_from is None else _origin(options.init_from, network)

    def laid_over(preset: Preset) -> tuple[Objective, Network]:
        preset = preset.starting_from(origin.network) if origin else preset
        return preset.objective_for(objective), preset.network_for(network)

    if origin:  # Its policy knows envs only as they were prepared for it.
        prepare = origin.prepare if options.prepare is None else options.prepare
        options = dataclasses.replace(options, prepare=prepare, preparation_version=origin.preparation_version)
    batch: Envs | Store
    if options.data is not None:
        objective, network = laid_over(preset)
        batch, options = open_data(env, objective, network, options, announce=announce)
        num_envs = options.num_envs or 0
    else:
        if type(objective) is Cloning:
            raise ConfigError("Cloning imitates recorded actions, and there are none. Give data=, or --data.")
        batch, num_envs = _open_envs(env, preset.num_envs, options, announce)
        if batch.interface.takes_turns and preset == Preset():
            preset = GAME
            if options.num_envs is None and not is_ready(env):
                batch.close()
                batch, num_envs = _open_envs(env, preset.num_envs, options, announce=False)
        objective, network = laid_over(preset)
        if network.central_critic and batch.interface.is_team and isinstance(batch, HasWorld):
            batch.measure_world()
    if "observations" in batch.interface.normalised:  # The env's wrappers are switched off, and leave it to the policy.
        network = network.with_settings(normalize_observations=True)
    if "rewards" in batch.interface.normalised:
        objective = objective.with_settings(normalize_returns=True)
    if origin:
        origin.interface.require_fit(batch.interface)
    settled: dict[str, Any] = vars(options) | {
        "env_kwargs": dict(options.env_kwargs or {}),
        "num_envs": num_envs,
        "rollout_steps": options.rollout_steps or preset.rollout_steps_for(objective),
        "seed": seed_or_drawn(options.seed),
        "device": str(device),
        "policies": origin.policies if origin and options.policies is None else options.policies,
    }
    name = env if isinstance(env, str) else None
    if announce and (family := family_of(env)) and (taken := preset.account(objective, network)):
        notice(f"From the preset for {family.name}: {taken}.")
    return Recipe(env=name, interface=batch.interface, objective=objective, network=network, **settled), batch


def _origin(run_dir: str, network: Network | None) -> Recipe:
    code = {name: value for name, value in settings(network or Network()).items() if callable(value)}
    return Recipe.of(RunFolder.open(run_dir, "agent"), Network(**code))


def could_use_pool(env: Any, batch: Envs | Store, recipe: Recipe) -> bool:
    """Whether Python envs take turns on one core while there are others."""
    in_python = not (is_ready(env) or isinstance(batch, CompiledEnvs | VectorEnvs | Store))
    return in_python and recipe.vector == "sync" and not recipe.workers and min(recipe.num_envs, usable_cores()) > 1


def assemble(env: Any, batch: Envs | Store, recipe: Recipe, ray_address: str | None) -> tuple[TrainState, str]:
    """The state, and the reason for their engine."""
    objective, bf16, engines = recipe.objective, _bf16(recipe), {}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.seed)
        for name, interface in sides_of(recipe.interface, recipe.policies).items():
            policy = Policy(interface, recipe.network).to(recipe.device)
            threads = thread_count(recipe.threads, policy)
            engines[name], reason = make_engine(policy, recipe.engine, objective.max_grad_norm, threads, bf16=bf16)
    rng, alerts = np.random.default_rng(recipe.seed), Alerts()
    source = _source(env, batch, recipe, engines, int(rng.integers(2**31)), ray_address)
    game = source if isinstance(source, Game) else None
    learners = {}
    for name, engine in engines.items():
        rollout, health = game.lessons[name] if game else source.rollout, Health(alerts, contested=bool(game))
        learners[name] = Learner(engine, objective, rollout, rng, health, on_policy=recipe.data is None)
    state = TrainState(source, learners, rng, game.ladder if game else None)
    if recipe.init_from is not None:
        state.start_from(RunFolder.open(recipe.init_from, "agent"))
    return state, reason


def _bf16(recipe: Recipe) -> bool:
    if recipe.precision == "bf16" and not has_bf16(recipe.device):
        message = f"This {recipe.device} has no bf16 arithmetic, and imitating it is slow, so training uses float32."
        warnings.warn(message, UpswingWarning, stacklevel=4)
        return False
    return recipe.precision == "bf16"


def _open_envs(env: Any, default: int, options: Options, announce: bool) -> tuple[Envs, int]:
    """A batch, and the number of envs in all. Where workers make the real envs, it only shows what they are like."""
    asked, workers = options.num_envs, options.workers
    if workers and is_ready(env):
        raise ConfigError("Each worker makes envs of its own. Give the env's id or a callable, not a ready env.")
    here = dataclasses.replace(options, vector="sync", processes=None) if workers else options
    batch = make_envs(env, size=1 if workers else asked or default, announce=announce, **here.for_envs())
    if options.vector != "sync" and isinstance(batch, CompiledEnvs | VectorEnvs):
        why = (
            "compiled, which is faster than subprocesses" if isinstance(batch, CompiledEnvs) else "a vector env already"
        )
        notice(f"This task is {why}, so vector={options.vector!r} is not used.")

    if workers and not isinstance(batch, VectorEnvs):
        total = workers * math.ceil((asked or default) / workers)
        if asked not in (None, total):
            notice(f"Playing {total} envs rather than {asked}, so that {workers} workers have equal shares.")
        return batch, total
    total = batch.size * max(workers, 1)
    if asked not in (None, total):
        raise ConfigError(f"num_envs is {asked}, but the env given holds {total}. Leave num_envs out.")
    return batch, total


def _source(
    env: Any, batch: Envs | Store, recipe: Recipe, engines: Mapping[str, Engine], seed: int, ray_address: str | None
) -> Source:
    if isinstance(batch, Store):
        return Recorded(batch, next(iter(engines.values())), recipe.rollout_steps, recipe.num_envs, seed)
    if recipe.interface.takes_turns or recipe.league or len(engines) > 1:
        if recipe.workers:
            raise ConfigError(
                "Ray workers cannot play turns, several policies or a league. Use vector='pool' in place of workers."
            )
        team_reward = recipe.objective.team_reward
        return Game(batch, engines, recipe.rollout_steps, seed, league=recipe.league, team_reward=team_reward)
    (engine,) = engines.values()
    if not recipe.workers:
        return Collector(batch, engine, recipe.rollout_steps, seed)
    batch.close()
    spec = gymnasium.registry.get(env) if isinstance(env, str) else None  # It may be registered in this process alone.
    share = recipe.num_envs // recipe.workers
    assignment = Assignment(env, spec, recipe.network, Options(**recipe.options()), share, recipe.rollout_steps)
    in_step, compiled = not recipe.objective.tolerates_lag, isinstance(batch, CompiledEnvs)
    return Workers(
        assignment, engine.policy, recipe.workers, seed, in_step=in_step, compiled=compiled, address=ray_address
    )
