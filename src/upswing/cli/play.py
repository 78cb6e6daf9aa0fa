"""`upswing play`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import tyro

from upswing.base.settings import option, validate
from upswing.cli.flags import parse, required


@dataclass(frozen=True)
class Command:
    run: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="RUN")] = required("The run folder.")
    env: str | None = option(None, "The game; by default the one that the run was trained on.")
    player: str | None = option(None, "Whom you play, by the env's name; by default the first.")
    wrappers: tuple[str, ...] | None = option(None, "The run's wrappers again, if any of them is your own.")
    seed: int | None = option(None, "Seeds the game and the agent's moves.", at_least=0)
    greedy: bool = option(False, "The agent makes its most likely move, and so never bluffs.")
    checkpoint: str = option("last", "Which checkpoint to load.")

    def __post_init__(self) -> None:
        validate(self)


def main(arguments: Sequence[str]) -> int:
    (options,) = parse("upswing play", "Play a turn-based game against a trained agent.", arguments, Command)

    from upswing import load
    from upswing.agents.recipe import Recipe
    from upswing.agents.terminal import play
    from upswing.runs.folder import RunFolder

    agent = load(options.run, checkpoint=options.checkpoint, wrappers=options.wrappers)
    env, env_kwargs = Recipe.of(RunFolder.open(options.run)).env_to_use(options.env)
    play(agent, env, env_kwargs, options.player, seed=options.seed, greedy=options.greedy)
    return 0
