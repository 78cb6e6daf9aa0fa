"""One game between a person at the terminal and an agent."""

from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from upswing.agents.agent import Agent
from upswing.base.errors import ConfigError
from upswing.envs.protocol import find_mask
from upswing.envs.turns import TurnEnvs
from upswing.nn.spaces.observations import MASK


def play(
    agent: Agent, source: Any, arguments: Mapping[str, Any], person: str | None, *, seed: int | None, greedy: bool
) -> None:
    """The person is shown the env's `ansi` picture if it has one, and otherwise their own observation."""
    names = {str(name): name for name in agent.interface.agents or ()}
    if not agent.interface.takes_turns:
        raise ConfigError("Only a turn-based game can be played at the terminal. To watch this agent, use eval --gif.")
    person = person or next(iter(names))
    if person not in names:
        raise ConfigError(f"--player must be one of {', '.join(names)}, not {person!r}.")
    with closing(_open(agent, source, arguments)) as env:
        agent.interface.require_fit(TurnEnvs([env], owned=False).interface)
        if not isinstance(space := env.action_space(names[person]), Discrete):
            raise ConfigError(f"A move is typed as one number, so the action space must be Discrete, not {space}.")
        env.reset(seed=seed)
        agent.reset(seed=seed)
        print(f"You are {person}. Type the number of a move, or q to stop.")
        earned = 0.0
        for player in env.agent_iter():
            obs, reward, terminated, truncated, info = env.last()
            if player == names[person]:
                earned += reward
                print(f"\n{env.render() if getattr(env, 'render_mode', None) == 'ansi' else _picture(obs)}")
            if terminated or truncated:
                move = None
            elif player != names[person]:
                move = agent.act(obs, player=player, info=info, reward=reward, greedy=greedy)
                print(f"{player} plays {move}.")
            elif (move := _ask(space, find_mask(obs, info, None))) is None:
                print("\nStopped.")
                return
            env.step(move)
        print(f"The game is over. Your return is {earned:g}.")


def _open(agent: Agent, source: Any, arguments: Mapping[str, Any]) -> Any:
    env = agent.make_env(source, **arguments)
    if "ansi" in getattr(env, "metadata", {}).get("render_modes", ()):
        with suppress(ConfigError):  # A factory of the user's may take no such argument.
            env, plain = agent.make_env(source, **{**arguments, "render_mode": "ansi"}), env
            plain.close()
    return env


def _ask(space: Discrete, mask: Any) -> int | None:
    legal = [str(space.start + choice) for choice in (range(space.n) if mask is None else np.flatnonzero(mask))]
    while True:
        try:
            answer = input(f"Your move ({' '.join(legal)}): ").strip()
        except EOFError:
            return None
        if answer in legal:
            return int(answer)
        if answer.lower() in ("q", "quit"):
            return None
        print(f"{answer!r} is not a legal move.")


def _picture(obs: Any) -> str:
    """A board of two planes, the player's own and the other's, is drawn with X and O."""
    if isinstance(obs, Mapping):
        return "\n".join(_picture(part) for key, part in obs.items() if key != MASK)
    if isinstance(obs, np.ndarray) and obs.shape[2:] == (2,) and np.isin(obs, (0, 1)).all():
        return "\n".join(" ".join("X" if own else "O" if other else "." for own, other in row) for row in obs)
    return str(obs)
