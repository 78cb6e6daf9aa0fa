"""`upswing train`."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from upswing.base.settings import option
from upswing.cli import settings as shared

DESCRIPTION = (
    "Train an agent. A built-in task, a standard one or a turn-based game brings tuned settings in place of the "
    "defaults shown, and each flag changes one of them. With --algo NAME, this page lists that objective's flags."
)


@dataclass(frozen=True)
class Command(shared.Command):
    seeds: int = option(1, "Train this many seeds from --seed on, across the cores, and summarise them.", at_least=1)
    run_dir: str | None = option(None, "A new folder for the run; by default one under runs/.")
    ray_address: str | None = option(None, "The workers' Ray cluster, as HOST:PORT or auto; by default a private one.")


def main(arguments: Sequence[str]) -> int:
    command, objective, network, options = read(arguments)

    from upswing import Trainer
    from upswing.cli import resume
    from upswing.runs.folder import fresh_path, require_unused
    from upswing.training.seeds import create_runs

    run_dir = command.run_dir or str(fresh_path(command.env or Path(options.data).name))
    settings: dict[str, Any] = vars(options) | {"progress": command.progress, "ray_address": command.ray_address}
    rest = resume.Command(run_dir, progress=command.progress, json=command.json)
    if command.seeds == 1:
        trainer = Trainer(command.env, objective, network, run_dir=run_dir, **settings)
        return resume.finish(trainer, dataclasses.replace(rest, steps=command.steps))

    require_unused(run_dir)
    trainer = Trainer(command.env, objective, network, **settings)  # It finds any bad input once, not once a seed.
    trainer.close()
    runs = create_runs(dataclasses.replace(trainer.recipe, target_steps=command.steps), Path(run_dir), command.seeds)
    rest = dataclasses.replace(rest, env=command.env, algo=command.algo, ray_address=command.ray_address)
    return resume.finish_seeds(runs, Path(run_dir), dataclasses.replace(rest, wrappers=settings["wrappers"] or None))


def read(arguments: Sequence[str]) -> shared.Chosen[Command]:
    return shared.resolve(shared.gather("upswing train", DESCRIPTION, arguments, Command), Command)
