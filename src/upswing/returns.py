"""Return estimators, right at terminations and truncations.

Every input is time-major, `[T, ...]`, and all have one shape. `next_value[t]` is the value of the observation
that step t really led to, which at an episode's end is the final one and not the next episode's first.
Termination drops the bootstrap, truncation keeps it, and both cut the trace; if both are set, termination wins.
Below, `d[t] = reward[t] + gamma * next_value[t] - value[t]`.

Tensors give tensors and NumPy arrays give arrays. Inputs are never changed. On a CPU one compiled scan does the
work; plain torch takes over on other devices, under `torch.compile` and where a gradient is needed.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from upswing.base.errors import ConfigError, ShapeError
from upswing.base.tensors import is_constant_array, require_shape
from upswing.compiler.kernels.jit import Kernel
from upswing.compiler.kernels.scan import (
    MAX_LOG_RATIO,
    SCANS,
    finish_vtrace,
    one_step_return,
    temporal_difference,
    upgoing,
    vtrace_advantage,
)
from upswing.compiler.torch_frontend.scan import Tensors, is_recording, scan

__all__ = ["gae", "lambda_returns", "upgo", "vtrace"]

X = TypeVar("X", Tensor, np.ndarray)
INPUTS = "reward", "value", "next_value", "terminated", "truncated", "log_ratio"


def gae(reward: X, value: X, next_value: X, terminated: X, truncated: X, *, gamma: float, lam: float) -> X:
    """Generalised advantage estimates: `advantage[t] = d[t] + gamma * lam * advantage[t + 1]`."""
    return _estimate(temporal_difference, (reward, value, next_value, terminated, truncated), gamma, lam)


def lambda_returns(reward: X, value: X, next_value: X, terminated: X, truncated: X, *, gamma: float, lam: float) -> X:
    """`value + gae(...)`: the one-step return at `lam=0`, and the Monte Carlo return at `lam=1`."""
    return gae(reward, value, next_value, terminated, truncated, gamma=gamma, lam=lam) + value


def upgo(reward: X, value: X, next_value: X, terminated: X, truncated: X, *, gamma: float = 1.0) -> X:
    """AlphaStar's upgoing return: `G[t] = reward[t] + gamma * (G[t + 1] if d[t + 1] >= 0 else next_value[t])`."""
    return _estimate(upgoing, (reward, value, next_value, terminated, truncated), gamma)


def vtrace(
    reward: X,
    value: X,
    next_value: X,
    terminated: X,
    truncated: X,
    log_ratio: X,
    *,
    gamma: float,
    lam: float = 1.0,
    rho_max: float = 1.0,
    c_max: float = 1.0,
) -> tuple[X, X]:
    """IMPALA's value target and advantage. `log_ratio` is `log pi(a) - log mu(a)`, where mu acted.

    With `rho = min(rho_max, pi / mu)` and `c = lam * min(c_max, pi / mu)`:

        target[t] - value[t] = rho[t] * d[t] + gamma * c[t] * (target[t + 1] - value[t + 1])
        advantage[t] = rho[t] * (reward[t] + gamma * ((1 - lam) * next_value[t] + lam * target[t + 1]) - value[t])
    """
    inputs = reward, value, next_value, terminated, truncated, log_ratio
    _check(inputs, gamma, lam)
    if not (rho_max > 0 and c_max >= 0):
        raise ConfigError(f"rho_max must be above 0 and c_max at least 0, not {rho_max} and {c_max}.")
    arrays, settings = _as_arrays(inputs), (gamma, lam, rho_max, c_max, 1.0)
    if arrays is None:
        return _plain_vtrace(inputs[:5], log_ratio, settings)
    target, advantage = _compiled_vtrace(arrays[:5], arrays[5], settings)
    return _like(reward, target), _like(reward, advantage)


def _estimate(rule: Kernel, steps: Sequence[Any], gamma: float, lam: float = 1.0) -> Any:
    _check(steps, gamma, lam)
    if (arrays := _as_arrays(steps)) is None:
        return _plain_scan(rule, steps, None, (gamma, lam, 1.0, 1.0))
    return _like(steps[0], compiled_scan(rule, arrays, gamma, lam))


