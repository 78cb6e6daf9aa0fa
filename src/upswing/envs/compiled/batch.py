"""A batch of Python envs that are played by compiled code, and by Python where that cannot go on.

Nothing is undone when a compiled step gives up halfway. Instead the env's heap is put back as it was last saved, and
the steps since are played again, which is quick and gives the same numbers.
"""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy as np

from upswing.base.errors import EnvError
from upswing.base.progress import notice
from upswing.compiler.env_frontend.compiling import CompiledStep
from upswing.compiler.env_frontend.state.heap import Arenas
from upswing.compiler.env_frontend.state.kinds import CannotCompileError
from upswing.compiler.env_frontend.state.saving import NotPortableError
from upswing.compiler.kernels import heaps
from upswing.compiler.program import PerStep, Program
from upswing.envs.compiled import twins
from upswing.envs.compiled.checks import difference_from_python
from upswing.envs.compiled.rollout import StepWriter
from upswing.envs.rollout import Rollout
from upswing.envs.serial import SerialEnvs
from upswing.envs.tasks.states import load_states, states_of, task_of

__all__ = ["CompiledEnvs", "twins"]

MOST_IN_PYTHON, JUDGED_OVER = 0.05, 1000  # The share of steps past which handing them over costs more than it saves.
COSTLY_SHARE = 0.002  # Past this, they cost enough for the user to be told why.
STEPS_FOR_A_COMPILE = 10_000  # An env that must be compiled anew more often than this is better off in Python.
CALM_ROLLOUTS = 4  # With no step in Python, after which a whole rollout is tried without it.
CHECKED_STEPS, FIRST_CHECKED, CHECK_LENGTH, ENDS_PERIOD = 2, 128, 8, 8
ADVICE = "move that out of step and reset, or put it behind a flag that is off in training."


