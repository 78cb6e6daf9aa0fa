"""Fills a rollout, again and again, from where the last one stopped."""

import time
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from upswing.agents.sources.acting import correlate, draw_noise, make_noise, record_look_back
from upswing.agents.sources.checks import check_rollout
from upswing.agents.sources.episodes import LENGTH, Episodes, MeasureSums, tally
from upswing.base.errors import UpswingError
from upswing.compiler.program import Program
from upswing.engines.interface import Acting, Compiled
from upswing.envs.compiled.batch import CompiledEnvs
from upswing.envs.protocol import Envs
from upswing.envs.rollout import Rollout

# Who last reset each env. One that is given ready may be played by another trainer, or by an evaluation, in between.
_LAST_RESET_BY: "WeakValueDictionary[int, Collector]" = WeakValueDictionary()


class Collector:
    """The `Source` for one policy and one batch of envs. Without `learning`, nothing is recorded for a critic."""

    name = "collector"
    _groups: Sequence[slice]  # Those that `_follows` were made for.

    def __init__(
        self, batch: Envs, engine: Acting, steps: int, seed: int, *, greedy: bool = False, learning: bool = True
    ) -> None:
        self.batch, self._policy, self._engine, self._seed = batch, engine.policy, engine, seed
        self._compilable = batch if isinstance(batch, CompiledEnvs) else None
        self.rollout = rollout = Rollout(engine.policy, steps, batch.size, float_pixels=not learning, world=learning)
        none = np.zeros(0)
        self.episodes = Episodes(envs=none, totals=none, lengths=none)
        self.metrics: dict[str, float] = {}
        self.seconds: dict[str, float] = {}
        self.rng = np.random.default_rng([seed, 1])
        self._running, self._sums = np.zeros((batch.size, 3)), MeasureSums(rollout)
        self._memory: list[np.ndarray] | None = None  # After the last step, until the next rollout begins.
        self._unfinished = False
        self.restart(seed)
        self.act_anew(greedy=greedy)
        self._look_back = record_look_back(rollout)

    @property
    def is_compiled(self) -> bool:
        return self._compilable is not None and self._compilable.is_compiled

    @property
    def is_exact(self) -> bool:
        return self._compilable is not None and self._compilable.is_exact

    def resized(self, steps: int) -> "Collector":
        """One that begins as this did, with rollouts of this length. It takes the envs over."""
        if steps != self.rollout.steps:
            return Collector(self.batch, self._engine, steps, self._seed)
        self.reseed(self._seed)
        self.rollout.steps_before[:], self.seconds = 0, {}
        return self

    def act_anew(self, *, greedy: bool) -> None:
        self._noise = None if greedy else make_noise(self.rollout)
        self._actor, self._groups = self._engine.actor(self.rollout, self._noise), ()

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        self.batch.set_attributes(attributes)

    def restart(self, seed: int) -> None:
        """Start a new episode in every env."""
        rollout = self.rollout
        self._advance()
        rollout.observations.blank(rollout.obs[0])
        rollout.start[0] = rollout.valid[0] = rollout.legal[0] = True
        rollout.clear()
        rollout.age_before[:] = self._running[:] = self._sums.running[:] = 0
        self.batch.reset(rollout, seed)
        if rollout.world.size:
            rollout.obs[0, ..., rollout.observations.world] = rollout.world[0, :, None]
        _LAST_RESET_BY[self.batch.identity] = self
        self._groups = ()

    def reseed(self, seed: int) -> None:
        """The same, and draw actions from a fresh random stream."""
        self.rng = np.random.default_rng([seed, 1])
        self.restart(seed)

    def collect(self, progress: float | None = None, correlation: float = 0.0) -> Rollout:
        """The next rollout, checked. It is the same object each time."""
        rollout, compilable = self.rollout, self._compilable
        if progress is not None and compilable:
            compilable.set_progress(progress)
        self._advance()
        if _LAST_RESET_BY.get(self.batch.identity) is not self:
            self.restart(int(self.rng.integers(2**31)))
        self._unfinished = True
        if self._noise is not None:
            real = self._noise[..., rollout.actions.real]
            before = real[-1].copy()
            draw_noise(self._noise, rollout, self.rng)
            if correlation and real.size:
                correlate(real, before, correlation)
        self._play_rollout()
        memory = self._actor.end()
        if compilable:
            if not compilable.finish(rollout):
                return self.collect(correlation=correlation)
            self.metrics = {"python_steps": compilable.python_share} if compilable.is_compiled else {}
        self._check()
        self._tally()
        self._memory, self._unfinished = memory, False
        return rollout

    def state(self) -> dict[str, Any]:
        """Everything that the next rollout starts from. An env's own state is among it only if it is compiled."""
        if self._unfinished:
            self._advance()
        rollout, is_played = self.rollout, self._memory is not None
        return {
            "rng": self.rng.bit_generator.state,
            "shown": {name: array[rollout.steps if is_played else 0] for name, array in rollout.shown.items()},
            "memory": self._memory if is_played else rollout.state,
            "running": self._running,
            "noise": None if self._noise is None else self._noise[-1].copy(),
            "measures": self._sums.state(),
            "steps": (self._steps_after if is_played else rollout.steps_before).copy(),
            "env": self._compilable and self._compilable.state(),
        }

    def load_state(self, state: Mapping[str, Any]) -> bool:
        """Go on from `state`. Returns False if the envs could not, and had to start new episodes."""
        self._advance()
        rollout = self.rollout
        self.rng.bit_generator.state, rollout.steps_before[:] = state["rng"], state["steps"]
        if self._noise is not None and state.get("noise") is not None:
            self._noise[-1] = state["noise"]
        if not (state["env"] and self._compilable and self._compilable.load_state(state["env"])):
            self.restart(int(self.rng.integers(2**31)))
            return False
        for name, row in rollout.split_pixels(state["shown"]).items():
            rollout.shown[name][0] = row
        for part, saved in zip(rollout.state, state["memory"], strict=True):
            part[:] = saved
        self._running[:] = state["running"]
        self._sums.load_state(state.get("measures", {}))
        rollout.age_before[:] = self._running[:, LENGTH]
        return True

    def close(self) -> None:
        self.batch.close()

    def _advance(self) -> None:
        if self._unfinished:
            # An error or an interrupt left the envs somewhere that the rollout does not know.
            self._unfinished = False
            self.restart(int(self.rng.integers(2**31)))
        if self._memory is None:
            return
        rollout = self.rollout
        rollout.steps_before[:] = self._steps_after
        rollout.age_before[:] = self._running[:, LENGTH]
        for part, latest in zip(rollout.state, self._memory, strict=True):
            part[:] = latest
        rollout.begin_next()
        self._memory = None

    def _play_rollout(self) -> None:
        if batch := self._compilable:
            batch.begin(self.rollout)
        self._actor.begin()
        actor = self._actor.compiled
        if actor and batch and batch.can_play_alone(actor.groups):
            self._play_compiled(actor, batch)
            if not batch.rewind_if_stuck():
                return
            self.rollout.clear()
            self._actor.begin()
        self._play()

    def _play_compiled(self, actor: Compiled, batch: CompiledEnvs) -> None:
        if actor.groups != self._groups:
            looks = (record_look_back(self.rollout.part(envs)) or Program() for envs in actor.groups)
            self._groups, self._follows = actor.groups, list(map(Program, batch.divide(actor.groups), looks))
        began = time.perf_counter()
        actor.play(self._follows)
        self._spend("play", time.perf_counter() - began)

    def _play(self) -> None:
        rollout, act, step, clock = self.rollout, self._actor.act, self.batch.step, time.perf_counter
        began, in_env, t = clock(), 0.0, 0
        try:
            for t in range(rollout.steps):
                act(t)
                acted = clock()
                step(rollout, t)
                in_env += clock() - acted
                if self._look_back:
                    self._look_back.run(t, t + 1)
        except Exception as error:
            if not isinstance(error, UpswingError):
                self._actor.end()
                self._check(t + 1)  # An env may well choke on a NaN action.
            raise
        self._spend("env", in_env)
        self._spend("act", clock() - began - in_env)

    def _check(self, steps: int | None = None) -> None:
        check_rollout(self.rollout, self._policy, steps)

    def _tally(self) -> None:
        rollout, count = self.rollout, np.count_nonzero(self.rollout.ended)
        whole, totals, self._steps_after = np.empty((3, count), np.int64), np.empty(count), rollout.steps_before.copy()
        tally(
            rollout.reward, rollout.valid, rollout.start, rollout.ended, self._running, self._steps_after, whole, totals
        )
        self.episodes = Episodes(whole[1], totals, whole[2], self._sums.add(whole[0]))

    def _spend(self, part: str, seconds: float) -> None:
        self.seconds[part] = self.seconds.get(part, 0.0) + seconds
