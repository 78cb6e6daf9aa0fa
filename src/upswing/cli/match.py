"""`upswing match`."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import tyro

from upswing.base.progress import format_number
from upswing.base.settings import option, validate
from upswing.cli.flags import parse, print_json, required

DESCRIPTION = "Play two agents against each other, in every seat, and report the first one's results."


@dataclass(frozen=True)
class Command:
    first: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="A")] = required("A run folder.")
    second: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="B")] = required("A run folder, or random.")
    env: str | None = option(None, "The game; by default the one that A was trained on.")
    games: int = option(1000, "Games to play.", at_least=2)
    wrappers: tuple[str, ...] | None = option(None, "The run's wrappers again, if any of them is your own.")
    seed: int = option(0, "Seeds the games and the moves.", at_least=0)
    greedy: bool = option(
        False, "Make the most likely move. Without chance, the same game is then played over and over."
    )
    checkpoint: str = option("last", "Which of A's checkpoints to load.")
    opponent_checkpoint: str = option("last", "Which of B's.")
    json: bool = option(False, "Print the result as one line of JSON.")

    def __post_init__(self) -> None:
        validate(self)


def main(arguments: Sequence[str]) -> int:
    (options,) = parse("upswing match", DESCRIPTION, arguments, Command)

    from upswing import evaluate, load
    from upswing.agents.matches import Match
    from upswing.agents.recipe import Recipe
    from upswing.runs.folder import RunFolder

    agent = load(options.first, checkpoint=options.checkpoint, wrappers=options.wrappers)
    opponent = "random" if options.second == "random" else load(options.second, checkpoint=options.opponent_checkpoint)
    env, env_kwargs = Recipe.of(RunFolder.open(options.first)).env_to_use(options.env)
    how = {"episodes": options.games, "seed": options.seed, "greedy": options.greedy, "env_kwargs": env_kwargs}
    match = Match.of(evaluate(agent, env, opponent=opponent, **how))  # type: ignore[arg-type]
    if options.json:
        print_json(dataclasses.asdict(match))
        return 0
    low, high = map(format_number, match.return_interval)
    first, second = (
        run if checkpoint == "last" else f"{run} ({checkpoint})"
        for run, checkpoint in ((options.first, options.checkpoint), (options.second, options.opponent_checkpoint))
    )
    print(f"{first} against {second}: {match.wins:,} won, {match.draws:,} drawn, {match.losses:,} lost")
    print("points {:.1%} (95% interval {:.1%} to {:.1%})".format(match.score, *match.score_interval))
    print(f"mean return {format_number(match.mean_return)} (95% interval {low} to {high})")
    for name, mean in match.by_agent.items():
        print(f"  as {name}: {format_number(mean)}")
    return 0