class CompiledEnvs:
    """`obstacle` says why Python plays them after all. If they are `required` to compile, that is an error at first.

    Python plays the first `delay` steps, for where so few may be all that is wanted.
    """

    def __init__(self, plain: SerialEnvs, *, required: bool = False, announce: bool = False, delay: int = 0) -> None:
        self.plain, self._required, self._announce, self._delay = plain, required, announce, delay
        self.interface, self.size, self.identity = plain.interface, plain.size, plain.identity
        self._schedule = getattr(task_of(plain.envs[0]), "schedule", None)
        self.obstacle: str | None = None
        self.python_share = 0.0  # Of the latest rollout's steps.
        self._compiled: Any = None
        self._linked: np.ndarray | None = None  # The links that the words point to.
        self._rollouts = self._calm_rollouts = self._steps_judged = 0
        self.reasons: list[str] = []  # For the steps in Python among those.
        self._is_stored = True  # Whether the envs' objects are up to date.
        self._has_checked_an_end = self._has_used_python = self._has_named_a_reason = False

    @property
    def is_compiled(self) -> bool:
        return self._compiled is not None and not self.obstacle

    @property
    def is_exact(self) -> bool:
        """A step in Python may have changed attributes that compiled code knows nothing of."""
        return self.is_compiled and not self._has_used_python

    def measure_world(self) -> None:
        self.plain.measure_world()
        self.interface = self.plain.interface

    def reset(self, rollout: Rollout, seed: int) -> None:
        """It compiles now that the envs have all their attributes."""
        self.store()
        self.plain.reset(rollout, seed)
        if self.is_compiled and rollout is self._writer.rollout:
            self._load(self._compiled.every)
        elif not (self.obstacle or self._delay > 0):
            self._compile(rollout)

    def begin(self, rollout: Rollout) -> None:
        if self._delay > 0:
            self._delay -= rollout.ended.size
        elif self._compiled is None and not self.obstacle:
            self._compile(rollout)
        compiled = self._compiled
        if self.is_compiled and "raise" in np.geterr().values():
            self.store()
            self._give_up("np.seterr or np.errstate, which has NumPy raise where compiled code would not")
        if self.is_compiled and (compiled.is_outdated() or not compiled.is_private):
            self.store()
            self._load(compiled.every)
        if not self.is_compiled:
            return
        for stream in compiled.shared_streams:
            stream.lend()
        self._link()
        compiled.save(compiled.every)
        self._saved_at.fill(0)
        self._in_python, self._is_stored = 0, False

    @contextmanager
    def objects(self) -> Iterator[Sequence[Any]]:
        """The envs, up to date, to be read and changed between rollouts."""
        self.store()
        yield self.plain.envs
        if self.is_compiled:
            self._load(self._compiled.every)

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        with self.objects():
            self.plain.set_attributes(attributes)

    def set_progress(self, progress: float) -> None:
        """Move a task's curriculum, where its states lie."""
        if self._schedule is None:
            return
        states = states_of(self.plain.envs)
        in_heaps = self.is_compiled and not self._is_stored and self._compiled.in_heaps(states)
        with nullcontext() if in_heaps else self.objects():
            states = in_heaps or states
            self._schedule(scheduled := np.stack(states), progress)
            for state, row in zip(states, scheduled, strict=True):
                state[:] = row

    def step(self, rollout: Rollout, t: int) -> None:
        if not self.is_compiled:
            self.plain.step(rollout, t)
            return
        self._program.run(t, t + 1)
        while reason := self._words[heaps.REASON]:
            b, self._words[heaps.REASON] = int(self._words[heaps.ENV]), 0
            self.reasons.append(self._compiled.reasons[reason - 1])
            self._step_in_python(rollout, t, b)
            if self.obstacle:
                self.plain.step(rollout, t, range(b + 1, self.size))
            else:
                self._play(range(b + 1, self.size), range(t, t + 1))

    def can_play_alone(self, groups: Sequence[slice]) -> bool:
        """Whether a rollout is likely to need no Python. Envs that share a generator must take turns."""
        if not self.is_compiled or self._calm_rollouts < min(CALM_ROLLOUTS, self._rollouts or 1):
            return False
        return len(groups) == 1 or not self._compiled.shared_streams

    def divide(self, groups: Sequence[slice]) -> list[Program]:
        """A program for each group, which takes one step of its envs. Threads may run them side by side."""
        self._group_words = np.zeros((len(groups), 2 * heaps.WORDS), np.int64)  # Each has a line of the cache.
        self._scratch = Arenas(len(groups), self._compiled.capacity)
        self._linked = None
        self._link()
        return list(map(self._program_for, groups, self._group_words, self._scratch.addresses.tolist()))

    def rewind_if_stuck(self) -> bool:
        """After the groups' programs: whether a step needs Python, so that the rollout must be played again."""
        if not any(self._group_words[:, heaps.REASON].tolist()):
            return False
        self._compiled.restore(self._compiled.every)
        self._group_words[:, heaps.REASON] = 0
        return True

    def finish(self, rollout: Rollout) -> bool:
        """False if the rollout is not what Python would have made, and must be thrown away."""
        if not self.is_compiled:
            return True
        if difference := self._check(rollout):
            self._give_up(f"a difference between compiled code and Python: {difference}")
            return False
        self._rollouts += 1
        self._calm_rollouts = 0 if self._in_python else self._calm_rollouts + 1
        self.python_share = self._in_python / rollout.ended.size
        for stream in self._compiled.shared_streams:
            stream.take_back()
        if not self._compiled.is_private:
            self.store()
        self._judge(rollout.ended.size)
        return True

    def store(self) -> None:
        """Bring the envs' own objects up to date."""
        if not self._is_stored:
            self._compiled.store(self._compiled.every)
            self._is_stored = True

    def state(self) -> str | None:
        """None unless it is enough to go on exactly."""
        if not self.is_exact:
            return None
        with self.objects():
            pass
        with suppress(NotPortableError):
            return json.dumps(self._compiled.state()) if self.is_compiled else None
        return None

    def load_state(self, state: str | Mapping[str, Any]) -> bool:
        if isinstance(state, str) and not self.is_compiled:
            return False
        try:
            with self.objects() as envs:
                self._compiled.load_state(json.loads(state)) if isinstance(state, str) else load_states(envs, state)
        except (NotPortableError, ValueError):  # The env's code has changed.
            return False
        return True

    def close(self) -> None:
        self.store()
        self.plain.close()

    def _compile(self, rollout: Rollout) -> None:
        was_private = self._compiled is not None and self._compiled.is_private
        plain, self._writer, self._compiled = self.plain, StepWriter(rollout), None
        holders, layouts = [plain.envs, plain.adapters], [rollout.observations, rollout.actions]
        try:
            self._compiled = CompiledStep(plain.adapters, holders, self._writer, fixed=layouts)
        except CannotCompileError as error:
            if self._required:
                raise EnvError(f"The env cannot be compiled, because of {error}. To mend it, {ADVICE}") from None
            self.obstacle = str(error)
            return
        self._compiled.is_private |= was_private  # What was compiled before still holds the envs, and is no outsider.
        self._words, self._group_words = np.zeros(heaps.WORDS, np.int64), np.zeros((0, heaps.WORDS), np.int64)
        self._own_scratch = Arenas(1, self._compiled.capacity)
        self._steps, self._saved_at = np.arange(rollout.steps), np.zeros(self.size, np.int64)
        self._program = self._program_for(slice(0, self.size), self._words, self._own_scratch.first)

    def _program_for(self, envs: slice, words: np.ndarray, scratch: int) -> Program:
        program, first = Program(), envs.start or 0
        program.add(heaps.play, words, self._compiled.heaps[envs], int(scratch), first, PerStep(self._steps[:, None]))
        return program

    def _link(self) -> None:
        compiled = self._compiled
        compiled.read_links()
        if self._linked is not compiled.links:
            for words in (self._words, self._group_words):
                words[..., heaps.ENTRY], words[..., heaps.LINKS] = compiled.entry, compiled.links.ctypes.data
            self._linked = compiled.links

    def _play(self, envs: range, steps: range) -> None:
        own, scratch = self._compiled.heaps[envs.start : envs.stop], self._own_scratch.first
        heaps.play(self._words, own, scratch, envs.start, self._steps[steps.start : steps.stop])

    def _entangled_with(self, b: int) -> range:
        return self._compiled.every if self._compiled.shared_streams else range(b, b + 1)

    def _go_back(self, t: int, b: int) -> range:
        """Put env b as it was before step t, and those that draw from one generator with it as they then were."""
        envs = self._entangled_with(b)
        self._compiled.restore(envs)
        saved_at = self._saved_at[envs.start : envs.stop]
        behind = range(envs.start + int(saved_at.argmin()), envs.stop)  # The others were saved after that step.
        if (first := int(saved_at.min())) < t:
            self._play(behind, range(first, first + 1))
            self._play(envs, range(first + 1, t))
            behind = envs
        self._play(range(behind.start, b), range(t, t + 1))
        return envs

    def _save(self, envs: range, t: int, later: int) -> None:
        """The envs before number `later` have taken step t, and the rest have not."""
        self._compiled.save(envs)
        self._saved_at[envs.start : envs.stop] = t
        self._saved_at[envs.start : later] = t + 1

    def _step_in_python(self, rollout: Rollout, t: int, b: int) -> None:
        compiled = self._compiled
        self._go_back(t, b)
        self._in_python, self._has_used_python = self._in_python + 1, True
        compiled.store([b])
        for stream in compiled.shared_streams:
            stream.take_back()
        try:
            self.plain.step(rollout, t, range(b, b + 1))
        except BaseException:
            self._store_others(b)
            raise
        for stream in compiled.shared_streams:
            stream.lend()
        self._load([b])
        if not self.obstacle:
            self._is_stored = False
            self._link()
            self._save(compiled.every, t, b + 1)  # It may have changed what others read, so none replays across it.

    def _store_others(self, b: int) -> None:
        self._compiled.store([other for other in self._compiled.every if other != b])
        self._is_stored = True

    def _load(self, numbers: Sequence[int]) -> None:
        """Take in these envs' objects, with new code if they need it."""
        compiled, is_outdated = self._compiled, self._compiled.is_outdated()
        try:
            try:
                if not is_outdated and compiled.load(numbers):
                    return
            except CannotCompileError:
                is_outdated = True
            if len(numbers) < self.size:
                self._store_others(numbers[0])
            compiled.recompile() if is_outdated else compiled.widen()
        except CannotCompileError as error:
            self._is_stored = True
            self._give_up(str(error))

    def _check(self, rollout: Rollout) -> str | None:
        """Have Python play some of the steps again: many at first, and from then on a few."""
        b, is_shared = self._rollouts % self.size, bool(self._compiled.shared_streams)
        b = b % 4 if is_shared else b  # Python must play all those before it too.
        places = [(int(self._saved_at[self._entangled_with(b)].max()), b, CHECKED_STEPS)]
        if not self._rollouts:
            places = [(t, b, CHECK_LENGTH) for t in range(places[0][0], FIRST_CHECKED, CHECK_LENGTH)]
        if not self._has_checked_an_end or self._rollouts % ENDS_PERIOD == 0:
            ends = np.argwhere(rollout.ended).tolist()
            floor = [self._saved_at.max()] * self.size if is_shared else self._saved_at
            for t, env in [(t, env) for t, env in ends if t >= floor[env]][-1:]:
                places, self._has_checked_an_end = sorted([*places, (t, env, CHECKED_STEPS)]), True
        for t, env, length in places:
            if t < rollout.steps and (difference := self._check_from(rollout, t, env, length)):
                return difference
        return None

    def _check_from(self, rollout: Rollout, t: int, b: int, length: int) -> str | None:
        envs = self._entangled_with(b)
        if (self._saved_at[envs.start : envs.stop] != t).any():
            self._save(self._go_back(t, envs.start), t, envs.start)
            self._play(envs, range(t, rollout.steps))
        steps = range(t, min(rollout.steps, t + (length if len(envs) == 1 else 1)))
        with self._compiled.objects_as_saved(played := range(envs.start, b + 1)):
            return difference_from_python(self.plain, rollout, steps, played)

    def _judge(self, steps: int) -> None:
        self._steps_judged += steps
        self._compiled.compiles = max(0.0, self._compiled.compiles - steps / STEPS_FOR_A_COMPILE)
        if self._steps_judged < JUDGED_OVER:
            return
        share, commonest = len(self.reasons) / self._steps_judged, Counter(self.reasons).most_common(1)
        self._steps_judged, self.reasons = 0, []
        if share > MOST_IN_PYTHON and not self._required:
            self.store()
            self._give_up(f"{commonest[0][0]}, in {share:.0%} of its steps")
        elif share > COSTLY_SHARE and self._announce and not self._has_named_a_reason:
            self._has_named_a_reason = True
            notice(f"Env: {share:.1%} of its steps are played in Python, which is slow, because of {commonest[0][0]}.")

    def _give_up(self, obstacle: str) -> None:
        self.obstacle, self._is_stored = obstacle, True
        if self._announce:
            notice(f"Env: python from here on, because of {obstacle}.")
