"""The `torch` engine: any module, any device, and autograd."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from upswing.data.rollout import Rollout, flat
from upswing.engines.interface import ADAM_BETAS, ADAM_EPS, SameParameters
from upswing.engines.loss import Loss
from upswing.engines.torch.optimizer import GuardedAdam
from upswing.kernels.program import Program
from upswing.nn.communication import Channel, Speech
from upswing.nn.policy import Outputs, Policy, Steps
from upswing.nn.recurrent import State

MAX_ROWS = 4096  # A pass without a gradient takes about this many slots at a time, which bounds its memory.


class TorchEngine:
    name = "torch"

    def __init__(self, policy: Policy, max_grad_norm: float | None = None) -> None:
        self.policy, self.device = policy, policy.return_scale.device
        self._parameters, self._same_parameters = list(policy.parameters()), SameParameters(policy)
        self._descent = GuardedAdam(policy, lr=0.0, betas=ADAM_BETAS, eps=ADAM_EPS, max_grad_norm=max_grad_norm)
        self._terms: dict[tuple[Loss, int], tuple[Program, np.ndarray, np.ndarray, np.ndarray]] = {}

    def actor(self, rollout: Rollout, noise: np.ndarray | None) -> "TorchActor":
        return TorchActor(self, rollout, noise)

    @torch.no_grad()
    def values(self, rollout: Rollout, index: np.ndarray) -> np.ndarray:
        parts = [self.run(rollout, part, act=False).value for part in _by_columns(index)]
        return torch.cat([part for part in parts if part is not None], 1).cpu().numpy()

    @torch.no_grad()
    def log_probs(self, rollout: Rollout) -> np.ndarray:
        indexes = _by_columns(rollout.slots[: rollout.steps])
        parts = [self._score(rollout, part, self.run(rollout, part, value=False))[0] for part in indexes]
        return torch.cat(parts, 1).cpu().numpy()

    @torch.enable_grad()
    def descend(self, rollout: Rollout, index: np.ndarray, loss: Loss, lr: float) -> float:
        outputs = self.run(rollout, index)
        assert outputs.value is not None
        scores = torch.stack([*self._score(rollout, index, outputs), outputs.value]).flatten(1)
        derivatives = self._differentiate(loss, index, scores.detach().cpu().numpy())
        self._descent.lr = lr
        self._descent.clear()
        scores.backward(self.tensor(derivatives))
        return self._descent.apply()

    def snapshot(self) -> Callable[[], None]:
        self._same_parameters.require()
        saved, state = {weight: weight.detach().clone() for weight in self._parameters}, self.state()

        def restore() -> None:
            for weight, value in saved.items():
                weight.detach().copy_(value)
            self.load_state(state)

        return restore

    def state(self) -> Mapping[str, Mapping[str, Any]]:
        return self._descent.state()

    def load_state(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        self._descent.load_state(state)

    def run(self, rollout: Rollout, index: np.ndarray, *, act: bool = True, value: bool = True) -> Outputs:
        """The policy along `index`, whose first row, if there is memory, is in the rollout's first."""
        state = tuple(self.tensor(part[index[0].ravel()]) for part in rollout.state)
        return self.policy(self.steps(rollout, index, masks=act), state, act=act, value=value, carry=False)

    def steps(self, rollout: Rollout, index: np.ndarray, *, masks: bool = True, noise: Tensor | None = None) -> Steps:
        def take(array: np.ndarray) -> Tensor:
            return self.tensor(flat(array).take(index, 0))

        channel = None
        if comm := rollout.comm:
            near = take(rollout.neighbours) if comm.neighbours else None
            if comm.range is not None:
                position = take(rollout.position)
                within = (position[..., None, :] - position[..., None, :, :]).norm(dim=-1) <= comm.range
                near = within if near is None else near & within
            channel = Channel(take(rollout.valid), near, take(rollout.symbols) if comm.symbols else None, noise)
        legal = take(rollout.legal) if masks and rollout.masked else None
        return Steps(take(rollout.obs), take(rollout.start), legal, channel)

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def _score(self, rollout: Rollout, index: np.ndarray, outputs: Outputs) -> tuple[Tensor, Tensor]:
        assert outputs.action is not None
        action = self.tensor(flat(rollout.action).take(index, 0)).nan_to_num(0.0, 0.0, 0.0)
        log_prob, entropy = self.policy.action_head.score(outputs.action, action)
        if outputs.speech is None:
            return log_prob, entropy
        return log_prob + outputs.speech.log_prob, entropy + outputs.speech.entropy

    def _differentiate(self, loss: Loss, index: np.ndarray, scores: np.ndarray) -> np.ndarray:
        if (loss, index.size) not in self._terms:
            buffers = np.zeros(index.size, np.int64), np.zeros_like(scores), np.zeros_like(scores)
            program = Program()
            loss.record(program, *buffers)
            self._terms[loss, index.size] = program, *buffers
        program, slots, given, derivatives = self._terms[loss, index.size]
        slots[:], given[:] = index.ravel(), scores
        program.run()
        return derivatives


class TorchActor:
    program: Program | None = None

    def __init__(self, engine: TorchEngine, rollout: Rollout, noise: np.ndarray | None) -> None:
        self._engine, self._rollout, self._noise = engine, rollout, noise

    def begin(self) -> None:
        self._state: State = tuple(self._engine.tensor(part.copy()) for part in self._rollout.state)
        self._outputs: list[Tensor] = []
        self._speech: list[Speech] = []
        self._rollout.symbols[:] = -1

    @torch.no_grad()
    def act(self, t: int) -> None:
        engine, rollout, width = self._engine, self._rollout, self._rollout.actions.width
        noise = None if self._noise is None else engine.tensor(self._noise[t : t + 1])
        for_symbols = noise[..., width:] if noise is not None and rollout.symbols.size else None
        steps = engine.steps(rollout, rollout.slots[t : t + 1], noise=for_symbols)
        outputs, _, self._state, speech = engine.policy(steps, self._state, value=False)
        rollout.action[t : t + 1] = engine.policy.action_head.choose(outputs, noise).cpu().numpy()
        self._outputs.append(outputs)
        if speech:
            rollout.symbols[t : t + 1] = speech.symbols.cpu().numpy()
            self._speech.append(speech)

    @torch.no_grad()
    def end(self) -> list[np.ndarray]:
        """Scoring all steps at once saves a dozen small operations on each."""
        if steps := len(self._outputs):
            action = self._engine.tensor(self._rollout.action[:steps])
            log_prob = self._engine.policy.action_head.score(torch.cat(self._outputs), action)[0]
            if self._speech:
                log_prob += torch.cat([speech.log_prob for speech in self._speech])
            self._rollout.log_prob[:steps] = log_prob.cpu().numpy()
        return [part.cpu().numpy() for part in self._state]


def _by_columns(index: np.ndarray) -> list[np.ndarray]:
    return np.array_split(index, min(index.shape[1], 1 + (index.size - 1) // MAX_ROWS), axis=1)
