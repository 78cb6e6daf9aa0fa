"""Acting on the native engine."""

import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from upswing.data.rollout import Rollout
from upswing.engines.native.blocks import BLOCK_ROWS, LEAST_SHARE
from upswing.engines.native.graph.nodes import Leaf
from upswing.engines.native.graph.recording import Recording
from upswing.engines.native.learning import Setting
from upswing.engines.native.passes import Pass, Work
from upswing.engines.torch.steps import as_steps, shown_names
from upswing.kernels.compile import Array
from upswing.kernels.program import PerStep, Program


class NativeActor:
    """Step t of its program plays the rollout's row t, a block of envs at a time. `current` gives the setting."""

    def __init__(self, current: Callable[[], Setting], rollout: Rollout, noise: np.ndarray | None) -> None:
        self._current, self._rollout, self._noise = current, rollout, noise
        self._state = [np.zeros(part.shape, np.float32) for part in rollout.state]
        self._setting: Setting | None = None
        self._versions: list[tuple[int, int]] = []
        self.program: Program | None = None

    def begin(self) -> None:
        if (setting := self._current()) is not self._setting:
            self._link(setting)
        if (versions := [work.pull() for work in self._passes.values()]) != self._versions:
            self._refresh.run()
            self._versions = versions
        if self._sums.size:
            self._opening.run()
        if self._rollout.symbols.size:
            self._rollout.symbols[:] = -1
        setting.crew.wake(self._shares)
        self.set_memory(self._rollout.state)

    def act(self, t: int) -> None:
        self._step.run(t, t + 1)

    def memory(self) -> list[np.ndarray]:
        return [part.astype(like.dtype) for part, like in zip(self._state, self._rollout.state, strict=True)]

    def set_memory(self, state: Sequence[np.ndarray]) -> None:
        for part, source in zip(self._state, state, strict=True):
            part[:] = source

    def end(self) -> list[np.ndarray]:
        if self._sums.size:
            self._closing.run()
            next(iter(self._passes.values())).check(self._sums)
        return self.memory()

    def _link(self, setting: Setting) -> None:
        rollout, policy = self._rollout, setting.policy
        envs, agents = rollout.envs, rollout.agents
        self._shares = max(1, min(setting.crew.size, envs, envs * agents * policy.size // LEAST_SHARE))
        count = self._shares * math.ceil(envs / (self._shares * max(1, BLOCK_ROWS // agents)))
        blocks = [
            slice(first, min(first + math.ceil(envs / count), envs))
            for first in range(0, envs, math.ceil(envs / count))
        ]
        sizes = {block.stop - block.start: block for block in blocks}
        self._passes = {size: self._record(setting, block) for size, block in sizes.items()}
        names = next(iter(self._passes.values())).sums
        self._sums = np.zeros((len(blocks), len(names)), np.float32)
        self._refresh, self._opening, self._closing = Program(), Program(), Program()
        parts, arenas = [Program() for _ in range(self._shares)], dict[Hashable, Array]()
        for number, block in enumerate(blocks):
            key = share, size = number % self._shares, block.stop - block.start
            sums = {name: self._sums[number, k, ...] for k, name in enumerate(names)}
            linked = self._passes[size].link({**self._arrays(block), **sums}, arenas.get(key))
            if key not in arenas:
                arenas[key] = linked.arena
                self._refresh.extend(linked.refresh)
                self._opening.extend(linked.opening)
                self._closing.extend(linked.closing)
            parts[share].extend(linked.body)
        self.program = self._step = setting.crew.side_by_side(parts, rollout.steps)
        self._setting, self._versions = setting, []

    def _arrays(self, envs: slice) -> dict[Hashable, Array | PerStep]:
        rollout, rows = self._rollout, slice(envs.start * self._rollout.agents, envs.stop * self._rollout.agents)
        names = *shown_names(rollout, masks=False), *["legal"] * bool(rollout.legal.size), "action", "log_prob"
        stepped = {name: getattr(rollout, name) for name in names} | {"noise": self._noise}
        return {
            **{name: PerStep(array[:, envs]) for name, array in stepped.items() if array is not None},
            **{("state", k): part[rows] for k, part in enumerate(self._state)},
        }

    def _record(self, setting: Setting, envs: slice) -> Pass:
        rollout, policy = self._rollout, setting.policy

        def describe(recording: Recording) -> Work:
            def given(name: Hashable, array: Array, dtype: str) -> Tensor:
                return recording.given(torch.from_numpy(array.copy()), Leaf(name, array.shape, dtype))

            arrays = {name: each.array[:1] for name, each in self._arrays(envs).items() if isinstance(each, PerStep)}
            shown = {
                str(name): given(name, row, row.dtype.str[1:]) for name, row in arrays.items() if name != "symbols"
            }
            rows, noise = slice((envs.stop - envs.start) * rollout.agents), shown.get("noise")
            state = tuple([given(("state", k), part[rows], "f4") for k, part in enumerate(rollout.state)])
            for_symbols = noise[..., rollout.actions.width :] if noise is not None and rollout.symbols.size else None
            outputs, _, state, speech = policy(as_steps(rollout, shown, for_symbols), state, value=False)
            action = policy.action_head.choose(outputs, noise)
            log_prob = policy.action_head.score(outputs, action)[0]
            results: dict[Hashable, Tensor] = {"action": action, "log_prob": log_prob}
            if speech:
                results |= {"symbols": speech.symbols, "log_prob": log_prob + speech.log_prob}
            results |= {("state", k): part for k, part in enumerate(state)}
            return Work({name: recording.result(tensor) for name, tensor in results.items()})

        return Pass(setting.weights, describe, setting.watch)
