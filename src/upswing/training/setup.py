"""From what a user gave `Trainer` to a run's recipe, and from that to the state that is trained."""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import VectorEnv

from upswing.agents.options import Options
from upswing.agents.recipe import MissingObjective, Recipe
from upswing.agents.sources.collector import Collector
from upswing.agents.sources.games.game import Game
from upswing.agents.sources.protocol import Source
from upswing.agents.sources.ray.workers import Assignment, Workers
from upswing.agents.sources.recorded.source import Recorded, Store
from upswing.base.cores import usable_cores
from upswing.base.errors import ConfigError, RunError, UpswingWarning
from upswing.base.guards import Alerts
from upswing.base.overrides import named, settings
from upswing.base.progress import notice
from upswing.engines.choice import has_bf16, make_engine, thread_count, usable_device
from upswing.engines.interface import Engine, Optimizer
from upswing.envs.compiled.batch import CompiledEnvs
from upswing.envs.families.catalog import family_of
from upswing.envs.gym_api import reset_result
from upswing.envs.making import compiled, identify, is_ready, make_and_identify, make_env_or_task, make_envs
from upswing.envs.normalisers import OBSERVATIONS, REWARDS
from upswing.envs.protocol import Envs, HasWorld, find_mask, mask_getter
from upswing.envs.serial import SerialEnvs
from upswing.envs.tasks.states import task_of
from upswing.envs.vector import VectorEnvs
from upswing.nn.network import Network
from upswing.nn.policy import Policy
from upswing.nn.spaces.actions import is_of_pairs, pair_shape
from upswing.nn.spaces.interface import Interface, sides_of
from upswing.objectives import PPO, Cloning, Objective
from upswing.runs.folder import RunFolder
from upswing.runs.json_values import Code
from upswing.runs.lifecycle import seed_or_drawn
from upswing.runs.metrics import require_tensorboard
from upswing.training import autotune
from upswing.training.bandits import bandit_episodes
from upswing.training.centring import FIRST_GAIN
from upswing.training.guards.stalls import HealthMonitor
from upswing.training.learner import Learner
from upswing.training.offline import open_data
from upswing.training.presets import preset_for, preset_for_data
from upswing.training.shortlist import Shortlist
from upswing.training.state import TrainState

AMBIGUOUS_MASK = (
    "The mask is an array [2, 2], and is read as the legal pairs. If each row is one choice's own mask, give "
    "Network(pairs=False). With pairs=True this is not said."
)


