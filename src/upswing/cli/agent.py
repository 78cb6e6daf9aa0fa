"""The commands that take a trained agent: `upswing eval`, `match`, `play`, `record` and `export`."""

import dataclasses
import shlex
import statistics
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Annotated, Any

import tyro

import upswing as up
from upswing.base.flat_settings import json_object
from upswing.base.progress import Progress, format_number, notice
from upswing.base.settings import option
from upswing.cli.flags import parse, print_json, required
from upswing.runs.folder import RunFolder


@dataclass(frozen=True, kw_only=True)
class AgentFlags:
    """The flags that say which agent plays, and in which env."""

    run: tyro.conf.Positional[str] = required("The run folder.")
    checkpoint: str = option("last", "Which checkpoint to load.")
    env: str | None = option(None, "The env to play; by default the one that the run was trained on.")
    env_kwargs: str | None = option(None, "Arguments for the env, as a JSON object, on top of the run's own.")
    wrappers: tuple[str, ...] | None = option(None, "The run's wrappers again, if any of them is your own.")

    def open(self) -> tuple["up.Agent", str, dict[str, Any]]:
        """The agent, its env and that env's arguments."""
        changes = json_object("--env-kwargs", self.env_kwargs) or {}

        from upswing.agents.recipe import Recipe

        agent = up.load(self.run, checkpoint=self.checkpoint, wrappers=self.wrappers)
        env, env_kwargs = Recipe.of(RunFolder.open(self.run)).env_to_use(self.env)
        return agent, env, {**env_kwargs, **changes}


@dataclass(frozen=True, kw_only=True)
class EvalFlags(AgentFlags):
    episodes: int = option(100, "Episodes to play.", at_least=1)
    seed: int = option(0, "Seeds the envs and any sampled actions.", at_least=0)
    greedy: tyro.conf.DisallowNone[bool | None] = option(
        None, "Take the most likely action, rather than drawing one; by default unless there are opponents."
    )
    opponent: str | None = option(None, "In a game, who takes the other seats: a run folder, or random.")
    mute: bool = option(False, "Cut a team's messages.")
    gif: str | None = option(None, "Also save one episode as this GIF file.")
    json: bool = option(False, "Print the result as one line of JSON.")


def evaluate(arguments: Sequence[str]) -> int:
    (options,) = parse("upswing eval", "Play episodes with a trained agent.", arguments, EvalFlags)

    from upswing.agents.evaluation import muted
    from upswing.agents.gif import save_gif

    agent, env, env_kwargs = options.open()
    if options.mute:
        agent = muted(agent)
    how: dict[str, Any] = {"seed": options.seed, "greedy": options.greedy, "env_kwargs": env_kwargs}
    if options.gif:
        notice(f"Saved {save_gif(agent, env, options.gif, **how)} frames to {options.gif}.")
    opponent = options.opponent if options.opponent in (None, "random") else up.load(options.opponent)
    result = up.evaluate(agent, env, episodes=options.episodes, opponent=opponent, **how)

    by_agent = {str(name): mean for name, mean in result.by_agent.items()}
    rates = {"failure_rate": result.info["failure"]} if "failure" in result.info else {}
    if options.json:
        facts = {"by_agent": by_agent, **rates, "episodes": options.episodes, "env": env}
        print_json(dataclasses.asdict(result) | facts)
        return 0
    manner = ("greedy" if result.greedy else "sampled") + (", muted" if options.mute else "")
    print(f"{env}: mean return {format_number(result.mean)}, std {format_number(result.std)}", end=" ")
    print(f"({options.episodes:,} episodes, {manner})")
    if opponent or agent.interface.takes_turns or len(agent.engines) > 1:
        for name, mean in by_agent.items():
            print(f"  as {name}: {format_number(mean)}")
    for name, mean in result.info.items():
        print(f"failure rate {mean:.2%}" if name == "failure" else f"mean {name} {format_number(mean)}", end="")
        total = result.info_sum.get(name, mean)
        print("" if total == mean else f" in the last step, and {format_number(total)} summed over an episode")
    for name in (name for name in result.info_sum if name not in result.info):
        print(f"mean {name} {format_number(result.info_sum[name])} summed over an episode")
    return 0


@dataclass(frozen=True, kw_only=True)
class MatchFlags(AgentFlags):
    run: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="A")] = required("A run folder.")
    opponent: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="B")] = required("A run folder, or random.")
    games: int = option(1000, "Games to play.", at_least=2)
    seed: int = option(0, "Seeds the games and the moves.", at_least=0)
    greedy: bool = option(
        False, "Make the most likely move. Without chance, the same game is then played over and over."
    )
    opponent_checkpoint: str = option("last", "Which of B's checkpoints to load.")
    json: bool = option(False, "Print the result as one line of JSON.")


