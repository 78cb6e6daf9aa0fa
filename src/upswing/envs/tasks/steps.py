"""The calls that make up one step of a batch of tasks, on the arrays of one rollout."""

import numpy as np

from upswing.compiler.kernels import stepping
from upswing.compiler.kernels.jit import Array
from upswing.compiler.program import PerStep
from upswing.envs.rollout import Rollout
from upswing.envs.tasks import loops
from upswing.envs.tasks.forms import player_names, player_space
from upswing.envs.tasks.rules import Rules
from upswing.envs.tasks.runners import Runner
from upswing.envs.tasks.task import TeamTask, TurnTask
from upswing.nn.spaces.interface import Interface


def interface_of(task: Rules) -> Interface:
    """The same as that of the task's `env()`, so that an agent of either plays both."""
    seen, actions, world = (task.observation_space,), (task.action_space,), len(task.state)
    if isinstance(task, TurnTask):
        count = task.players
        return Interface((player_space(task),) * count, actions * count, True, player_names(count), True, world)
    if isinstance(task, TeamTask):
        names = None if task.most_arrivals else tuple(f"agent_{i}" for i in range(task.slots))
        return Interface(seen * task.slots, actions * task.slots, True, names, world_size=world)
    return Interface(seen, actions)


class TaskSteps:
    """`action [B, A, K]` is what the task is given, and `info [T, B, names]` what it said where an episode ended."""

    def __init__(
        self, task: Rules, rollout: Rollout, states: Array, ages: Array, limit: int, rng: np.random.Generator
    ) -> None:
        self._task, self._rollout, self._states, self._ages, self._limit, self._rng = (
            task, rollout, states, ages, limit, rng
        )  # fmt: skip
        self._obs = rollout.observations.part(rollout.observations.leaves()[0], rollout.obs, rollout.pixels)
        self._outcome = np.zeros((rollout.steps, rollout.envs, stepping.OUTCOMES), np.bool_)
        self.action = np.zeros(rollout.action.shape[1:])
        self.info = np.zeros((rollout.steps, rollout.envs, len(task.info)))

    def part(self, envs: slice, rng: np.random.Generator) -> "TaskSteps":
        """The same for some of the envs, which draw from `rng`."""
        part = TaskSteps(self._task, self._rollout.part(envs), self._states[envs], self._ages[envs], self._limit, rng)
        part._outcome, part.action, part.info = self._outcome[:, envs], self.action[envs], self.info[:, envs]
        return part

    def begin(self, run: Runner) -> None:
        """Start every env in row 0. These calls are for step 0 alone."""
        self._obs[0], self._rollout.valid[0], self._rollout.start[0] = 0, False, True
        self._restart(run, np.ones(len(self._states), np.bool_), 0)

    def step(self, run: Runner) -> None:
        """Take `action[t]`, and write step t's rewards and ends, row t + 1 and the final row."""
        rollout, layout, ended = self._rollout, self._rollout.actions, PerStep(self._rollout.ended)
        mapping = np.stack([layout.shift, layout.scale, layout.low, layout.high, layout.whole])
        run.add(stepping.map_actions, PerStep(rollout.action), mapping, self.action)
        (self._move if rollout.interface.takes_turns else self._act)(run)
        self._show_world(run, rollout.final(0))
        self._restart(run, ended, 1)

    def first_fault(self) -> tuple[int, int, int] | None:
        """The step, the env and the kind of the earliest fault."""
        faults = self._outcome[..., stepping.RAISED :]
        if not faults.any():
            return None
        t, b, kind = np.argwhere(faults)[0].tolist()
        return t, b, stepping.RAISED + kind

    def _act(self, run: Runner) -> None:
        """All agents that are present act at once."""
        rollout, obs, final = self._rollout, self._obs, self._rollout.final(0)
        run.add(stepping.open_row, *_per_step(rollout.valid, rollout.valid[1:], obs[1:]))
        results = _per_step(obs[1:], rollout.reward, rollout.valid[1:], rollout.terminated)
        around = loops.step_team if rollout.interface.is_team else loops.step_agent
        run.loop(around, "step", self._states, self.action, *results, self._rng, PerStep(self._outcome))
        self._locate(run, 1)
        self._count(run)
        flags = (array[row:] for row in (1, final) for array in (rollout.valid, rollout.start))
        ends = rollout.terminated, rollout.truncated
        run.add(stepping.set_flags, *_per_step(self._outcome, rollout.ended, rollout.valid, *ends, *flags))
        for shown in (obs, rollout.position):
            if shown.size:
                run.add(stepping.set_aside, *_per_step(rollout.ended, shown[1:], shown[final:]))

    def _move(self, run: Runner) -> None:
        """One player moves."""
        rollout, final, outcome = self._rollout, self._rollout.final(0), PerStep(self._outcome)
        results = _per_step(rollout.reward, rollout.valid, rollout.valid[1:])
        run.loop(loops.step_game, "step", self._states, self.action, *results, self._rng, outcome)
        self._count(run)
        flags = rollout.terminated, rollout.truncated, rollout.valid[1:], rollout.start[1:], rollout.valid[final:]
        run.add(stepping.end_games, outcome, *_per_step(rollout.ended, *flags))
        self._ask_players(run, "observe", final, self._obs)

    def _count(self, run: Runner) -> None:
        outcome, ended, info = _per_step(self._outcome, self._rollout.ended, self.info)
        run.add(stepping.count_step, outcome, self._ages, self._limit, ended, self._states, info)

    def _restart(self, run: Runner, ended: Array | PerStep, row: int) -> None:
        """Reset the envs that have `ended`, and complete row `t + row`."""
        rollout, interface, outcome = self._rollout, self._rollout.interface, PerStep(self._outcome)
        around = (
            loops.reset_game if interface.takes_turns else loops.reset_team if interface.is_team else loops.reset_agent
        )
        shown = _per_step(self._obs[row:], rollout.valid[row:])
        run.loop(around, "reset", ended, self._states, *shown, self._rng, outcome)
        if interface.takes_turns:
            self._ask_players(run, "observe", row, self._obs)
        if self._task.mask:
            self._mask(run, row)
        self._locate(run, row)
        self._show_world(run, row)

    def _mask(self, run: Runner, row: int) -> None:
        rollout, outcome = self._rollout, PerStep(self._outcome)
        if rollout.interface.takes_turns:
            self._ask_players(run, "mask", row, rollout.legal)
        else:
            legal = rollout.legal[row:] if rollout.interface.is_team else rollout.legal[row:, :, 0]
            run.add(stepping.forbid_all, PerStep(rollout.legal[row:]))
            run.loop(loops.fill_each_env, "mask", self._states, PerStep(legal), outcome)
        shown = _per_step(rollout.valid[row:], rollout.legal[row:])
        run.add(stepping.check_masks, *shown, rollout.actions.choices, outcome)

    def _ask_players(self, run: Runner, role: str, row: int, out: Array) -> None:
        arrays = _per_step(self._rollout.valid[row:], out[row:], self._outcome)
        run.loop(loops.fill_each_player, role, self._states, *arrays)

    def _locate(self, run: Runner, row: int) -> None:
        if self._rollout.position.shape[-1]:
            arrays = _per_step(self._rollout.position[row:], self._outcome)
            run.loop(loops.fill_each_env, "locate", self._states, *arrays)

    def _show_world(self, run: Runner, row: int) -> None:
        if self._rollout.world.size:
            run.add(stepping.show_states, self._states, PerStep(self._rollout.world[row:]))


def _per_step(*arrays: Array) -> list[PerStep]:
    return [PerStep(array) for array in arrays]