def make_recipe(
    env: Any, objective: Objective | None, network: Network | None, options: Options, *, announce: bool = False
) -> tuple[Recipe, Envs | Store]:
    """The recipe, and the envs that were made to learn their spaces, or else the data. `announce` describes them."""
    _require_consistent(env, objective, options)
    device = usable_device(options.device)
    origin = _origin(options.origin, network) if options.origin else None
    if origin:
        options = _inheriting(options, origin)

    if options.data is None:
        first = make_env_or_task(env, options.env_kwargs, options.preparation, announce=announce)
        name, takes_turns = identify(env, first)
        preset = preset_for(name, takes_turns)
    else:
        name = "" if env is None or isinstance(env, Interface) else make_and_identify(env, options.env_kwargs).name
        preset = preset_for_data(name)
    is_tuned = preset.is_tuned
    if origin:
        preset = preset.starting_from(origin.network)
    elif options.starts_from_rule:
        preset = preset.careful()
    objective, network = preset.objective_for(objective), preset.network_for(network)

    seed, episodes = seed_or_drawn(options.seed), list[int]()
    if options.data is None and not (is_tuned or options.limits) and autotune.can_be_bandit(objective, network):
        episodes = bandit_episodes(first, seed)
    network = autotune.with_memory(network, is_bandit=bool(episodes), is_online=options.data is None)
    length = preset.rollout_steps_for(objective)
    if episodes:
        objective, length = autotune.for_bandit(objective), autotune.whole_episodes(episodes, length)

    batch: Envs | Store
    if options.data is None:
        if "pairs" not in named(network) and _masks_pairs(first):
            network = network.with_settings(pairs=True)
            if pair_shape(getattr(first, "single_action_space", first.action_space)) == (2, 2):
                warnings.warn(AMBIGUOUS_MASK, UpswingWarning, stacklevel=3)
        batch, options = _open_envs(env, first, preset.num_envs, options)
        batch = batch if options.workers else compiled(batch, options.compile_env, announce=announce)
    else:
        batch, options = open_data(env, objective, network, options, announce=announce)
        network = network.with_settings(pairs=True) if batch.pairs else network
    _require_one_learner(batch, options)
    if network.central_critic and batch.interface.is_team and isinstance(batch, HasWorld):
        batch.measure_world()
    if network.comm:
        network = network.with_settings(comm=network.comm.among(batch.interface.slots))
    if origin:
        _fitted(origin, batch.interface).require_fit(batch.interface)
    if OBSERVATIONS in batch.interface.normalised:  # The env's wrappers are switched off, and leave it to the policy.
        network = network.with_settings(normalize_observations=True)
    if REWARDS in batch.interface.normalised:
        objective = objective.with_settings(normalize_returns=True)
    if announce and (family := family_of(name)) and (taken := preset.describe(objective, network)):
        notice(f"From the preset for {family.name}: {taken}.")
    chosen: tuple[str, ...] = ()
    if isinstance(objective, PPO) and not (is_tuned or _is_game(batch, options)):
        # A memory learns through as many steps as a rollout has, and workers and replays are made for one length.
        needs_length = (network.memory and not episodes) or options.workers or objective.draw().replay_steps
        keeps_length = bool(options.rollout_steps or needs_length)
        how = {"keeps_network": bool(origin), "keeps_length": keeps_length, "imitates": options.starts_from_rule}
        how["has_limits"] = bool(options.limits)
        objective, network, chosen = autotune.applied(objective, network, batch.interface, **how)

    filled: dict[str, Any] = vars(options) | {
        "env": env if isinstance(env, str) else None,
        "env_kwargs": dict(options.env_kwargs or {}),
        "rollout_steps": options.rollout_steps or length,
        "seed": seed,
        "device": str(device),
        "chosen": (*chosen, "gamma") if episodes else chosen,
        "open": chosen,
    }
    return Recipe(interface=batch.interface, objective=objective, network=network, **filled), batch


def could_use_pool(env: Any, batch: Envs | Store, recipe: Recipe) -> bool:
    """Whether Python envs take turns on one core while there are others."""
    in_python = isinstance(batch, CompiledEnvs) and not (batch.is_compiled or task_of(batch.plain.envs[0]))
    return in_python and not is_ready(env) and min(recipe.num_envs, usable_cores()) > 1


def make_state(env: Any, batch: Envs | Store, recipe: Recipe, ray_address: str | None) -> tuple[TrainState, str]:
    """The policies with their engines, the source and the learners; and the reason for that kind of engine."""
    objective, bf16, engines = recipe.objective, _bf16(recipe), {}
    optimizer = Optimizer(objective.optimizer == "soap", objective.critic_lr_factor)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.seed)
        for name, interface in sides_of(recipe.interface, recipe.policies).items():
            policy = Policy(interface, recipe.network).to(recipe.device)
            if objective.center_values:
                policy.value_head.weight.detach().mul_(FIRST_GAIN)
            limit, threads = objective.max_grad_norm, thread_count(recipe.threads, policy)
            engines[name], reason = make_engine(policy, recipe.engine, limit, threads, bf16=bf16, optimizer=optimizer)

    rng = np.random.default_rng(recipe.seed)
    source = _source(env, batch, recipe, engines, int(rng.integers(2**31)), ray_address)
    game = source if isinstance(source, Game) else None

    learners, alerts = {}, Alerts()
    for name, engine in engines.items():
        rollout = game.lessons[name] if game else source.rollout
        health = HealthMonitor(alerts, contested=game is not None)
        learners[name] = Learner(
            engine, objective, rollout, rng, health, on_policy=recipe.data is None, limits=recipe.limits
        )
    state = TrainState(source, learners, rng, game.ladder if game else None)
    if recipe.limits or recipe.starts_from_rule:
        state.shortlist = Shortlist(state.learner.policy, alerts)
    if recipe.origin:
        state.start_from(RunFolder.open(recipe.origin, "agent"))
    return state, reason


