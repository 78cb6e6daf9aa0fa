"""Batches of a team's or a game's task. Their adapters call its functions directly, with no dicts of agents between."""

import math
from typing import Any

import numpy as np

from upswing.base.errors import EnvError
from upswing.envs.protocol import observe, observe_last
from upswing.envs.rollout import POSITION_SIZE, Rollout
from upswing.envs.serial import SerialEnvs
from upswing.envs.tasks import forms
from upswing.envs.tasks.rules import Array
from upswing.envs.tasks.task import TeamTask, TurnTask
from upswing.nn.spaces.interface import Interface


def task_envs(task: TeamTask | TurnTask, size: int) -> SerialEnvs:
    """Its interface is that of the task's `env()`, so that an agent of either plays both."""
    actions, world = (task.action_space,), len(task.state)
    adapters: list[Any]
    if isinstance(task, TurnTask):
        count, adapters = task.players, [TurnTaskAdapter(task, b) for b in range(size)]
        seen, names = (forms.player_space(task),), forms.player_names(count)
        interface = Interface(seen * count, actions * count, True, names, True, world)
    else:
        count, adapters = task.slots, [TeamTaskAdapter(task, b) for b in range(size)]
        agents = None if task.most_arrivals else tuple(f"agent_{i}" for i in range(count))
        interface = Interface((task.observation_space,) * count, actions * count, True, agents, world_size=world)
    return SerialEnvs(adapters, adapters, interface, owned=False)


class _TaskAdapter:
    def __init__(self, task: Any, b: int) -> None:
        self.task, self._b = task, b
        self.state, self.age, self.np_random = np.array(task.state, np.float64), 0, np.random.default_rng()

    def _begin(self, rollout: Rollout, row: int, seed: int | None) -> None:
        if seed is not None:
            self.np_random = np.random.default_rng(seed)
        self.age, rollout.start[row, self._b] = 0, True

    def _show_world(self, rollout: Rollout, row: int) -> None:
        if rollout.world.shape[-1]:
            rollout.world[row, self._b] = self.state

    def _end(self, rollout: Rollout, t: int) -> None:
        rollout.ended[t, self._b] = True
        self._show_world(rollout, rollout.final(t))

    def _measure(self, rollout: Rollout, t: int) -> None:
        if self.task.info:
            for slot in range(rollout.reward.shape[2]):
                rollout.measures.note((t, self._b, slot), forms.named_state(self.task, self.state))


class TeamTaskAdapter(_TaskAdapter):
    """Who is present is kept in the rollout alone."""

    def reset(self, rollout: Rollout, row: int, seed: int | None = None) -> None:
        task = self.task
        if rollout.neighbours.shape[-1] or (rollout.position.shape[-1] and task.locate is None):
            raise EnvError("This task gives CommNet no neighbours, and a range only if it has `locate`.")
        self._begin(rollout, row, seed)
        obs, present = forms.blank_observation(task, task.slots), np.zeros(task.slots, np.bool_)
        task.reset(self.state, obs, present, self.np_random)
        self._show(rollout, row, obs, present)

    def step(self, rollout: Rollout, t: int) -> None:
        task, b = self.task, self._b
        action = np.empty((task.slots, math.prod(task.action_space.shape)))
        for slot in range(task.slots):
            action[slot] = np.ravel(rollout.actions.for_one(rollout.action[t, b, slot]))
        acted, obs, reward = rollout.valid[t, b], forms.blank_observation(task, task.slots), np.zeros(task.slots)
        present, left = acted.copy(), np.zeros(task.slots, np.bool_)
        action = forms.as_action(task, action)
        over, cut = forms.take_step(task, self.state, action, obs, reward, present, left, self.np_random)
        self.age += 1
        self._measure(rollout, t)

        has_ended = over or cut or self.age == task.max_steps
        row = rollout.final(t) if has_ended else t + 1
        rollout.reward[t, b], rollout.terminated[t, b] = reward, acted & (left | bool(over))
        rollout.start[row, b] = present & (left | ~acted)
        if not has_ended:
            self._show(rollout, row, obs, present)
            return
        rollout.truncated[t, b], rollout.valid[row, b] = acted & ~rollout.terminated[t, b], present
        for slot in range(task.slots):
            observe_last(rollout, t, row, b, slot, forms.in_space(obs[slot], task.observation_space))
        self._locate(rollout, row)
        self._end(rollout, t)
        self.reset(rollout, t + 1)

    def _show(self, rollout: Rollout, row: int, obs: Array, present: Array) -> None:
        task, b = self.task, self._b
        rollout.valid[row, b] = present
        legal = forms.legal_choices(task, self.state, rows=(task.slots,)) if task.mask else None
        for slot in range(task.slots):
            mask = legal[slot] if legal is not None and present[slot] else None
            observe(rollout, row, b, slot, forms.in_space(obs[slot], task.observation_space), None, mask)
        self._locate(rollout, row)
        self._show_world(rollout, row)

    def _locate(self, rollout: Rollout, row: int) -> None:
        if rollout.position.shape[-1]:
            position = np.zeros((self.task.slots, POSITION_SIZE), np.float32)
            self.task.locate(self.state, position)
            rollout.position[row, self._b] = position


class TurnTaskAdapter(_TaskAdapter):
    """Whose turn it is, is kept in the rollout alone."""

    def reset(self, rollout: Rollout, row: int, seed: int | None = None) -> None:
        self._begin(rollout, row, seed)
        self._give_turn(rollout, row, self.task.reset(self.state, self.np_random))

    def step(self, rollout: Rollout, t: int) -> None:
        task, b = self.task, self._b
        player, reward = int(rollout.valid[t, b].argmax()), np.zeros(task.players)
        action = np.array(rollout.actions.for_one(rollout.action[t, b, player]), np.float64).ravel()
        following, over = forms.take_step(
            task, self.state, player, forms.as_action(task, action), reward, self.np_random
        )
        self.age += 1
        rollout.reward[t, b] = reward
        if not (over or self.age == task.max_steps):
            self._give_turn(rollout, t + 1, following)
            return
        final = rollout.final(t)
        rollout.terminated[t, b] = bool(over)
        rollout.truncated[t, b] = rollout.valid[final, b] = not over
        for each in range(0 if over else task.players):
            observe_last(rollout, t, final, b, each, self._observe(each))
        self._measure(rollout, t)
        self._end(rollout, t)
        self.reset(rollout, t + 1)

    def _give_turn(self, rollout: Rollout, row: int, player: Any) -> None:
        task, b = self.task, self._b
        if np.ndim(player) or not 0 <= player < task.players:
            where = rollout.at_row(row, b)
            raise EnvError(f"The task gives the turn to no player {where}. Return a number under {task.players}.")
        player = int(player)
        rollout.valid[row, b] = False
        rollout.valid[row, b, player] = True
        mask = forms.legal_choices(task, self.state, player) if task.mask else None
        observe(rollout, row, b, player, self._observe(player), None, mask)
        self._show_world(rollout, row)

    def _observe(self, player: int) -> Any:
        seen = forms.seen_by(self.task, self.state, player)
        return seen if self.task.mask is None else {"observation": seen}
