"""Adam or SOAP on any torch module, behind a guard that keeps an inf or NaN away from the weights."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from upswing.base.errors import GuardError
from upswing.base.findings import Finding
from upswing.base.guards import first_non_finite
from upswing.engines import soap


class GuardedAdam:
    """Steps a module's trainable parameters. Change `lr` at any time. `factor(name)` multiplies it."""

    def __init__(
        self,
        module: nn.Module,
        *,
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        max_grad_norm: float | None = None,
        factor: Callable[[str], float] = lambda name: 1.0,
    ) -> None:
        self.lr, self._betas, self._eps, self._max_norm = lr, betas, eps, max_grad_norm
        self._parameters = dict(module.named_parameters())
        self._factors = {name: factor(name) for name in self._parameters}
        self._state = {name: self._fresh(weight) for name, weight in self._parameters.items() if weight.requires_grad}

    def step(self, loss: Tensor) -> float:
        """Take one step down `loss`, and return the gradient's norm before clipping."""
        self.clear()
        loss.backward()
        return self.apply()

    def clear(self) -> None:
        for weight in self._parameters.values():
            weight.grad = None

    def apply(self) -> float:
        """Step along the gradients that the parameters hold, and return their norm before clipping."""
        norm = float(self.apply_unless_broken())
        if not math.isfinite(norm):
            held = ((name, weight.grad) for name, weight in self._parameters.items())
            blame_gradient((name, gradient.cpu()) for name, gradient in held if gradient is not None)
        return norm

    @torch.no_grad()
    def apply_unless_broken(self) -> Tensor:
        """The same without waiting for the device: if the norm is not finite, no step is taken."""
        gradients = {name: weight.grad for name, weight in self._parameters.items() if weight.grad is not None}
        for name in gradients:
            weight, parts = self._parameters[name], self._state.get(name)
            # It was frozen until now, or has a new layout. The fused step would pair the wrong entries.
            if parts is None or parts["mean"].stride() != weight.stride():
                self._state[name] = self._fresh(weight)
                for key, part in (parts or {}).items():
                    self._state[name][key].copy_(part)
        norm = nn.utils.get_total_norm(gradients.values()).float()
        excess = ((norm + 1e-6) / self._max_norm).clamp(min=1) if self._max_norm else None
        self._step({name: self._parameters[name] for name in gradients}, gradients, excess, norm.isfinite())
        return norm

    def state(self) -> dict[str, dict[str, Tensor]]:
        """A copy of Adam's `mean`, `square` and `steps` for each parameter, by name."""
        return {name: {key: part.clone() for key, part in parts.items()} for name, parts in self._state.items()}

    def load_state(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        for name, weight in self._parameters.items():
            if name in state or name in self._state:
                self._state[name] = self._fresh(weight)
            for key, part in self._state[name].items() if name in state else ():
                part.copy_(torch.as_tensor(state[name][key]))

    def _fresh(self, weight: Tensor) -> dict[str, Tensor]:
        steps = weight.new_zeros((), dtype=torch.float32)
        return {"mean": torch.zeros_like(weight), "square": torch.zeros_like(weight), "steps": steps}

    def _step(
        self, weights: dict[str, Tensor], gradients: dict[str, Tensor], excess: Tensor | None, is_finite: Tensor
    ) -> None:
        """The gradients are too long by the factor `excess`."""
        is_broken = (~is_finite).float()
        for factor in {self._factors[name] for name in gradients}:
            names = [name for name in gradients if self._factors[name] == factor]
            # The function behind torch.optim.Adam: the class takes over a second to import torch's compiler.
            adam(
                [weights[name] for name in names],
                [gradients[name] for name in names],
                [self._state[name]["mean"] for name in names],
                [self._state[name]["square"] for name in names],
                [],
                [self._state[name]["steps"] for name in names],
                fused=True,
                grad_scale=excess,
                found_inf=is_broken,
                amsgrad=False,
                beta1=self._betas[0],
                beta2=self._betas[1],
                lr=self.lr * factor,
                weight_decay=0.0,
                eps=self._eps,
                maximize=False,
            )


class GuardedSoap(GuardedAdam):
    @cached_property
    def _counts(self) -> dict[str, Counter[str]]:
        """The state's `steps` and `renewed` of each matrix, kept here too so that no step waits for the device."""
        return defaultdict(Counter)

    def renew_bases(self) -> None:
        """Call it before each run of steps."""
        for name, counts in self._counts.items():
            if soap.is_due(counts["steps"], counts["renewed"]):
                soap.renew(self._state[name])
                counts["renewed"] = counts["steps"]

    def load_state(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        super().load_state(state)
        self._counts.clear()
        for name in (name for name in state if "renewed" in self._state.get(name, ())):
            self._counts[name].update({key: int(state[name][key]) for key in ("steps", "renewed")})

    def _fresh(self, weight: Tensor) -> dict[str, Tensor]:
        return super()._fresh(weight) | soap.first_bases(weight)

    def _step(
        self, weights: dict[str, Tensor], gradients: dict[str, Tensor], excess: Tensor | None, is_finite: Tensor
    ) -> None:
        steps, turned = {}, {}
        for name, gradient in gradients.items():
            if axes := soap.turned_axes(gradient.shape):
                state, clipped = self._state[name], (gradient if excess is None else gradient / excess)
                clipped = clipped.where(is_finite, 0)
                for axis in axes:
                    vectors = clipped.movedim(axis, 0)
                    state[f"covariance_{axis}"].addmm_(vectors, vectors.T)
                    gradient = soap.along(state[f"basis_{axis}"].T, gradient, axis)
                self._counts[name]["steps"] += 1
                steps[name] = torch.zeros_like(state["mean"])
                turned[name] = torch.empty_like(state["mean"]).copy_(gradient)
        super()._step(weights | steps, gradients | turned, excess, is_finite)
        for name, step in steps.items():
            for axis in soap.turned_axes(step.shape):
                step = soap.along(self._state[name][f"basis_{axis}"], step, axis)
            weights[name].add_(step)


def blame_gradient(gradients: Iterable[tuple[str, Any]]) -> NoReturn:
    """Name the first bad entry of gradients whose norm is not finite."""
    advice = "No update was made. Lower the learning rate, or look for a very large loss."
    for name, gradient in gradients:
        if (index := first_non_finite(gradient)) is not None:
            message = f"The gradient of {name}{list(index)} is {float(gradient[index])}. {advice}"
            raise GuardError(Finding("non-finite", message))
    raise GuardError(Finding("non-finite", f"The gradient is so large that its norm overflows. {advice}"))
