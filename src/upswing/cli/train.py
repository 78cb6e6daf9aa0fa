"""`upswing train`."""

import argparse
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import tyro

from upswing.base.errors import ConfigError
from upswing.base.progress import notice
from upswing.cli.flags import Group, json_object, parse, print_json
from upswing.config.fields import option, validate
from upswing.config.network import EngineName, GTrXL, MemoryName, Network
from upswing.config.objectives import OBJECTIVES, Objective
from upswing.config.presets import DEFAULT_TASK, Preset, preset_for

DESCRIPTION = (
    "Train an agent. A built-in task brings tuned settings in place of the defaults shown, and each flag changes "
    "one of them. With --algo NAME, this page lists that objective's flags."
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
    run_dir: str | None = option(None, "A new folder for the run; by default one under runs/.")
    env_kwargs: str | None = option(None, "Arguments for the env, as a JSON object.")
    num_envs: int | None = option(None, "Envs played side by side; 16 by default.", at_least=1)
    rollout_steps: int | None = option(None, "Steps of each env between updates.", at_least=1)
    max_agents: int | None = option(None, "Slots for a team that has no possible_agents.", at_least=1)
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
    from upswing.runs.folder import fresh_path

    run_dir = options.run_dir or str(fresh_path(options.env))
    names = "num_envs", "rollout_steps", "seed", "engine", "device", "threads", "progress", "max_agents"
    settings = {name: getattr(options, name) for name in names}
    trainer = Trainer(options.env, objective, network, env_kwargs=env_kwargs, run_dir=run_dir, **settings)
    try:
        metrics = trainer.train(options.steps)
    finally:
        trainer.close()
    again = f" --env {options.env}" if ":" in options.env else ""
    notice(f"Saved. Evaluate it with: upswing eval {run_dir}{again}")
    if options.json:
        print_json({**metrics, "run_dir": run_dir, "seed": trainer.recipe.seed, "engine": trainer.engine_name})
    return 0


def read(arguments: Sequence[str]) -> tuple[Options, Objective, Network]:
    """The flags are read twice: first to learn which env they are for, then on top of that env's preset."""
    peek = argparse.ArgumentParser("upswing train", add_help=False, allow_abbrev=False)
    peek.add_argument("--algo", choices=OBJECTIVES, default="ppo")
    algo = peek.parse_known_args(arguments)[0].algo
    _refuse_flags_of_others(arguments, algo)
    return _read_over(preset_for(_read_over(Preset(), algo, arguments)[0].env), algo, arguments)


def _read_over(preset: Preset, algo: str, arguments: Sequence[str]) -> tuple[Options, Objective, Network]:
    kind = OBJECTIVES[algo]
    memory: Any = preset.network.memory or "none"
    options, objective, network, gtrxl, comm = parse(
        "upswing train",
        DESCRIPTION,
        arguments,
        Options(memory=memory, steps=preset.steps),
        preset.objective if isinstance(preset.objective, kind) else kind(),
        Group(preset.network, without=("memory", "comm", "encoder")),
        Group(GTrXL(), "gtrxl_"),
        Group(preset.comm, "comm_"),
    )
    if gtrxl != GTrXL() and options.memory != "gtrxl":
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
