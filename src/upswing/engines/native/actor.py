"""Acting on the native engine."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from upswing.compiler.graph.analysis import around
from upswing.compiler.graph.nodes import Leaf
from upswing.compiler.kernels.jit import Array
from upswing.compiler.program import PerStep, Program
from upswing.compiler.threads import ThreadPool
from upswing.compiler.torch_frontend.integers import EXACT, TOO_LARGE
from upswing.compiler.torch_frontend.passes import Pass, Work
from upswing.compiler.torch_frontend.recording import Recording
from upswing.compiler.torch_frontend.rules import InexactError
from upswing.engines.interface import Compiled
from upswing.engines.native.blocks import BLOCK_ROWS, LEAST_SHARE, EngineState
from upswing.engines.torch.transfers import as_steps, shown_names
from upswing.envs.rollout import Rollout

LEAST_ROWS = 4  # Fewer would leave a product waiting for its weights.


class CompiledActing:
    """Each thread takes its own envs through every step, and waits for no other."""

    def __init__(self, groups: Sequence[slice], acts: Sequence[Program], pool: ThreadPool, steps: int) -> None:
        self.groups, self._acts, self._pool, self._steps = groups, acts, pool, steps
        self._follows: Sequence[Program] | None = None

    def play(self, follows: Sequence[Program] = ()) -> None:
        if follows != self._follows:
            rollouts = [Program() for _ in self._acts]
            for rollout, *calls in itertools.zip_longest(rollouts, self._acts, follows, fillvalue=Program()):
                rollout.repeat(Program(*calls), range(self._steps))
            self._follows, self._whole = follows, self._pool.side_by_side(rollouts)
        self._pool.run(self._whole, len(self._acts))


class NativeActor:
    """Each thread has a group of envs, which it takes a block at a time. `current` gives the engine's state."""

    def __init__(self, current: Callable[[], EngineState], rollout: Rollout, noise: np.ndarray | None) -> None:
        self._current, self._rollout, self._noise = current, rollout, noise
        self._memory = [np.zeros(part.shape, np.float32) for part in rollout.state]
        self._engine_state: EngineState | None = None
        self._versions: list[tuple[int, int]] = []
        self.compiled: Compiled | None = None

    def begin(self) -> None:
        engine_state = self._current()
        if engine_state is not self._engine_state:
            self._link(engine_state)
        if (versions := [work.pull() for work in self._passes.values()]) != self._versions:
            self._refresh.run()
            self._versions = versions
        if self._sums.size:
            self._opening.run()
        if self._rollout.symbols.size:
            self._rollout.symbols[:] = -1
        if any(part.dtype.kind == "i" and around(part).reach >= EXACT for part in self._rollout.state if part.size):
            raise InexactError(f"{TOO_LARGE} (in the memory's state)")
        self.set_memory(self._rollout.state)

    def act(self, t: int) -> None:
        """If it raises `InexactError`, the memory is as it was, so that another engine can take the step."""
        before = None if self.compiled else [part.copy() for part in self._memory]
        if self._step_threads > 1:
            self._pool.run(self._step, self._step_threads, t, t + 1)
        else:
            self._step.run(t, t + 1)
        if before is not None:
            try:
                self._check()
            except InexactError:
                self.set_memory(before)
                raise

    def memory(self) -> list[np.ndarray]:
        return [part.astype(like.dtype) for part, like in zip(self._memory, self._rollout.state, strict=True)]

    def set_memory(self, state: Sequence[np.ndarray]) -> None:
        for part, source in zip(self._memory, state, strict=True):
            part[:] = source

    def end(self) -> list[np.ndarray]:
        if self._sums.size:
            self._check()
        return self.memory()

    def _check(self) -> None:
        self._closing.run()
        if np.count_nonzero(self._sums):
            next(iter(self._passes.values())).check(self._sums)

    def _link(self, engine_state: EngineState) -> None:
        rollout, self._pool = self._rollout, engine_state.pool
        work = rollout.envs * rollout.agents * engine_state.policy.size
        shares = min(self._pool.size, rollout.envs * rollout.agents // LEAST_ROWS, work * rollout.steps // LEAST_SHARE)
        groups = _divided(slice(0, rollout.envs), shares)
        most = max(1, BLOCK_ROWS // rollout.agents)
        blocks = [_divided(envs, math.ceil((envs.stop - envs.start) / most)) for envs in groups]
        sizes = {block.stop - block.start: block for block in itertools.chain(*blocks)}
        self._passes = {size: self._record(engine_state, block) for size, block in sizes.items()}
        names = next(iter(self._passes.values())).sums
        self._sums = np.zeros((rollout.envs, len(names)), np.float32)
        self._refresh, self._opening, self._closing = Program(), Program(), Program()
        acts = [Program() for _ in groups]
        for act, own in zip(acts, blocks, strict=True):
            arenas: dict[int, Array] = {}
            for block in own:
                sums = {name: self._sums[block.start, k, ...] for k, name in enumerate(names)}
                size = block.stop - block.start
                linked = self._passes[size].link({**self._arrays(block), **sums}, arenas.get(size))
                if size not in arenas:
                    arenas[size] = linked.arena
                    self._refresh.extend(linked.refresh)
                    self._opening.extend(linked.opening)
                    self._closing.extend(linked.closing)
                act.extend(linked.body)
        self._step_threads = len(acts) if work >= len(acts) * LEAST_SHARE else 1
        self._step = self._pool.side_by_side(acts, rollout.steps) if self._step_threads > 1 else Program(*acts)
        self._engine_state, self._versions, self.compiled = engine_state, [], None
        if not any(each.may_be_inexact for each in self._passes.values()):  # Or else each step must be looked at.
            self.compiled = CompiledActing(groups, acts, self._pool, rollout.steps)

    def _arrays(self, envs: slice) -> dict[Hashable, Array | PerStep]:
        rollout, rows = self._rollout, slice(envs.start * self._rollout.agents, envs.stop * self._rollout.agents)
        names = [*shown_names(rollout, masks=False), "action", "log_prob"]
        if rollout.legal.size:
            names.append("legal")
        stepped = {name: getattr(rollout, name) for name in names} | {"noise": self._noise}
        return {
            **{name: PerStep(array[:, envs]) for name, array in stepped.items() if array is not None},
            **{("state", k): part[rows] for k, part in enumerate(self._memory)},
        }

    def _record(self, engine_state: EngineState, envs: slice) -> Pass:
        rollout, policy = self._rollout, engine_state.policy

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

        return Pass(engine_state.weights, describe, engine_state.watch)


def _divided(envs: slice, count: int) -> list[slice]:
    """Into at most `count` parts. All but the last are of one size, so that two recordings serve."""
    size = math.ceil((envs.stop - envs.start) / max(1, count))
    return [slice(first, min(first + size, envs.stop)) for first in range(envs.start, envs.stop, size)]
