"""The `torch` engine: any module, any device, and autograd. Learning never waits for the device."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from upswing.engines.interface import ADAM, Compiled, Optimizer
from upswing.engines.torch.loss import PolicyScores, TorchLoss
from upswing.engines.torch.optimizer import GuardedAdam, GuardedSoap
from upswing.engines.torch.transfers import as_steps, download, shown_names, upload
from upswing.envs.rollout import Rollout, flat
from upswing.nn.policy import Outputs, Policy
from upswing.nn.recurrent import Packing, State
from upswing.nn.trunk import Steps
from upswing.objectives.base import Objective

MAX_ROWS = 4096  # A pass without a gradient takes about this many slots at a time, which bounds its memory,
MAX_PIXELS = 2**23  # and fewer if they hold more pixels than this.


class DeviceIndex(NamedTuple):
    """An index on the device, with what the host worked out about it."""

    slots: Tensor
    counted: Tensor | None  # The places in the flat index of the slots that count, unless all do.
    packing: Packing | None


class TorchEngine:
    """With `bf16`, the policy's products take that precision. Weights, memory and losses stay float32."""

    name = "torch"

    def __init__(
        self, policy: Policy, max_grad_norm: float | None = None, *, bf16: bool = False, optimizer: Optimizer = ADAM
    ) -> None:
        self.policy, self.device, self.bf16 = policy, policy.return_scale.device, bf16
        self._parameters = list(policy.parameters())
        self._adam = (GuardedSoap if optimizer.soap else GuardedAdam)(
            policy,
            lr=0.0,
            betas=optimizer.betas,
            eps=optimizer.eps,
            max_grad_norm=max_grad_norm,
            factor=optimizer.factor,
        )

    def actor(self, rollout: Rollout, noise: np.ndarray | None) -> "TorchActor":
        return TorchActor(self.policy, self.forward, rollout, noise)

    @torch.no_grad()
    def values(self, rollout: Rollout, index: np.ndarray) -> Tensor:
        parts = [self.run(rollout, part, act=False).value for part in self.place(rollout, _by_columns(rollout, index))]
        return torch.cat([part for part in parts if part is not None], 1)

    @torch.no_grad()
    def log_probs(self, rollout: Rollout) -> Tensor:
        parts = self.place(rollout, _by_columns(rollout, rollout.slots[: rollout.steps]))
        return torch.cat([self._score(rollout, part, self.run(rollout, part, value=False))[0] for part in parts], 1)

    @torch.enable_grad()
    def fit(
        self,
        rollout: Rollout,
        minibatches: Sequence[np.ndarray],
        objective: Objective,
        targets: Mapping[str, Tensor],
        lr: float,
    ) -> Mapping[str, Tensor]:
        loss, norms, self._adam.lr = TorchLoss(rollout, objective, targets), [], lr
        if isinstance(self._adam, GuardedSoap):
            self._adam.renew_bases()
        for placed in self.place(rollout, minibatches):
            self._adam.clear()
            loss(*self.scores(rollout, placed)).backward()
            norms.append(self._adam.apply_unless_broken())
        return loss.means() | {"grad_norm": torch.stack(norms).mean()}

    def exclusive(self) -> AbstractContextManager[None]:
        return nullcontext()

    def take_up_weights(self) -> None:
        """It has no copy of them."""

    def snapshot(self) -> Callable[[], None]:
        saved, state = {weight: weight.detach().clone() for weight in self._parameters}, self.state()

        def restore() -> None:
            for weight, value in saved.items():
                weight.detach().copy_(value)
            self.load_state(state)

        return restore

    def state(self) -> Mapping[str, Mapping[str, Any]]:
        return self._adam.state()

    def load_state(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        self._adam.load_state(state)

    def place(self, rollout: Rollout, indexes: Sequence[np.ndarray]) -> list[DeviceIndex]:
        """All of `indexes` on the device, in one transfer."""
        plans, arrays = [], []
        for index in indexes:
            valid, packing = flat(rollout.valid)[index], None
            arrays.append(index)
            if not valid.all():
                arrays.append(np.flatnonzero(valid))
            if rollout.state:
                packing = Packing.of(flat(rollout.start)[index].reshape(len(index), -1))
            if packing:
                arrays += [packing.place, packing.carried]
            plans.append((valid.all(), packing))

        moved, placed = iter(upload(arrays, self.device)), []
        for all_valid, packing in plans:
            slots = next(moved)
            counted = None if all_valid else next(moved)
            if packing:
                packing = packing._replace(place=next(moved), carried=next(moved))
            placed.append(DeviceIndex(slots, counted, packing))
        return placed

    def scores(self, rollout: Rollout, placed: DeviceIndex) -> tuple[PolicyScores, Tensor]:
        """Those of a minibatch's valid slots, and the slots."""
        outputs = self.run(rollout, placed)
        parts = *self._score(rollout, placed, outputs), outputs.value, outputs.action, placed.slots
        *scores, slots = (flat(part) if placed.counted is None else flat(part)[placed.counted] for part in parts)
        return PolicyScores(*scores), slots

    def run(self, rollout: Rollout, placed: DeviceIndex, *, act: bool = True, value: bool = True) -> Outputs:
        """The policy along an index whose first row, if there is memory, is in the rollout's first."""
        steps, state = steps_at(rollout, placed.slots, masks=act)
        return self.forward(steps._replace(packing=placed.packing), state, act=act, value=value, carry=False)

    def forward(self, steps: Steps, state: State, **wanted: bool) -> Outputs:
        with torch.autocast(self.device.type, torch.bfloat16) if self.bf16 else nullcontext():
            outputs: Outputs = self.policy(steps, state, **wanted)
        if not self.bf16:
            return outputs
        action, value = (None if part is None else part.float() for part in outputs[:2])
        state = tuple(part.to(before.dtype) for part, before in zip(outputs.state, state, strict=False))
        return outputs._replace(action=action, value=value, state=state)

    def _score(self, rollout: Rollout, placed: DeviceIndex, outputs: Outputs) -> tuple[Tensor, Tensor]:
        assert outputs.action is not None
        action = _take(rollout, rollout.action, placed.slots).nan_to_num(0.0, 0.0, 0.0)
        log_prob, entropy = self.policy.action_head.score(outputs.action, action)
        if outputs.speech is None:
            return log_prob, entropy
        return log_prob + outputs.speech.log_prob, entropy + outputs.speech.entropy


class TorchActor:
    """It makes one transfer each way for a step."""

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


def steps_at(rollout: Rollout, index: Tensor, *, masks: bool = True) -> tuple[Steps, State]:
    shown = {name: _take(rollout, getattr(rollout, name), index) for name in shown_names(rollout, masks=masks)}
    state = tuple(rollout.tensor(part, index.device)[index[0].flatten()] for part in rollout.state)
    return as_steps(rollout, shown), state


def _take(rollout: Rollout, array: np.ndarray, index: Tensor) -> Tensor:
    rows = flat(rollout.tensor(array, index.device))
    return rows.index_select(0, index.flatten()).view(*index.shape, *rows.shape[1:])


def _by_columns(rollout: Rollout, index: np.ndarray) -> list[np.ndarray]:
    rows = max(1, min(MAX_ROWS, MAX_PIXELS // max(1, rollout.observations.pixel_count)))
    return np.array_split(index, min(index.shape[1], 1 + (index.size - 1) // rows), axis=1)
