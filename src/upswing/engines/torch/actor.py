"""Acting on the torch engine, with one transfer each way for a step."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from upswing.engines.interface import Compiled
from upswing.engines.torch.steps import as_steps, shown_names
from upswing.engines.torch.transfers import download, upload
from upswing.envs.rollout import Rollout
from upswing.nn.policy import Outputs, Policy


class TorchActor:
    compiled: Compiled | None = None

    def __init__(
        self, policy: Policy, forward: Callable[..., Outputs], rollout: Rollout, noise: np.ndarray | None
    ) -> None:
        self._policy, self._forward, self._rollout, self._noise = policy, forward, rollout, noise

    def begin(self) -> None:
        self._device, noise = self._policy.return_scale.device, [] if self._noise is None else [self._noise]
        moved = upload([*self._rollout.state, *noise], self._device)
        self._drawn = moved.pop() if noise else None
        self._state = tuple(moved)
        self._steps: list[tuple[Tensor, Tensor]] = []
        self._speech: list[Tensor] = []
        self._rollout.symbols[:] = -1

    @torch.no_grad()
    def act(self, t: int) -> None:
        rollout, row, names = self._rollout, slice(t, t + 1), shown_names(self._rollout)
        shown = upload([getattr(rollout, name)[row] for name in names], self._device)
        noise = None if self._drawn is None else self._drawn[row]
        for_symbols = noise[..., rollout.actions.width :] if noise is not None and rollout.symbols.size else None
        steps = as_steps(rollout, dict(zip(names, shown, strict=True)), for_symbols)
        outputs, _, self._state, speech = self._forward(steps, self._state, value=False)
        assert outputs is not None
        action = self._policy.action_head.choose(outputs, noise)
        self._steps.append((outputs, action))
        self._stop = t + 1
        if speech:
            rollout.action[row], rollout.symbols[row] = download([action, speech.symbols])
            self._speech.append(speech.log_prob)
        else:
            rollout.action[row] = action.numpy(force=True)

    def memory(self) -> list[np.ndarray]:
        return download(self._state) if self._state else []

    def set_memory(self, state: Sequence[np.ndarray]) -> None:
        self._state = tuple(upload(state, self._device))

    @torch.no_grad()
    def end(self) -> list[np.ndarray]:
        """Scoring all steps at once saves a dozen small operations on each."""
        if not self._steps:
            return self.memory()
        log_prob = self._policy.action_head.score(*map(torch.cat, zip(*self._steps, strict=True)))[0]
        if self._speech:
            log_prob += torch.cat(self._speech)
        self._rollout.log_prob[self._stop - len(log_prob) : self._stop], *memory = download([log_prob, *self._state])
        return memory
