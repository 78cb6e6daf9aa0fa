"""`upswing eval`."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import tyro

from upswing.base.progress import format_number, notice
from upswing.base.settings import option, validate
from upswing.cli.flags import json_object, parse, print_json, required


@dataclass(frozen=True)
class Command:
    run: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="RUN")] = required("The run folder.")
    env: str | None = option(None, "The env to play; by default the one that the run was trained on.")
    env_kwargs: str | None = option(None, "Arguments for the env, as a JSON object, on top of the run's own.")
    wrappers: tuple[str, ...] | None = option(None, "The run's wrappers again, if any of them is your own.")
    episodes: int = option(100, "Episodes to play.", at_least=1)
    seed: int = option(0, "Seeds the envs and any sampled actions.", at_least=0)
    greedy: tyro.conf.DisallowNone[bool | None] = option(
        None, "Take the most likely action, rather than drawing one; by default unless there are opponents."
    )
    checkpoint: str = option("last", "Which checkpoint to load.")
    opponent: str | None = option(None, "In a game, who takes the other seats: a run folder, or random.")
    mute: bool = option(False, "Cut a team's messages.")
    gif: str | None = option(None, "Also save one episode as this GIF file.")
    json: bool = option(False, "Print the result as one line of JSON.")

    def __post_init__(self) -> None:
        validate(self)


def main(arguments: Sequence[str]) -> int:
    (options,) = parse("upswing eval", "Play episodes with a trained agent.", arguments, Command)
    changes = json_object("--env-kwargs", options.env_kwargs) or {}

    from upswing import evaluate, load
    from upswing.agents.evaluation import muted
    from upswing.agents.gif import save_gif
    from upswing.agents.recipe import Recipe
    from upswing.runs.folder import RunFolder

    agent = load(options.run, checkpoint=options.checkpoint, wrappers=options.wrappers)
    agent = muted(agent) if options.mute else agent
    env, env_kwargs = Recipe.of(RunFolder.open(options.run)).env_to_use(options.env)
    how = {"seed": options.seed, "greedy": options.greedy, "env_kwargs": {**env_kwargs, **changes}}
    if options.gif:
        notice(f"Saved {save_gif(agent, env, options.gif, **how)} frames to {options.gif}.")
    opponent = options.opponent if options.opponent in (None, "random") else load(options.opponent)
    result = evaluate(agent, env, episodes=options.episodes, opponent=opponent, **how)

    by_agent = {str(name): mean for name, mean in result.by_agent.items()}
    rates = {"failure_rate": result.info["failure"]} if "failure" in result.info else {}
    if options.json:
        print_json(
            {**dataclasses.asdict(result), "by_agent": by_agent, **rates, "episodes": options.episodes, "env": env}
        )
        return 0
    manner = ("greedy" if result.greedy else "sampled") + (", muted" if options.mute else "")
    print(f"{env}: mean return {format_number(result.mean)}, std {format_number(result.std)}", end=" ")
    print(f"({options.episodes:,} episodes, {manner})")
    for name, mean in by_agent.items() if opponent or agent.interface.takes_turns or len(agent.engines) > 1 else ():
        print(f"  as {name}: {format_number(mean)}")
    for name, mean in result.info.items():
        print(f"failure rate {mean:.2%}" if name == "failure" else f"mean {name} {format_number(mean)}")
    return 0
