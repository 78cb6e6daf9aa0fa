"""How well an agent plays."""

import copy
import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from upswing.agents.agent import Agent
from upswing.base.errors import ConfigError, EnvError
from upswing.config.fields import checked
from upswing.data.source import Episode
from upswing.engines.threads import torch_threads
from upswing.envs.making import make_envs
from upswing.nn import Communication
from upswing.sources.collector import Collector, mean_info

MAX_ENVS, STRETCH, MAX_EPISODE_STEPS = 16, 32, 100_000


class EndlessEpisodeError(EnvError):
    """An episode outlasted what an evaluation waits for."""


@dataclass(frozen=True)
class Evaluation:
    """`info` has the mean of each number in the episodes' last infos."""

    mean: float
    std: float
    greedy: bool
    info: dict[str, float]
    returns: list[float] = dataclasses.field(repr=False)
    lengths: list[int] = dataclasses.field(repr=False)


def evaluate(
    agent: Agent,
    env: Any,
    *,
    episodes: int = 100,
    seed: int = 0,
    greedy: bool = True,
    env_kwargs: Mapping[str, Any] | None = None,
    mute: bool = False,
    max_episode_steps: int = MAX_EPISODE_STEPS,
) -> Evaluation:
    """Play `episodes` episodes of `env`, which is anything that `Trainer` takes. The agent's memory is untouched.

    The env is prepared and wrapped as in training. A team's return is the mean over its agents, and `mute` cuts its
    messages. An episode that outlasts `max_episode_steps` is an error, since an env with no time limit may never end.
    """
    episodes, seed = checked("episodes", episodes, int, at_least=1), checked("seed", seed, int, at_least=0)
    if not isinstance(agent, Agent):
        raise ConfigError(f"evaluate takes an Agent, not a {type(agent).__name__}. Use trainer.agent() or load(run).")
    interface = agent.policy.interface
    batch = make_envs(
        env,
        env_kwargs,
        min(episodes, MAX_ENVS),
        max_agents=interface.slots if interface.agents is None else None,
        preparation=agent.preparation,
    )
    try:
        interface.require_fit(batch.interface)
        # Each env owes a fixed share. Taking the first episodes to end would favour the short ones.
        owed = [math.ceil((episodes - b) / batch.size) for b in range(batch.size)]
        played: list[list[Episode]] = [[] for _ in owed]
        with torch_threads(None, agent.policy):
            # Envs take consecutive seeds, so those of neighbouring evaluations must not start side by side.
            first_seed = int(np.random.default_rng(seed).integers(2**31))
            collector = Collector(
                batch, (muted(agent) if mute else agent).engine, STRETCH, first_seed, greedy=greedy, learning=False
            )
            while waiting := [b for b, share in enumerate(owed) if len(played[b]) < share]:
                if collector.collect().age_before[waiting].max() > max_episode_steps:
                    raise EndlessEpisodeError(
                        f"An episode has not ended after {max_episode_steps:,} steps. Give the env a time limit, "
                        "such as env_kwargs={'max_episode_steps': 1000}, or raise evaluate's max_episode_steps."
                    )
                for episode in collector.episodes:
                    played[episode.env].append(episode)
    finally:
        batch.close()

    kept = [played[i % batch.size][i // batch.size] for i in range(episodes)]
    returns, lengths = [episode.total for episode in kept], [episode.length for episode in kept]
    return Evaluation(float(np.mean(returns)), float(np.std(returns)), greedy, mean_info(kept), returns, lengths)


def muted(agent: Agent) -> Agent:
    """A copy of a team whose agents hear nothing."""
    if agent.policy.network.comm is None:
        raise ConfigError("This agent sends no messages, so there is nothing to mute.")
    policy = copy.deepcopy(agent.policy)
    for module in policy.modules():
        if isinstance(module, Communication):
            module.muted = True
    return Agent(policy, masked=agent.masked, preparation=agent.preparation)
