"""`upswing record`."""

import shlex
import statistics
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Annotated, Any

import tyro

from upswing.base.progress import Progress, format_number, notice
from upswing.base.settings import option, validate
from upswing.cli.flags import json_object, parse, print_json, required

DESCRIPTION = "Play episodes with a trained agent, and write them as a Minari dataset."


@dataclass(frozen=True)
class Command:
    run: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="RUN")] = required("The run folder.")
    out: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="OUT")] = required("A folder for the dataset.")
    episodes: int = option(100, "Episodes to play.", at_least=1)
    append: bool = option(False, "Add to the dataset in OUT, if there is one.")
    checkpoint: str = option("last", "Which checkpoint to load.")
    greedy: bool = option(False, "Take the most likely action, rather than sampling.")
    seed: int | None = option(None, "Seeds the envs and the sampled actions.", at_least=0)
    env: str | None = option(None, "The env to play; by default the one that the run was trained on.")
    env_kwargs: str | None = option(None, "Arguments for the env, as a JSON object, on top of the run's own.")
    wrappers: tuple[str, ...] | None = option(None, "The run's wrappers again, if any of them is your own.")
    progress: bool = option(True, "Show progress on standard error.")
    json: bool = option(False, "Print the result as one line of JSON.")

    def __post_init__(self) -> None:
        validate(self)


def main(arguments: Sequence[str]) -> int:
    (options,) = parse("upswing record", DESCRIPTION, arguments, Command)
    changes = json_object("--env-kwargs", options.env_kwargs) or {}

    from upswing import load
    from upswing.agents.recipe import Recipe
    from upswing.agents.recording import env_for, play
    from upswing.agents.sources.recorded.datasets import write_dataset
    from upswing.runs.folder import RunFolder

    agent = load(options.run, checkpoint=options.checkpoint, wrappers=options.wrappers)
    name, env_kwargs = Recipe.of(RunFolder.open(options.run)).env_to_use(options.env)
    returns: list[float] = []
    lengths: list[int] = []

    def counted(episodes: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        with Progress("recording", options.episodes, unit="episodes", enabled=options.progress) as display:
            for episode in episodes:
                returns.append(float(episode["rewards"].sum()))
                lengths.append(len(episode["rewards"]))
                display.update(len(returns), {"return": returns[-1]})
                yield episode

    with closing(env_for(agent, name, {**env_kwargs, **changes})) as env:
        episodes = play(agent, env, options.episodes, options.seed, greedy=options.greedy)
        write_dataset(options.out, counted(episodes), env, append=options.append)

    mean = statistics.fmean(returns)
    if options.json:
        print_json(
            {"out": options.out, "episodes": len(returns), "steps": sum(lengths), "mean": mean, "returns": returns}
        )
        return 0
    print(f"{options.out}: {len(returns):,} episodes, {sum(lengths):,} steps, mean return {format_number(mean)}")
    if options.progress:
        notice(f"Learn from them with: {shlex.join(['upswing', 'train', name, '--data', options.out])}")
    return 0
