"""A batch of one `Task` or `TeamTask`, stepped by a kernel. The plain twins are `TaskEnv` and `TeamTaskEnv`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.core.errors import NumbaError

from upswing.base.errors import EnvError
from upswing.envs.task import Task, TeamTask
from upswing.kernels.compile import Array, Kernel
from upswing.kernels.program import PerStep, Program
from upswing.rollout import Rollout
from upswing.spaces.interface import Interface


class CompiledBatch:
    """`program` takes one step of every env, so an engine can join it to its own and run a whole rollout."""

    def __init__(self, task: Task | TeamTask, size: int, max_steps: int | None = None) -> None:
        self.task, self.size = task, size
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
        self.program = self._record(rollout, obs)

    def step(self, rollout: Rollout, t: int) -> None:
        self.program.run(t, t + 1)

    def finish(self, rollout: Rollout) -> None:
        """What Python must do once the rollout's steps have run."""
        if self._failed.any():
            t, b = np.argwhere(self._failed)[0].tolist()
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
        self._info = np.zeros((rollout.steps, self.size, len(self.task.info)))
        self._failed = np.zeros((rollout.steps, self.size), np.bool_)
        layout, final = rollout.actions, rollout.final(0)
        mapping = np.stack([layout.shift, layout.scale, layout.low, layout.high])
        own = (
            self._states,
            self._ages,
            self._limit,
            self._rng,
            mapping,
            np.zeros((rollout.agents, layout.width)),
        )
        taken = (
            rollout.action,
            rollout.valid,
            rollout.reward,
            rollout.terminated,
            rollout.truncated,
            rollout.ended,
        )
        shown = obs, rollout.valid, rollout.start, rollout.position
        arrays = (
            *taken,
            *(array[1:] for array in shown),
            *(array[final:] for array in shown),
            self._info,
            self._failed,
        )
        program = Program()
        try:
            program.add(_stepper(*_functions(self.task)), *own, *map(PerStep, arrays))
        except NumbaError as error:
            lines = [line for line in str(error).splitlines() if line.strip() and not line.startswith("Failed in")]
            cause = "\n".join(lines[: next((i for i, line in enumerate(lines) if line.startswith("During")), 12)])
            raise EnvError(
                f"Numba cannot compile the task:\n{cause}\nKeep to numbers, NumPy arrays and `math`, and mark "
                "helper functions with @numba.extending.register_jitable."
            ) from None
        return program


@functools.cache
def _compiled(function: Callable[..., Any]) -> Kernel:
    return Kernel(function, _nrt=True, boundscheck=not function.__module__.startswith("upswing."))


def _nowhere(state: Array, position: Array) -> None:
    pass


def _functions(task: Task | TeamTask) -> tuple[Kernel, Kernel, Kernel]:
    reset, step = _compiled(task.reset), _compiled(task.step)
    if isinstance(task, TeamTask):
        return reset, step, _compiled(task.locate or _nowhere)

    def reset_alone(state: Array, obs: Array, present: Array, rng: Any) -> None:
        present[0] = True
        reset(state, obs[0], rng)

    def step_alone(
        state: Array, action: Array, obs: Array, reward: Array, present: Array, left: Array, rng: Any
    ) -> Any:
        reward[0], terminated = step(state, action[0], obs[0], rng)
        return terminated, False

    return _compiled(reset_alone), _compiled(step_alone), _compiled(_nowhere)


def _stepper(reset: Kernel, step: Kernel, locate: Kernel) -> Kernel:
    def step_envs(  # type: ignore[no-untyped-def]
        states, ages, limit, rng, mapping, mapped,
        action, acted, reward, terminated, truncated, ended,
        obs, present, start, position,
        final_obs, final_present, final_start, final_position,
        info, failed,
    ) -> None:  # fmt: skip
        """One step of every env. The arrays are the rollout's rows t, t + 1 and final(t), each `[B, ...]`."""
        agents, width = obs.shape[1:]
        for b in range(len(states)):
            for a in range(agents):
                present[b, a] = acted[b, a]
                for k in range(mapped.shape[1]):
                    wanted = mapping[0, k] + mapping[1, k] * action[b, a, k]
                    mapped[a, k] = np.float32(min(max(wanted, mapping[2, k]), mapping[3, k]))
                for j in range(width):
                    obs[b, a, j] = 0
            try:
                over, cut = step(states[b], mapped, obs[b], reward[b], present[b], terminated[b], rng)
                ages[b] += 1
                ended[b] = over or cut or ages[b] == limit
                if position.shape[2]:
                    locate(states[b], position[b])
                for a in range(agents):
                    start[b, a] = present[b, a] and (terminated[b, a] or not acted[b, a])
                    terminated[b, a] = acted[b, a] and (terminated[b, a] or over)
                    truncated[b, a] = acted[b, a] and ended[b] and not terminated[b, a]
                if not ended[b]:
                    continue

                for a in range(agents):
                    final_present[b, a], final_start[b, a] = present[b, a], start[b, a]
                    present[b, a], start[b, a] = False, True
                    for j in range(width):
                        final_obs[b, a, j], obs[b, a, j] = obs[b, a, j], 0
                    for j in range(position.shape[2]):
                        final_position[b, a, j] = position[b, a, j]
                for i in range(info.shape[1]):
                    info[b, i] = states[b, i]
                ages[b] = 0
                reset(states[b], obs[b], present[b], rng)
                if position.shape[2]:
                    locate(states[b], position[b])
            except Exception:
                failed[b] = True

    return _compiled(step_envs)
