"""`upswing train`."""

import argparse
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from upswing.base.errors import ConfigError
from upswing.cli.flags import Group, json_object, parse
from upswing.config.fields import option, validate
from upswing.config.network import EngineName, GTrXL, MemoryName, Network
from upswing.config.objectives import OBJECTIVES, Objective
from upswing.training.presets import DEFAULT_TASK, Preset, preset_for

DESCRIPTION = (
    "Train an agent. A built-in task brings tuned settings in place of the defaults shown, and each flag changes "
    "one of them. With --algo NAME, this page lists that objective's flags."
)
TRAINER_OPTIONS = (
    *("num_envs", "rollout_steps", "seed", "engine", "device", "threads", "progress", "max_agents", "vector"),
    *("workers", "ray_address", "init_from", "save_every", "eval_every", "eval_episodes", "tensorboard"),
)


@dataclass(frozen=True)
class Options:
    env: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="ENV")] = option(
        DEFAULT_TASK, 'A Gymnasium id, "package:Id" or "module:callable".'
    )
    algo: Literal["ppo", "impala", "awr", "reinforce"] = option("ppo", "The objective.")
    memory: MemoryName | Literal["none"] = option("none", "What carries the past.")
    comm: bool = option(False, "Let a team's agents talk, with CommNet.")
    steps: int = option(Preset.steps, "Env steps to train for.", at_least=1)
    seed: int | None = option(None, "Drawn and recorded if not given.", at_least=0)
    seeds: int = option(1, "Train this many seeds from --seed on, across the cores, and summarise them.", at_least=1)
    run_dir: str | None = option(None, "A new folder for the run; by default one under runs/.")
    init_from: str | None = option(None, "Start from this run's policy, and take its network as the default.")
    save_every: float | None = option(
        None, "Seconds between checkpoints; by default 15, or more if costly.", at_least=0
    )
    eval_every: int | None = option(None, "Steps between evaluations; the best is kept as a checkpoint.", at_least=1)
    eval_episodes: int = option(20, "Episodes in each of those evaluations.", at_least=1)
    tensorboard: bool = option(False, "Also log for TensorBoard, in the run folder.")
    env_kwargs: str | None = option(None, "Arguments for the env, as a JSON object.")
    num_envs: int | None = option(None, "Envs played side by side; 16 by default.", at_least=1)
    rollout_steps: int | None = option(None, "Steps of each env between updates.", at_least=1)
    max_agents: int | None = option(None, "Slots for a team that has no possible_agents.", at_least=1)
    vector: Literal["sync", "async"] = option("sync", "With async, each env runs in a subprocess.")
    workers: int = option(0, "Ray actors to share the envs out among.", at_least=0)
    ray_address: str | None = option(None, "The workers' Ray cluster, as HOST:PORT or auto; by default a private one.")
    engine: EngineName = option("auto", "What runs the policy; auto takes native where it can.")
    device: str = option("cpu", "The torch device.")
    threads: int | None = option(None, "Threads to learn with.", at_least=1)
    progress: bool = option(True, "Show progress on standard error.")
    json: bool = option(False, "End with one line of JSON: the last metrics and the run folder.")

    def __post_init__(self) -> None:
        validate(self)


def main(arguments: Sequence[str]) -> int:
    options, objective, network = read(arguments)
    env_kwargs = json_object("--env-kwargs", options.env_kwargs)

    from upswing import Trainer
    from upswing.cli import resume
    from upswing.runs.folder import fresh_path, require_unused
    from upswing.training.seeds import create_runs

    run_dir = options.run_dir or str(fresh_path(options.env))
    settings: dict[str, Any] = {name: getattr(options, name) for name in TRAINER_OPTIONS} | {"env_kwargs": env_kwargs}
    rest = resume.Options(run_dir, progress=options.progress, json=options.json)
    if options.seeds == 1:
        trainer = Trainer(options.env, objective, network, run_dir=run_dir, **settings)
        return resume.finish(trainer, dataclasses.replace(rest, steps=options.steps))

    require_unused(run_dir)
    trainer = Trainer(options.env, objective, network, **settings)  # It finds any bad input once, not once a seed.
    trainer.close()
    runs = create_runs(dataclasses.replace(trainer.recipe, target_steps=options.steps), Path(run_dir), options.seeds)
    rest = dataclasses.replace(rest, env=options.env, ray_address=options.ray_address)
    return resume.finish_seeds(runs, Path(run_dir), rest)


def read(arguments: Sequence[str]) -> tuple[Options, Objective, Network]:
    """The flags are read twice: first to learn which env they are for, then on top of that env's preset."""
    peek = argparse.ArgumentParser("upswing train", add_help=False, allow_abbrev=False)
    peek.add_argument("--algo", choices=OBJECTIVES, default="ppo")
    peek.add_argument("--init-from")
    first = peek.parse_known_args(arguments)[0]
    _refuse_flags_of_others(arguments, first.algo)
    inherited = _network_of(first.init_from) if first.init_from else None
    preset = preset_for(_read_over(Preset(network=inherited or Network()), first.algo, arguments)[0].env)
    if inherited:
        preset = dataclasses.replace(preset, network=inherited, comm=inherited.comm or preset.comm)
    return _read_over(preset, first.algo, arguments)


def _network_of(run_dir: str) -> Network:
    from upswing.runs.folder import RunFolder
    from upswing.runs.recipe import Recipe

    return Recipe.of(RunFolder.open(run_dir, "agent")).network


def _read_over(preset: Preset, algo: str, arguments: Sequence[str]) -> tuple[Options, Objective, Network]:
    kind = OBJECTIVES[algo]
    memory: Any = "gtrxl" if preset.network.gtrxl else preset.network.memory or "none"
    usual_gtrxl = preset.network.gtrxl or GTrXL()
    options, objective, network, gtrxl, comm = parse(
        "upswing train",
        DESCRIPTION,
        arguments,
        Options(memory=memory, comm=preset.network.comm is not None, steps=preset.steps),
        preset.objective if isinstance(preset.objective, kind) else kind(),
        Group(preset.network, without=("memory", "comm", "encoder")),
        Group(usual_gtrxl, "gtrxl_"),
        Group(preset.comm, "comm_"),
    )
    if gtrxl != usual_gtrxl and options.memory != "gtrxl":
        raise ConfigError("The --gtrxl-... flags need --memory gtrxl.")
    if comm != preset.comm and not options.comm:
        raise ConfigError("The --comm-... flags need --comm.")
    memory = {"none": None, "gtrxl": gtrxl}.get(options.memory, options.memory)
    return (
        options,
        objective,
        dataclasses.replace(network, memory=memory, comm=comm if options.comm else None),
    )


def _refuse_flags_of_others(arguments: Sequence[str], algo: str) -> None:
    for flag in (argument.partition("=")[0] for argument in arguments if argument.startswith("--")):
        field = flag.removeprefix("--").removeprefix("no-").replace("-", "_")
        owners = [name for name, kind in OBJECTIVES.items() if field in kind.__dataclass_fields__]
        if owners and algo not in owners:
            raise ConfigError(f"{flag} is not an option of {algo}. It needs --algo {' or '.join(owners)}.")