def match(arguments: Sequence[str]) -> int:
    description = "Play two agents against each other, in every seat, and report the first one's results."
    (options,) = parse("upswing match", description, arguments, MatchFlags)

    from upswing.agents.evaluation import Match

    agent, env, env_kwargs = options.open()
    opponent = options.opponent
    if opponent != "random":
        opponent = up.load(opponent, checkpoint=options.opponent_checkpoint)
    how: dict[str, Any] = {"seed": options.seed, "greedy": options.greedy, "env_kwargs": env_kwargs}
    result = Match.of(up.evaluate(agent, env, episodes=options.games, opponent=opponent, **how))
    if options.json:
        print_json(dataclasses.asdict(result))
        return 0
    low, high = map(format_number, result.return_interval)
    first, second = (
        run if checkpoint == "last" else f"{run} ({checkpoint})"
        for run, checkpoint in ((options.run, options.checkpoint), (options.opponent, options.opponent_checkpoint))
    )
    print(f"{first} against {second}: {result.wins:,} won, {result.draws:,} drawn, {result.losses:,} lost")
    print("points {:.1%} (95% interval {:.1%} to {:.1%})".format(result.score, *result.score_interval))
    print(f"mean return {format_number(result.mean_return)} (95% interval {low} to {high})")
    for name, mean in result.by_agent.items():
        print(f"  as {name}: {format_number(mean)}")
    return 0


@dataclass(frozen=True, kw_only=True)
class PlayFlags(AgentFlags):
    player: str | None = option(None, "Whom you play, by the env's name; by default the first.")
    seed: int | None = option(None, "Seeds the game and the agent's moves.", at_least=0)
    greedy: bool = option(False, "The agent makes its most likely move, and so never bluffs.")


def play(arguments: Sequence[str]) -> int:
    (options,) = parse("upswing play", "Play a turn-based game against a trained agent.", arguments, PlayFlags)

    from upswing.agents import terminal

    agent, env, env_kwargs = options.open()
    terminal.play(agent, env, env_kwargs, options.player, seed=options.seed, greedy=options.greedy)
    return 0


@dataclass(frozen=True, kw_only=True)
class RecordFlags(AgentFlags):
    out: tyro.conf.Positional[str] = required("A folder for the dataset.")
    episodes: int = option(100, "Episodes to play.", at_least=1)
    append: bool = option(False, "Add to the dataset in OUT, if there is one.")
    greedy: bool = option(False, "Take the most likely action, rather than sampling.")
    seed: int | None = option(None, "Seeds the envs and the sampled actions.", at_least=0)
    progress: bool = option(True, "Show progress on standard error.")
    json: bool = option(False, "Print the result as one line of JSON.")


def record(arguments: Sequence[str]) -> int:
    description = "Play episodes with a trained agent, and write them as a Minari dataset."
    (options,) = parse("upswing record", description, arguments, RecordFlags)

    from upswing.agents import recording
    from upswing.agents.sources.recorded.datasets import write_dataset

    agent, name, env_kwargs = options.open()
    returns: list[float] = []
    lengths: list[int] = []

    def counted(episodes: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        with Progress("recording", options.episodes, unit="episodes", enabled=options.progress) as display:
            for episode in episodes:
                returns.append(float(episode["rewards"].sum()))
                lengths.append(len(episode["rewards"]))
                display.update(len(returns), {"return": returns[-1]})
                yield episode

    with closing(recording.env_for(agent, name, env_kwargs)) as env:
        episodes = recording.play(agent, env, options.episodes, options.seed, greedy=options.greedy)
        write_dataset(options.out, counted(episodes), env, append=options.append)

    mean = statistics.fmean(returns)
    if options.json:
        counts = {"episodes": len(returns), "steps": sum(lengths)}
        print_json({"out": options.out, **counts, "mean": mean, "returns": returns})
        return 0
    print(f"{options.out}: {len(returns):,} episodes, {sum(lengths):,} steps, mean return {format_number(mean)}")
    if options.progress:
        notice(f"Learn from them with: {shlex.join(['upswing', 'train', name, '--data', options.out])}")
    return 0


@dataclass(frozen=True)
class ExportFlags:
    run: tyro.conf.Positional[str] = required("The run folder.")
    out: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="OUT.onnx")] = required("The file to write.")
    checkpoint: str = option("last", "Which checkpoint to export.")
    mask: bool = option(False, "Take an action mask even though the env gave none in training.")
    greedy: tyro.conf.DisallowNone[bool | None] = option(
        None, "Take the most likely action, rather than drawing one; by default unless it was trained in a contest."
    )
    policy: str | None = option(None, "Which policy, if the run has several.")
    player: str | None = option(None, "Whose moves to make, if a game's policy tells its players apart.")
    json: bool = option(False, "Print the model's inputs and outputs as one line of JSON.")


def export(arguments: Sequence[str]) -> int:
    description = "Write a trained agent as one ONNX file: raw observations in, the env's actions out."
    (options,) = parse("upswing export", description, arguments, ExportFlags)

    from upswing.export import export_onnx

    which: dict[str, Any] = {"checkpoint": options.checkpoint, "policy": options.policy, "player": options.player}
    ports = export_onnx(options.run, options.out, mask=options.mask or None, greedy=options.greedy, **which)
    if options.json:
        print_json({"path": options.out, **ports})
        return 0
    print(f"Wrote {options.out}.")
    for side, described in ports.items():
        print(f"{side}:", *(f"  {name:<16} {form}" for name, form in described.items()), sep="\n")
    return 0