def _check(inputs: Sequence[Any], gamma: float, lam: float) -> None:
    named = dict(zip(INPUTS, inputs, strict=False))
    kind = Tensor if isinstance(inputs[0], Tensor) else np.ndarray
    for name, array in named.items():
        if not isinstance(array, kind):
            raise ShapeError(f"{name} is a {type(array).__name__}. Give all tensors or all NumPy arrays.")
    if inputs[0].ndim == 0:
        raise ShapeError("reward has no axes. Give arrays of shape [T, ...], time first.")
    require_shape(inputs[0].shape, "the same as reward", **named)
    is_scheduled = isinstance(gamma, Tensor) and is_recording()  # Its value cannot be read then.
    if not ((is_scheduled or 0 <= gamma <= 1) and 0 <= lam <= 1):
        raise ConfigError(f"gamma and lam must be between 0 and 1, not {gamma} and {lam}.")


def _as_arrays(inputs: Sequence[Any]) -> Sequence[np.ndarray] | None:
    """None where the work is for torch."""
    if not isinstance(inputs[0], Tensor):
        return inputs
    if is_recording() or not all(map(is_constant_array, inputs)):
        return None
    return [tensor.numpy(force=True) for tensor in inputs]


def _like(given: Any, result: np.ndarray) -> Any:
    return torch.from_numpy(result) if isinstance(given, Tensor) else result


def compiled_scan(rule: Kernel, steps: Sequence[Any], gamma: float = 1.0, lam: float = 1.0) -> np.ndarray:
    """Run `rule` over NumPy arrays, with ratios of 1. Flags may be None."""
    rows = _as_rows(steps)
    out = np.empty_like(rows[0])
    SCANS[rule](*rows, None, np.array([gamma, lam, 1, 1, 1], out.dtype), out)
    return out.reshape(steps[0].shape)


def _compiled_vtrace(
    steps: Sequence[np.ndarray], log_ratio: np.ndarray, settings: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    rows = _as_rows(steps)
    out, ratio = np.empty_like(rows[0]), np.empty_like(rows[0])
    np.exp(np.minimum(log_ratio.reshape(ratio.shape), MAX_LOG_RATIO, out=ratio), out=ratio)
    arguments = *rows, ratio, np.array(settings, out.dtype), out
    SCANS[temporal_difference](*arguments)
    finish_vtrace(*arguments)
    return out.reshape(log_ratio.shape), ratio.reshape(log_ratio.shape)


def _as_rows(steps: Sequence[Any]) -> list[Any]:
    """Each contiguous and `[T, N]`. The three numbers are in float64 if any of them is, and else in float32."""
    shape = len(steps[0]), math.prod(steps[0].shape[1:])
    dtype = np.float64 if np.float64 in [array.dtype.type for array in steps[:3]] else np.float32
    typed = zip(steps, (dtype, dtype, dtype, np.bool_, np.bool_), strict=True)
    return [None if array is None else np.ascontiguousarray(array, kind).reshape(shape) for array, kind in typed]


def _plain_scan(rule: Kernel, steps: Sequence[Tensor], ratio: Tensor | None, settings: Sequence[float]) -> Tensor:
    """The compiled scan's twin, in differentiable torch operations."""
    reward, value, next_value, terminated, linked = _as_operands(steps)
    one_step = one_step_return.function(reward, next_value, terminated, settings[0])
    error = one_step - value
    ratio = torch.ones_like(error) if ratio is None else ratio
    b, a, reaches = rule.function(reward, (error, error.roll(-1, 0)), one_step, ratio, linked, settings)
    if not len(b):
        return b
    backwards = tuple(each.flip(0) for each in (b, a * torch.ones_like(b), reaches))
    return scan(_step_back, backwards, (torch.zeros_like(b[0]),))[0][0].flip(0)


def _step_back(now: Tensors, later: Tensors) -> tuple[Tensors, Tensors]:
    b, a, reaches = now
    x = torch.where(reaches, b + a * later[0], b)
    return (x,), (x,)


def _plain_vtrace(steps: Sequence[Any], log_ratio: Any, settings: Sequence[float]) -> tuple[Any, Any]:
    *step, linked = _as_operands(steps)
    ratio = log_ratio.to(step[1].dtype).clamp(max=MAX_LOG_RATIO).exp()
    target = step[1] + _plain_scan(temporal_difference, steps, ratio, settings)
    return target, vtrace_advantage.function(step, linked, target.roll(-1, 0), ratio, settings)


def _as_operands(steps: Sequence[Tensor]) -> list[Tensor]:
    """The three numbers in one floating type, `terminated`, and whether each step's episode goes on in the next."""
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in steps[:3]))
    terminated, truncated = (flag != 0 for flag in steps[3:])
    linked = ~(terminated | truncated)
    linked[-1:] = False
    return [
        *(tensor.to(dtype if dtype.is_floating_point else torch.float32) for tensor in steps[:3]),
        terminated,
        linked,
    ]
