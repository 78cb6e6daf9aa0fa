"""What `engine="auto"` gives: the native engine for as long as it can run the policy, and then torch."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from upswing.base.progress import notice
from upswing.compiler.torch_frontend.rules import UnsupportedError
from upswing.engines.interface import Actor, Compiled, Engine
from upswing.envs.rollout import Rollout
from upswing.objectives.base import Objective

Result = TypeVar("Result")


class FallbackEngine:
    def __init__(self, first: Engine, make_second: Callable[[], Engine]) -> None:
        self.current, self._make_second, self.policy, self.name = first, make_second, first.policy, first.name
        self.bf16 = first.bf16

    def attempt(self, work: Callable[[Engine], Result]) -> Result:
        try:
            return work(self.current)
        except UnsupportedError as error:
            self.fall_back(error)
        return work(self.current)

    def fall_back(self, error: UnsupportedError) -> None:
        notice(f"Engine: torch from here on (native cannot run {error.what}).")
        second = self._make_second()
        second.load_state(self.current.state())
        self.current, self.name = second, second.name

    def actor(self, rollout: Rollout, noise: np.ndarray | None) -> Actor:
        return FallbackActor(self, rollout, noise)

    def values(self, rollout: Rollout, index: np.ndarray) -> Tensor:
        return self.attempt(lambda engine: engine.values(rollout, index))

    def log_probs(self, rollout: Rollout) -> Tensor:
        return self.attempt(lambda engine: engine.log_probs(rollout))

    def fit(
        self,
        rollout: Rollout,
        minibatches: Sequence[np.ndarray],
        objective: Objective,
        targets: Mapping[str, Tensor],
        lr: float,
    ) -> Mapping[str, Tensor | float]:
        return self.attempt(lambda engine: engine.fit(rollout, minibatches, objective, targets, lr))

    def exclusive(self) -> AbstractContextManager[None]:
        return self.current.exclusive()

    def take_up_weights(self) -> None:
        self.current.take_up_weights()

    def snapshot(self) -> Callable[[], None]:
        restore_own, engine = self.current.snapshot(), self.current

        def restore() -> None:
            restore_own()
            if self.current is not engine:
                self.current.load_state(engine.state())

        return restore

    def state(self) -> Mapping[str, Mapping[str, Any]]:
        return self.current.state()

    def load_state(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        self.current.load_state(state)


class FallbackActor:
    """It changes engine between rollouts, or at the step that the first cannot take."""

    def __init__(self, engine: FallbackEngine, rollout: Rollout, noise: np.ndarray | None) -> None:
        self._fallback, self._given = engine, (rollout, noise)
        self._engine, self._actor = engine.current, engine.current.actor(rollout, noise)
        self.compiled: Compiled | None = None

    def begin(self) -> None:
        self._fallback.attempt(self._begin_on)
        self.compiled = self._actor.compiled

    def act(self, t: int) -> None:
        try:
            self._actor.act(t)
        except UnsupportedError as error:
            if self._fallback.current is self._engine:
                self._fallback.fall_back(error)
            symbols = self._given[0].symbols
            memory, said = self._actor.memory(), symbols[:t].copy()
            self.begin()
            symbols[:t] = said
            self._actor.set_memory(memory)
            self._actor.act(t)

    def memory(self) -> list[np.ndarray]:
        return self._actor.memory()

    def set_memory(self, state: Sequence[np.ndarray]) -> None:
        self._actor.set_memory(state)

    def end(self) -> list[np.ndarray]:
        return self._actor.end()

    def _begin_on(self, engine: Engine) -> None:
        if engine is not self._engine:
            self._engine, self._actor = engine, engine.actor(*self._given)
        self._actor.begin()