def require_resumable(run: RunFolder, recipe: Recipe, data: Any, eval_env: Any) -> None:
    if run.config.get("is_agent_alone"):
        raise RunError(f"{run.path} holds an agent, and no training to go on with. Start a new run with init_from.")
    imports = eval_env is None and ":" in (recipe.eval_env if isinstance(recipe.eval_env, str) else "")
    for name in ("eval_env", "best_by"):
        if isinstance(getattr(recipe, name), Code) or (imports and name == "eval_env"):
            flag = f", or --eval-env {recipe.eval_env}" * imports
            raise RunError(f"This run's {name} is code, which a run does not keep. Give it again: {name}={flag}.")
    if isinstance(recipe.objective, MissingObjective):
        recipe.objective.refuse()
    if data is not None and recipe.data is None:
        raise ConfigError("This run learnt online. To go on from data, start a new run with init_from.")
    if recipe.workers and recipe.num_envs % recipe.workers:
        raise ConfigError(f"workers must divide the run's {recipe.num_envs} envs, and {recipe.workers} does not.")


def _require_consistent(env: Any, objective: Objective | None, options: Options) -> None:
    if options.processes and options.vector != "pool":
        raise ConfigError("processes is the size of a pool, but there is none. Give vector='pool', or --vector pool.")
    if options.imitation_updates and not options.starts_from_rule:
        raise ConfigError("imitation_updates is for a rule to start from, and there is none. Give init_from=rule.")
    if options.best_by and options.league:
        raise ConfigError("With a league, the best policy is the one with the best rating. Leave best_by out.")
    is_vector = is_ready(env) and not isinstance(env, gymnasium.Env)
    if options.starts_from_rule and options.eval_env is None and is_vector:
        raise ConfigError("The rule needs a single Gymnasium env to be measured on. Give one as eval_env.")
    if options.evaluates and options.eval_env is None and is_ready(env):
        raise ConfigError("eval_every needs envs of its own. Give the env's id or a callable, not a ready env.")
    if options.data is None and options.workers and is_ready(env):
        raise ConfigError("Each worker makes envs of its own. Give the env's id or a callable, not a ready env.")
    if options.data is None and type(objective) is Cloning:
        raise ConfigError("Cloning imitates recorded actions, and there are none. Give data=, or --data.")
    if options.tensorboard:
        require_tensorboard()


def _is_game(batch: Envs | Store, options: Options) -> bool:
    return bool(batch.interface.takes_turns or options.league or options.policies)


def _require_one_learner(batch: Envs | Store, options: Options) -> None:
    if (options.limits and _is_game(batch, options)) or (options.starts_from_rule and batch.interface.is_team):
        batch.close()
        raise ConfigError("Limits need one policy, with no turns or league. A rule to start from needs a single agent.")


def _masks_pairs(env: Any) -> bool:
    """Only a reset shows the mask, so there is one where the actions could have such a mask."""
    if isinstance(env, gymnasium.Env) and pair_shape(env.action_space):
        getter = mask_getter(env)
        return is_of_pairs(find_mask(*reset_result(env, seed=0), getter and getter()), env.action_space)
    if isinstance(env, VectorEnv) and pair_shape(env.single_action_space):
        masks = find_mask(*reset_result(env, seed=0), None)
        if masks is None and hasattr(env, "call") and all(env.call("has_wrapper_attr", "action_masks")):
            masks = env.call("action_masks")
        return masks is not None and is_of_pairs(masks[0], env.single_action_space)
    return False


