"""How well an agent plays, alone or in a match, and how sure that is."""

import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from statistics import NormalDist
from typing import Any, Literal, Self

import numpy as np

from upswing.agents.agent import Agent
from upswing.agents.rules import EndlessEpisodeError, Rule, episodes_of, require_rule
from upswing.agents.sides import MultiPolicyAgent
from upswing.agents.sources.collector import Collector
from upswing.agents.sources.episodes import AgentReturns, mean_measures, mean_over
from upswing.agents.sources.games.collector import MultiPolicyCollector, seats_of
from upswing.agents.sources.protocol import Episode
from upswing.base.errors import ConfigError, EnvError
from upswing.base.settings import checked
from upswing.engines.choice import torch_threads
from upswing.envs.making import compiled, make_envs
from upswing.envs.preparation import CompileEnv, Preparation
from upswing.envs.protocol import Envs
from upswing.envs.variables import playing_here
from upswing.nn import communication
from upswing.nn.spaces.interface import Interface

MAX_ENVS, ROLLOUT_STEPS, MAX_EPISODE_STEPS = 16, 32, 100_000
STEPS_BEFORE_COMPILING = 8192  # Most envs take about as long over these as they take to compile.

Z = NormalDist().inv_cdf(0.975)  # Of a 95% interval.


@dataclass(frozen=True)
class Evaluation:
    """`info` has the mean of each number in the episodes' last infos, and `info_sum` that of its sum over an episode.

    `by_agent` has each named agent's mean return, over the episodes in which it was ours and took part.
    """

    mean: float
    std: float
    greedy: bool
    info: dict[str, float]
    returns: list[float] = dataclasses.field(repr=False)
    lengths: list[int] = dataclasses.field(repr=False)
    by_agent: dict[Any, float] = dataclasses.field(default_factory=dict)
    opponent_returns: list[float] = dataclasses.field(default_factory=list, repr=False)
    info_sum: dict[str, float] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, episodes: Sequence[Episode], greedy: bool, **more: Any) -> Self:
        (info, sums), returns = mean_measures(episodes), [episode.total for episode in episodes]
        spread, lengths = (float(np.mean(returns)), float(np.std(returns))), [episode.length for episode in episodes]
        return cls(*spread, greedy, info, returns, lengths, info_sum=sums, **more)


