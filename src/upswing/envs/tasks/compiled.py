"""A batch of one task, stepped by kernels. The plain twin is the task's `env()`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from upswing.base.errors import EnvError
from upswing.compiler.kernels.stepping import NOBODY, RAISED, STUCK
from upswing.compiler.program import Program
from upswing.envs.rollout import Rollout
from upswing.envs.tasks import errors as slips
from upswing.envs.tasks.rules import Rules
from upswing.envs.tasks.runners import Compiling, Plainly
from upswing.envs.tasks.snapshot import Snapshot
from upswing.envs.tasks.steps import TaskSteps, interface_of


class EnvGroup(NamedTuple):
    """Envs that one thread steps."""

    steps: TaskSteps
    program: Program
    rng: np.random.Generator


class TaskEnvs:
    """`program` takes one step of every env, so an engine can join it to its own and run a whole rollout."""

    def __init__(self, task: Rules, size: int, max_steps: int | None = None) -> None:
        self.task, self.size, self.identity, self.interface = task, size, id(self), interface_of(task)
        self._limit = min(filter(None, (max_steps, task.max_steps)), default=0)
        self._states = np.tile(np.array(task.state, np.float64), (size, 1))
        self._ages = np.zeros(size, np.int64)
        self._rng = np.random.default_rng(0)

    def measure_world(self) -> None:
        """A task's world is its state, whose size is known."""

    def reset(self, rollout: Rollout, seed: int) -> None:
        if rollout.neighbours.shape[-1] or (rollout.position.shape[-1] and "locate" not in self.task.functions):
            raise EnvError("This task gives CommNet no neighbours, and a range only if it has `locate`.")
        self._rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state
        self._ages[:] = 0
        rollout.masked |= self.task.mask is not None
        self._snapshots = {role: Snapshot(function) for role, function in self.task.functions.items()}
        for snapshot in self._snapshots.values():
            snapshot.check()
        self._steps = TaskSteps(self.task, rollout, self._states, self._ages, self._limit, self._rng)
        plainly = Plainly(self.task, 0)
        self._steps.begin(plainly)
        self._raise_first(plainly, "before the first step")
        self.program = self._compile()
        self._groups = [EnvGroup(self._steps, self.program, self._rng)]
        if (fault := self._steps.first_fault()) is not None:
            raise self._explain(fault[2], rollout.at_row(0, fault[1]))
        self._keep_start()

    def step(self, rollout: Rollout, t: int) -> None:
        self.program.run(t, t + 1)

    def divide(self, groups: Sequence[slice]) -> list[Program]:
        """A `program` for each group, for threads to run side by side. Call `seed_groups` before each rollout."""
        self._groups = []
        for envs in groups:
            rng = np.random.default_rng(0) if self._groups else self._rng
            steps, compiling = self._steps.part(envs, rng), Compiling(self.task, self._snapshots)
            steps.step(compiling)
            self._groups.append(EnvGroup(steps, compiling.program, rng))
        return [group.program for group in self._groups]

    def seed_groups(self) -> None:
        """From the first group's random stream, so that this is the only one that a checkpoint needs."""
        for group in self._groups[1:]:
            group.rng.bit_generator.state = np.random.PCG64(self._rng.integers(2**63)).state

    def finish(self, rollout: Rollout) -> None:
        """What Python must do once the rollout's steps have run."""
        if (fault := self._steps.first_fault()) is not None:
            t, b, kind = fault
            when = rollout.at_step(t, b)
            if kind == RAISED:
                self._raise_first(self._replay(rollout, t), when)
            raise self._explain(kind, when)
        if self.task.info:
            for t, b in np.argwhere(rollout.ended).tolist():
                rollout.infos[t, b] = dict(zip(self.task.info, self._steps.info[t, b].tolist(), strict=True))
        self._require_unchanged()
        self._keep_start()

    def set_progress(self, progress: float) -> None:
        if self.task.schedule:
            self.task.schedule(self._states, progress)
            self._keep_start()

    def state(self) -> dict[str, Any]:
        return {"states": self._states, "ages": self._ages, "rng": self._rng.bit_generator.state}

    def load_state(self, state: dict[str, Any]) -> bool:
        self._states[:], self._ages[:], self._rng.bit_generator.state = state["states"], state["ages"], state["rng"]
        self._keep_start()
        return True

    def close(self) -> None:
        pass

    def _compile(self) -> Program:
        # Whole actions come as floats where that compiles, because in Numba `2 ** -1` is 0, `a /= 2` is refused and
        # `zeros_like(a)` drops fractions. A task that has one as an index needs integers.
        try:
            return self._record(np.float64)
        except EnvError:
            if not self.task.has_whole_actions:
                raise
        return self._record(np.int64)

    def _record(self, action_type: type) -> Program:
        compiling = Compiling(self.task, self._snapshots)
        self._steps.action = self._steps.action.astype(action_type)
        self._steps.step(compiling)
        return compiling.program

    def _keep_start(self) -> None:
        self._start = {**self.state(), "states": self._states.copy(), "ages": self._ages.copy()}

    def _replay(self, rollout: Rollout, t: int) -> Plainly:
        """Compiled code keeps no traceback, so play the rollout's actions again, and step t in plain Python."""
        self.load_state(self._start)
        rollout.clear()
        self.seed_groups()
        plainly = Plainly(self.task, t)
        for group in self._groups:
            group.program.run(0, t)
            group.steps.step(plainly)
        return plainly

    def _raise_first(self, plainly: Plainly, when: str) -> None:
        for role, error in plainly.errors:
            if isinstance(error, EnvError):
                raise error
            raise slips.raised(error, self.task.functions[role], role, when) from error

    def _explain(self, kind: int, when: str) -> EnvError:
        messages = {
            RAISED: f"The task raised an exception {when}, but only when compiled. Look for an index out of range, "
            "or an integer that overflows.",
            STUCK: f"The task's mask leaves no legal action {when}. End the episode there, or allow one that waits.",
            NOBODY: f"The task gives the turn to no player {when}. Return a number under {self.interface.slots}.",
        }
        return EnvError(messages[kind])

    def _require_unchanged(self) -> None:
        for role, then in self._snapshots.items():
            now = Snapshot(self.task.functions[role]).reads if then.reads else []
            if now != then.reads:
                name = next((name for name, key in now if (name, key) not in then.reads), "a value that it reads")
                raise slips.changed(name, role, then.codes)