def _fitted(origin: Recipe, env: Interface) -> Interface:
    """A policy that reads a set can go on with sets of another size."""
    if not origin.network.entities:
        return origin.interface
    with torch.random.fork_rng(devices=[]):
        return Policy(origin.interface, origin.network).fitted_to(env).interface


def _origin(run_dir: str, network: Network | None) -> Recipe:
    """The recipe of the run to start from. Of `network`, it takes only the user's own modules."""
    code = {name: value for name, value in settings(network or Network()).items() if callable(value)}
    return Recipe.of(RunFolder.open(run_dir, "agent"), Network(**code))


def _inheriting(options: Options, origin: Recipe) -> Options:
    """The origin's policies know envs only as they were prepared for them."""
    return dataclasses.replace(
        options,
        prepare=origin.prepare if options.prepare is None else options.prepare,
        preparation_version=origin.preparation_version,
        policies=origin.policies if options.policies is None else options.policies,
    )


def _bf16(recipe: Recipe) -> bool:
    if recipe.precision == "bf16" and not has_bf16(recipe.device):
        message = f"This {recipe.device} has no bf16 arithmetic, and imitating it is slow, so training uses float32."
        warnings.warn(message, UpswingWarning, stacklevel=4)
        return False
    return recipe.precision == "bf16"


def _open_envs(env: Any, first: Any, default: int, options: Options) -> tuple[Envs, Options]:
    """A batch, and the options with `num_envs` filled in. With workers, it only shows what their envs are like."""
    asked, workers = options.num_envs, options.workers
    if workers:
        here = dataclasses.replace(options, vector="sync", processes=None)
        batch = make_envs(env, size=1, first=first, **here.for_envs())
    else:
        batch = make_envs(env, size=asked or default, first=first, **options.for_envs())
    wants_subprocesses = options.vector in ("pool", "async")
    if wants_subprocesses and isinstance(batch, SerialEnvs) and task_of(batch.envs[0]):
        notice(f"This task is compiled, which is faster than subprocesses, so vector={options.vector!r} is not used.")
    if wants_subprocesses and isinstance(batch, VectorEnvs):
        notice(f"This task is a vector env already, so vector={options.vector!r} is not used.")

    if workers and not isinstance(batch, VectorEnvs):
        total = workers * math.ceil((asked or default) / workers)
        if asked not in (None, total):
            notice(f"Playing {total} envs rather than {asked}, so that {workers} workers have equal shares.")
    else:
        total = batch.size * max(workers, 1)
        if asked not in (None, total):
            raise ConfigError(f"num_envs is {asked}, but the env given holds {total}. Leave num_envs out.")
    return batch, dataclasses.replace(options, num_envs=total)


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
        if recipe.objective.noise_correlation:
            raise ConfigError("noise_correlation is for one policy, with no turns and no league. Leave it out.")
        team_reward = recipe.objective.team_reward
        return Game(batch, engines, recipe.rollout_steps, seed, league=recipe.league, team_reward=team_reward)
    (engine,) = engines.values()
    if not recipe.workers:
        return Collector(batch, engine, recipe.rollout_steps, seed)
    batch.close()
    spec = gymnasium.registry.get(env) if isinstance(env, str) else None  # It may be registered in this process alone.
    share = recipe.num_envs // recipe.workers
    # Native workers round as a native learner does. Beside torch's rounding, float32 is as near as they can come.
    rounds = engine.bf16 and engine.name == "native"
    options = dataclasses.replace(Options(**recipe.options()), precision="bf16" if rounds else "float32")
    options = dataclasses.replace(options, init_from=None, eval_env=None, best_by=None)  # They need not travel.
    if options.vector == "auto":  # The workers have shared the cores out.
        options = dataclasses.replace(options, processes=1)
    assignment = Assignment(env, spec, recipe.network, options, share, recipe.rollout_steps)
    in_step = not recipe.objective.tolerates_lag
    return Workers(assignment, engine.policy, recipe.workers, seed, in_step=in_step, address=ray_address)