@playing_here()
def evaluate(
    agent: Agent | Rule,
    env: Any,
    *,
    episodes: int = 100,
    seed: int = 0,
    greedy: bool | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    mute: bool = False,
    max_episode_steps: int = MAX_EPISODE_STEPS,
    opponent: Agent | Literal["random"] | None = None,
    compile_env: CompileEnv = "auto",
) -> Evaluation:
    """Play `episodes` episodes of `env`, which is anything that `Trainer` takes. The agent's memory is untouched.

    `agent` may be a rule, a function from an observation to an action. It gets the episodes that an agent would.

    The env is prepared and wrapped as in training. A team's return is the mean over its agents, and `mute` cuts its
    messages. An episode that outlasts `max_episode_steps` is an error, since an env with no time limit may never end.

    Against an `opponent`, the agent takes each seat in turn, and the returns are its own. Without one it plays all
    seats, and the return of a turn-based game is the first player's.

    Moves are drawn where there is an opponent or the agent `draws` them, and are otherwise the most likely
    ones, unless `greedy` says otherwise. Either way, the same `seed` gives the same episodes.
    """
    episodes, seed = checked("episodes", episodes, int, at_least=1), checked("seed", seed, int, at_least=0)
    # Envs take consecutive seeds, so those of neighbouring evaluations must not start side by side.
    rng, size = np.random.default_rng(seed), min(episodes, MAX_ENVS)
    if not isinstance(agent, Agent):
        require_rule(agent, "evaluate")
        if opponent is not None or mute:
            raise ConfigError("A rule plays a single env, so leave out opponent and mute.")
        how = {"size": size, "seed": int(rng.integers(2**31)), "most_steps": max_episode_steps}
        with closing(episodes_of(agent, env, env_kwargs, Preparation(), **how)) as endless:
            return Evaluation.of(list(islice(endless, episodes)), greedy=True)
    if not (opponent is None or isinstance(opponent, Agent) or (isinstance(opponent, str) and opponent == "random")):
        raise ConfigError(f"opponent must be 'random' or an Agent, as from load(run), not {opponent!r}.")
    if greedy is None:
        greedy = opponent is None and not agent.draws
    if mute:
        agent = muted(agent)
    batch = open_envs(env, env_kwargs, size, agent.interface, agent.preparation, compile_env)
    try:
        agent = fitted(agent, batch.interface)
        seats: list[Any] = [None] if opponent is None else list(_seats(agent, opponent, batch))
        by_seat = []
        with torch_threads(None, next(iter(agent._borrow().values())).policy):
            for number, seat in enumerate(seats[:episodes]):
                collector = _collector(batch, agent, opponent, seat, int(rng.integers(2**31)), greedy)
                by_seat.append(play_episodes(collector, len(range(number, episodes, len(seats))), max_episode_steps))
    finally:
        batch.close()

    kept, returns_of_all = zip(*(by_seat[i % len(seats)][i // len(seats)] for i in range(episodes)), strict=True)
    each = np.array(returns_of_all)
    ours = ~np.isnan(each)
    if opponent is not None:
        ours &= np.resize(seats, each.shape)
    means = zip(agent.interface.agents or (), mean_over(each, ours, axis=0).tolist(), ours.any(0), strict=False)
    by_agent = {name: mean for name, mean, played in means if played}
    theirs = [] if opponent is None else mean_over(each, ~ours).tolist()
    return Evaluation.of(kept, greedy, by_agent=by_agent, opponent_returns=theirs)


def open_envs(
    env: Any, arguments: Mapping[str, Any] | None, size: int, like: Interface, how: Preparation, wanted: CompileEnv
) -> Envs:
    batch = make_envs(env, arguments, size, max_agents=like.slots if like.agents is None else None, preparation=how)
    return compiled(batch, checked("compile_env", wanted, CompileEnv), delay=STEPS_BEFORE_COMPILING)


def fitted(agent: Agent, env: Interface) -> Agent:
    """The agent, or a copy that takes sets of the env's size. An env that fits neither is refused."""
    if not isinstance(agent, MultiPolicyAgent) and (policy := agent._policy.fitted_to(env)) is not agent._policy:
        agent = agent._with(policy)
    agent.interface.require_fit(env)
    return agent


def _seats(agent: Agent, opponent: Agent | str, batch: Envs) -> np.ndarray:
    if len(batch.interface.agents or ()) < 2:
        raise ConfigError("An opponent needs a game of two or more named agents, and this env is none.")
    if isinstance(opponent, str):
        return seats_of(batch.interface, agent._borrow())
    try:
        opponent.interface.require_fit(batch.interface)
    except EnvError as error:
        raise EnvError(f"The opponent does not fit this game. {error}") from None
    return seats_of(batch.interface, agent._borrow(), opponent._borrow())


def _collector(
    batch: Envs, agent: Agent, opponent: Agent | str | None, seat: Any, seed: int, greedy: bool
) -> Collector:
    if opponent is None and len(agent._borrow()) == 1 and not batch.interface.takes_turns:
        return Collector(
            batch, next(iter(agent._borrow().values())), ROLLOUT_STEPS, seed, greedy=greedy, learning=False
        )
    engines = [*agent._borrow().values(), *(opponent._borrow().values() if isinstance(opponent, Agent) else ())]
    collector = MultiPolicyCollector(
        batch, [engine.policy.network for engine in engines], ROLLOUT_STEPS, seed, learning=False
    )
    plays = np.ones_like(collector.ours)
    if opponent is not None:
        plays[:] = collector.ours[:] = seat
    collector.seat(agent._borrow(), plays, greedy=greedy)
    if isinstance(opponent, Agent):
        collector.seat(opponent._borrow(), ~plays, greedy=greedy)
    elif opponent:
        collector.seat_random(~plays)
    return collector


def play_episodes(collector: Collector, count: int, most_steps: int) -> list[tuple[Episode, np.ndarray]]:
    """`count` episodes, with each agent's return."""
    size, scores = collector.batch.size, AgentReturns(collector.rollout)
    # Each env owes a fixed share. Taking the first episodes to end would favour the short ones.
    owed = [math.ceil((count - b) / size) for b in range(size)]
    played: list[list[tuple[Episode, np.ndarray]]] = [[] for _ in owed]
    while waiting := [b for b, share in enumerate(owed) if len(played[b]) < share]:
        rollout = collector.collect()
        if rollout.age_before[waiting].max() > most_steps:
            raise EndlessEpisodeError.after(most_steps, ", or raise evaluate's max_episode_steps")
        for episode, returns in zip(collector.episodes, scores.add(rollout), strict=True):
            played[episode.env].append((episode, returns))
    return [played[i % size][i // size] for i in range(count)]


def muted(agent: Agent) -> Agent:
    """A copy of a team whose agents hear nothing."""
    if isinstance(agent, MultiPolicyAgent):
        return MultiPolicyAgent(agent.interface, {name: muted(side) for name, side in agent.sides.items()})
    if agent.policy.network.comm is None:
        raise ConfigError("This agent sends no messages, so there is nothing to mute.")
    communication.mute(policy := copy.deepcopy(agent.policy))
    return agent._with(policy)


@dataclass(frozen=True)
class Match:
    """The first player's results, with 95% intervals. It wins a game if it earns more than its opponents' mean."""

    games: int
    wins: int
    draws: int
    losses: int
    score: float  # The share of the points, with a draw as half.
    score_interval: tuple[float, float]
    mean_return: float
    return_interval: tuple[float, float]
    by_agent: dict[str, float]

    @classmethod
    def of(cls, played: Evaluation) -> Self:
        games, outcomes = len(played.returns), np.sign(np.subtract(played.returns, played.opponent_returns))
        wins, draws, losses = (int(np.count_nonzero(outcomes == outcome)) for outcome in (1, 0, -1))
        score = (wins + draws / 2) / games
        # Wilson's interval, which stays honest when every game is won. Draws only make it wider than it need be.
        centre, spread = games * score + Z**2 / 2, Z * math.sqrt(games * score * (1 - score) + Z**2 / 4)
        points = (centre - spread) / (games + Z**2), (centre + spread) / (games + Z**2)
        error = Z * played.std / math.sqrt(games - 1)
        by_agent = {str(agent): mean for agent, mean in played.by_agent.items()}
        returns = played.mean - error, played.mean + error
        return cls(games, wins, draws, losses, score, points, played.mean, returns, by_agent)
