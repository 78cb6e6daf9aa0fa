"""An agent's steps in some envs, one at a time: the memory between them, and the checks on either side of each."""

import numpy as np

from upswing.agents.sources.acting import draw_noise, make_noise, record_look_back
from upswing.agents.sources.checks import explain_divergence
from upswing.base.errors import GuardError
from upswing.base.findings import Finding
from upswing.compiler.kernels.jit import Array, kernel
from upswing.compiler.program import Program
from upswing.engines.interface import Actor, Engine
from upswing.envs.rollout import Rollout, flat

NONE = -1


class Stepper:
    """A step is `begin`, then writing the first row of `rollout`, `finish_inputs` and `act`. Only `act` moves memory.

    The slots that are `valid` act. In a team that acts at once, the memory of absent agents moves too.
    """

    def __init__(self, engine: Engine, envs: int) -> None:
        self._engine = engine
        self.rollout = rollout = Rollout(engine.policy, steps=1, envs=envs, float_pixels=True, world=False)
        self.start, self.valid, self.action = rollout.start[0], rollout.valid[0], rollout.action[0]
        self._is_new, self._last_action = np.ones_like(self.start), np.zeros_like(self.action)
        acts_at_once = rollout.interface.is_team and not rollout.interface.takes_turns
        self._moves = np.ones(self.valid.size, np.bool_) if acts_at_once else self.valid.ravel()
        self._noise, self._actors = make_noise(rollout), dict[bool, Actor]()
        self._fault = np.zeros(1, np.int64)
        self._before, self._after = self._record_before(), self._record_after()

    @property
    def arrays(self) -> list[Array]:
        """All that lasts from one step to the next."""
        rollout = self.rollout
        return [self._last_action, self._is_new, rollout.age_before, rollout.steps_before, *rollout.state]

    def reset(self) -> None:
        self._is_new[:], self.rollout.age_before[:], self.rollout.steps_before[:] = True, 0, 0

    def begin(self) -> None:
        self.start[...] = self._is_new
        if self.rollout.masked:
            self.rollout.legal[0], self.rollout.masked = True, False

    def finish_inputs(self) -> tuple[int, str] | None:
        """Add the previous action and reward. Gives the first env whose observation has a fault, and what that is."""
        self._before.run()
        if (slot := self._fault.item()) == NONE:
            return None
        rollout = self.rollout
        what, _ = rollout.observations.describe(flat(rollout.obs)[slot], flat(rollout.pixels)[slot])
        return slot // rollout.agents, what

    def act(self, rng: np.random.Generator | None, *, may_have_changed: bool) -> None:
        """Write `action`: drawn with `rng`, or else the most likely.

        Looking for a change in a small policy takes longer than running it, so that is left out where none can be.
        """
        rollout, greedy = self.rollout, rng is None
        if (actor := self._actors.get(greedy)) is None:
            actor = self._actors[greedy] = self._engine.actor(rollout, None if greedy else self._noise)
        if rng is not None:
            draw_noise(self._noise, rollout, rng)
        if may_have_changed or not actor.compiled:
            actor.begin()
            actor.act(0)
            memory = actor.end()
        elif rollout.state:
            actor.set_memory(rollout.state)
            actor.act(0)
            memory = actor.memory()
        else:
            actor.act(0)
            memory = []
        self._after.run()
        if (slot := self._fault.item()) != NONE:
            cause = explain_divergence(self._engine.policy, rollout, slot // rollout.agents)
            raise GuardError(Finding("non-finite", f"The policy's output is not finite. {cause}"))
        if memory:
            moved = ... if np.count_nonzero(self._moves) == len(self._moves) else self._moves
            for part, latest in zip(rollout.state, memory, strict=True):
                part[moved] = latest[moved]

    def _record_before(self) -> Program:
        rollout, layout, program = self.rollout, self.rollout.observations, Program()
        obs, pixels = flat(rollout.obs[:1]), flat(rollout.pixels[:1])
        if look_back := record_look_back(rollout):  # It shows a step's action with the row after that step.
            program.add(_copy, self.start, rollout.start[1])
            program.add(_copy, flat(self._last_action[None]), flat(rollout.action))
            program.extend(look_back)
            for columns in (layout.previous_choices, layout.previous_numbers, layout.previous_reward):
                program.add(_copy, flat(rollout.obs[1:2])[:, columns], obs[:, columns])
        choices, lowest = layout.choices[: layout.agent_id.start], -1 if len(layout.spaces) > 1 else 0
        program.add(find_fault, obs, pixels, self.valid.ravel(), choices, lowest, self._fault)
        return program

    def _record_after(self) -> Program:
        rollout, program = self.rollout, Program()
        slots = self.valid.ravel(), self._moves, self.start.ravel(), self._is_new.ravel()
        actions = flat(rollout.action), flat(self._last_action[None])
        counts = rollout.age_before, rollout.steps_before
        program.add(_advance, rollout.log_prob.ravel(), *slots, *actions, *counts, self._fault)
        return program


@kernel
def _copy(source: Array, target: Array) -> None:
    for i in range(source.shape[0]):
        for j in range(source.shape[1]):
            target[i, j] = source[i, j]


@kernel
def find_fault(obs: Array, pixels: Array, valid: Array, choices: Array, lowest: int, fault: Array) -> None:
    """Put in `fault[0]` the first `valid` row with a number that is not finite, or a choice that is not in its space.

    The first columns of `obs [N, width]` hold choices, from `lowest` to below `choices`. The plain twin is
    `ObservationLayout.faults`.
    """
    fault[0] = NONE
    for i in range(len(obs)):
        is_sound = True
        for j in range(len(choices)):
            is_sound &= (lowest <= obs[i, j]) & (obs[i, j] < choices[j])
        for j in range(obs.shape[1]):
            is_sound &= np.isfinite(obs[i, j])
        for j in range(pixels.shape[1]):
            is_sound &= np.isfinite(pixels[i, j])
        if valid[i] and not is_sound:
            fault[0] = i
            return


@kernel
def _advance(
    log_prob: Array,
    valid: Array,
    moves: Array,
    start: Array,
    is_new: Array,
    action: Array,
    last_action: Array,
    age: Array,
    steps: Array,
    fault: Array,
) -> None:
    """Note the step of each slot that `moves`, unless a `valid` one's `log_prob` is not finite: that is the `fault`."""
    for i in range(len(log_prob)):
        if valid[i] and not np.isfinite(log_prob[i]):
            fault[0] = i
            return
    for i in range(len(moves)):
        is_new[i] = start[i] and not moves[i]
        if moves[i]:
            for j in range(action.shape[1]):
                last_action[i, j] = action[i, j]
    for b in range(len(age)):
        age[b] += 1
        steps[b] += 1
