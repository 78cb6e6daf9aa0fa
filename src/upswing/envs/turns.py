"""PettingZoo turn-based (AEC) envs, in which a step is one move."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from upswing.base.errors import EnvError
from upswing.base.guards import Alerts
from upswing.envs.copying import Copier
from upswing.envs.protocol import as_reward, observe, observe_last
from upswing.envs.rollout import Rollout
from upswing.envs.world_state import PettingZooEnvs, WorldState
from upswing.nn.spaces.interface import Interface


class TurnEnvs(PettingZooEnvs):
    def __init__(self, envs: Sequence[Any], *, owned: bool) -> None:
        env, names = envs[0], tuple(getattr(envs[0], "possible_agents", None) or ())
        if not names:
            raise EnvError("The turn-based env has no possible_agents. List every player that may take part there.")
        spaces = tuple(map(env.observation_space, names)), tuple(map(env.action_space, names))
        interface = Interface(*spaces, is_team=True, agents=names, takes_turns=True)
        world, alerts = WorldState(env, interface), Alerts()
        adapters = [TurnAdapter(env, b, names, world, alerts) for b, env in enumerate(envs)]
        super().__init__(envs, adapters, interface, world, owned=owned)


class TurnAdapter:
    """The slots are `possible_agents`. In each row one is `valid`, the mover, and only it is shown anything.

    A step writes every player's reward, so that the sum between two of a player's moves is what `last()` gives.
    A player's episode ends, with one flag, in the step after which the env has it step with None. If it was
    truncated, its last observation is in that step's final row, also while others play on.
    """

    def __init__(self, env: Any, b: int, names: Sequence[Any], world: WorldState, alerts: Alerts) -> None:
        self._env, self._b, self._world, self._alerts = env, b, world, alerts
        self._slots = {name: slot for slot, name in enumerate(names)}

    def reset(self, rollout: Rollout, row: int, seed: int | None = None) -> None:
        self._play_on(rollout, row, None, None, seed)

    def step(self, rollout: Rollout, t: int) -> None:
        slot = self._mover
        self._paid[slot] = 0.0
        self._play_on(rollout, t + 1, t, rollout.actions.for_one(rollout.action[t, self._b, slot], slot), None)

    def step_in_python(self, copier: Copier, t: int, actions: Sequence[Any]) -> None:
        self._paid[self._mover] = 0.0
        self._play_on(copier.rollout, t + 1, t, actions[self._mover], None)

    def _play_on(self, rollout: Rollout, row: int, t: int | None, action: Any, seed: int | None) -> None:
        """Take step t's move, see off those who have ended, and show `row` to the next who must move.

        Without a step, or once the game is over, a new one begins. Whatever that pays or ends before its first move
        counts as that move's doing. It is one loop, so that each of the env's methods is compiled once.
        """
        env, is_over = self._env, t is None
        while True:
            if is_over:
                self._begin(rollout, row, seed)
            else:
                env.step(action)
            is_over = not self._collect_rewards(rollout, t)
            if is_over and t is None:
                raise EnvError("The game is over before its first move. Have reset deal again until someone can move.")
            is_shown = not is_over and self._ask_next(rollout, row, t)
            if t is not None and (is_over or is_shown):
                self._write_step(rollout, t, is_over)
                t = None
            if is_shown:
                return
            action = None

    def _begin(self, rollout: Rollout, row: int, seed: int | None) -> None:
        self._env.reset(seed=seed)
        self._unwritten = np.zeros(len(self._slots))  # Rewards on their way to the rollout.
        self._paid = [0.0] * len(self._slots)  # Each player's rewards since its last move.
        self._playing: list[Any] = []
        self._last_infos: dict[Any, Any] = {}  # Of those who have ended.
        self._endings: list[tuple[int, bool, Any]] = []  # Slot, whether it terminated, and its last observation.
        rollout.start[row, self._b] = True

    def _ask_next(self, rollout: Rollout, row: int, t: int | None) -> bool:
        """Whether the player whose turn it is must move, and so has been shown `row`."""
        player = self._env.agent_selection
        if player in self._last_infos:
            raise EnvError(
                f"Player {player!r} has the turn again {rollout.at_row(row, self._b)}, after its episode ended. "
                "When a player that has ended steps with None, call self._was_dead_step(action)."
            )
        obs, reward, terminated, truncated, info = self._env.last()
        self._reconcile_reward(player, as_reward(reward, rollout, t or 0, self._b, self._slot(player)))
        if terminated or truncated:
            self._end(rollout, t, player, bool(terminated), obs, info)
            return False
        self._show(rollout, row, player, obs, info)
        return True

    def _write_step(self, rollout: Rollout, t: int, is_over: bool) -> None:
        b = self._b
        rollout.reward[t, b], self._unwritten[:] = self._unwritten, 0
        for slot, terminated, obs in self._endings:
            rollout.terminated[t, b, slot], rollout.truncated[t, b, slot] = terminated, not terminated
            if not terminated:
                rollout.valid[rollout.final(t), b, slot] = True
                observe_last(rollout, t, rollout.final(t), b, slot, obs)
        self._endings.clear()
        if is_over:
            rollout.ended[t, b] = True
            for player, info in self._last_infos.items():
                rollout.measures.note((t, b, self._slots[player]), info)

    def _collect_rewards(self, rollout: Rollout, t: int | None) -> bool:
        """Collect what the env's last call paid, and say whether anyone is still in the game."""
        env = self._env
        for player, reward in env.rewards.items():
            if player not in self._last_infos:
                self._pay(slot := self._slot(player), as_reward(reward, rollout, t or 0, self._b, slot))
        # Some envs drop players without the step with None.
        for player in sorted((each for each in self._playing if each not in env.agents), key=self._slot):
            terminated = bool(env.terminations.get(player))
            self._end(
                rollout, t, player, terminated, None if terminated else env.observe(player), env.infos.get(player)
            )
        self._playing = list(env.agents)
        return bool(self._playing)

    def _reconcile_reward(self, player: Any, reward: float) -> None:
        """`last()` has the last word on what a player has earned since its last move."""
        slot = self._slots[player]
        if not math.isfinite(self._paid[slot]) or math.isclose(reward, self._paid[slot], rel_tol=1e-4, abs_tol=1e-6):
            return
        self._alerts.warn(
            "rewards-disagree",
            f"last() gives player {player!r} {reward:g}, but env.rewards added up to {self._paid[slot]:g} since its "
            "last move. Training follows last(). In each step, set the mover's _cumulative_rewards to 0, set every "
            "entry of rewards, and call _accumulate_rewards(); pettingzoo.test.api_test checks this.",
        )
        self._pay(slot, reward - self._paid[slot])

    def _pay(self, slot: int, reward: float) -> None:
        self._paid[slot] += reward
        self._unwritten[slot] += reward

    def _end(self, rollout: Rollout, t: int | None, player: Any, terminated: bool, obs: Any, info: Any) -> None:
        # The first to be cut off sees the world as the move left it, before the steps with None empty it.
        if t is not None and not terminated and all(over for _, over, _ in self._endings):
            self._show_world(rollout, rollout.final(t))
        self._endings.append((self._slots[player], terminated, None if terminated else copy.deepcopy(obs)))
        self._last_infos[player] = copy.copy(info)
        self._playing = [each for each in self._playing if each != player]

    def _show(self, rollout: Rollout, row: int, player: Any, obs: Any, info: Any) -> None:
        self._mover = self._slots[player]
        rollout.valid[row, self._b] = False
        rollout.valid[row, self._b, self._mover] = True
        observe(rollout, row, self._b, self._mover, obs, info)
        self._show_world(rollout, row)

    def _show_world(self, rollout: Rollout, row: int) -> None:
        if rollout.world.shape[-1]:
            seen = ((self._slot(player), self._env.observe(player)) for player in self._env.agents)
            self._world.write(rollout, row, self._b, self._env, seen)

    def _slot(self, player: Any) -> int:
        if player not in self._slots:
            raise EnvError(f"Player {player!r} appeared in env {self._b}, but possible_agents is {list(self._slots)}.")
        return self._slots[player]
