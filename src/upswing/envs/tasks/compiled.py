"""A batch of one `Task` or `TeamTask`, stepped by a kernel. The plain twins are `TaskEnv` and `TeamTaskEnv`."""

from typing import Any

import numpy as np
from numba.core.errors import NumbaError

from upswing.base.errors import EnvError
from upswing.data.rollout import Rollout
from upswing.envs.tasks import loops
from upswing.envs.tasks.task import Task, TeamTask
from upswing.kernels import elementwise, stepping
from upswing.kernels.compile import Array
from upswing.kernels.program import PerStep, Program
from upswing.spaces.interface import Interface


class CompiledEnvs:
    """`program` takes one step of every env, so an engine can join it to its own and run a whole rollout."""

    def __init__(self, task: Task | TeamTask, size: int, max_steps: int | None = None) -> None:
        self.task, self.size, self.identity = task, size, id(self)
        self._limit = min(filter(None, (max_steps, task.max_steps)), default=0)
        slots, names = 1, None
        if isinstance(task, TeamTask):
            slots = task.slots
            names = None if task.most_arrivals else tuple(f"agent_{i}" for i in range(slots))
        is_team = isinstance(task, TeamTask)
        self.interface = Interface((task.observation_space,) * slots, (task.action_space,) * slots, is_team, names)
        self._states = np.tile(np.array(task.state, np.float64), (size, 1))
        self._ages = np.zeros(size, np.int64)
        self._rng = np.random.default_rng(0)

    def reset(self, rollout: Rollout, seed: int) -> None:
        task, locate = self.task, getattr(self.task, "locate", None)
        if rollout.neighbours.shape[-1] or (rollout.position.shape[-1] and not locate):
            raise EnvError("This task gives CommNet no neighbours, and a range only if it has `locate`.")
        self._rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state
        self._ages[:] = 0
        obs = rollout.obs[..., rollout.observations.leaves()[0].columns]
        obs[0], rollout.valid[0] = 0, isinstance(task, Task)
        # In plain Python, so that a slip in `reset` shows with its own traceback.
        for b, state in enumerate(self._states):
            shown = (obs[0, b, 0],) if isinstance(task, Task) else (obs[0, b], rollout.valid[0, b])
            task.reset(state, *shown, self._rng)
            if locate and rollout.position.shape[-1]:
                locate(state, rollout.position[0, b])
        try:
            self.program = self._record(rollout, obs)
        except NumbaError as error:
            lines = [line for line in str(error).splitlines() if line.strip() and not line.startswith("Failed in")]
            cause = "\n".join(lines[: next((i for i, line in enumerate(lines) if line.startswith("During")), 12)])
            raise EnvError(
                f"Numba cannot compile the task:\n{cause}\nKeep to numbers, NumPy arrays and `math`, and mark "
                "helper functions with @numba.extending.register_jitable."
            ) from None

    def step(self, rollout: Rollout, t: int) -> None:
        self.program.run(t, t + 1)

    def finish(self, rollout: Rollout) -> None:
        """What Python must do once the rollout's steps have run."""
        if (failed := self._outcome[..., stepping.FAILED]).any():
            t, b = np.argwhere(failed)[0].tolist()
            failed[:] = False
            raise EnvError(
                f"The task raised an exception {rollout.at_step(t, b)}, perhaps an index out of range. "
                "Compiled code keeps no traceback: run `task.env()` to see one."
            )
        if self.task.info:
            for t, b in np.argwhere(rollout.ended).tolist():
                rollout.infos[t, b] = dict(zip(self.task.info, self._info[t, b].tolist(), strict=True))

    def set_progress(self, progress: float) -> None:
        if self.task.schedule:
            self.task.schedule(self._states, progress)

    def state(self) -> dict[str, Any]:
        return {"states": self._states, "ages": self._ages, "rng": self._rng.bit_generator.state}

    def load_state(self, state: dict[str, Any]) -> None:
        self._states[:], self._ages[:], self._rng.bit_generator.state = (
            state["states"],
            state["ages"],
            state["rng"],
        )

    def close(self) -> None:
        pass

    def _record(self, rollout: Rollout, obs: Array) -> Program:
        task, layout, states, final = self.task, rollout.actions, self._states, rollout.final(0)
        self._info = np.zeros((rollout.steps, self.size, len(task.info)))
        self._outcome = np.zeros((rollout.steps, self.size, 3), np.bool_)
        mapping, mapped = (
            np.stack([layout.shift, layout.scale, layout.low, layout.high, layout.whole]),
            np.zeros(rollout.action.shape[1:]),
        )
        outcome, ended, acted, present = map(PerStep, (self._outcome, rollout.ended, rollout.valid, rollout.valid[1:]))
        results = map(PerStep, (obs[1:], rollout.reward, rollout.valid[1:], rollout.terminated))
        step_all, reset_ended = (loops.for_teams if self.interface.is_team else loops.for_agents)(task.step, task.reset)
        locating = Program()
        if rollout.position.shape[-1] and isinstance(task, TeamTask):
            locating.add(loops.for_positions(task.locate), states, PerStep(rollout.position[1:]))

        program = Program()
        program.add(stepping.before_step, PerStep(rollout.action), mapping, mapped, acted, present)
        program.add_per_step(elementwise.clear, obs[1:].reshape(len(obs) - 1, -1, obs.shape[-1], copy=False))
        program.add(step_all, states, mapped, *results, self._rng, outcome)
        program.extend(locating)
        program.add(stepping.count_step, outcome, self._ages, self._limit, ended, states, PerStep(self._info))
        flags = (array[row:] for row in (1, final) for array in (rollout.valid, rollout.start))
        program.add_per_step(
            stepping.set_flags,
            self._outcome,
            rollout.ended,
            rollout.valid,
            rollout.terminated,
            rollout.truncated,
            *flags,
        )
        for shown in (obs, rollout.position):
            if shown.size:
                program.add_per_step(stepping.set_aside, rollout.ended, shown[1:], shown[final:])
        program.add(reset_ended, ended, states, PerStep(obs[1:]), present, self._rng, outcome)
        program.extend(locating)
        return program
