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
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from upswing.base.errors import ConfigError, ShapeError
from upswing.base.tensors import is_constant_array, require_shape
from upswing.compiler.kernels.jit import Kernel
from upswing.compiler.kernels.scan import MAX_LOG_RATIO, SCANS, one_step_return, temporal_difference, upgoing

__all__ = ["gae", "lambda_returns", "upgo", "vtrace"]

X = TypeVar("X", Tensor, np.ndarray)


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
    steps = reward, value, next_value, terminated, truncated
    _check(steps, log_ratio=log_ratio)
    if not (rho_max > 0 and c_max >= 0):
        raise ConfigError(f"rho_max must be above 0 and c_max at least 0, not {rho_max} and {c_max}.")
    xp: Any = torch if isinstance(reward, Tensor) else np
    ratio = xp.exp(xp.clip(log_ratio, None, MAX_LOG_RATIO))
    target = value + _estimate(temporal_difference, steps, gamma, lam, ratio, (rho_max, c_max))

    mixed = xp.concatenate([(1 - lam) * next_value[:-1] + lam * target[1:], next_value[-1:]])
    following = xp.where(truncated != 0, next_value, mixed)
    one_step = xp.where(terminated != 0, reward, reward + gamma * following)
    return target, xp.clip(ratio, None, rho_max) * (one_step - value)


def _check(steps: tuple[Any, ...], **more: Any) -> None:
    named = dict(zip(("reward", "value", "next_value", "terminated", "truncated"), steps, strict=True), **more)
    kind = Tensor if isinstance(steps[0], Tensor) else np.ndarray
    for name, array in named.items():
        if not isinstance(array, kind):
            raise ShapeError(f"{name} is a {type(array).__name__}. Give all tensors or all NumPy arrays.")
    if steps[0].ndim == 0:
        raise ShapeError("reward has no axes. Give arrays of shape [T, ...], time first.")
    require_shape(steps[0].shape, "the same as reward", **named)


def _estimate(
    rule: Kernel,
    steps: tuple[Any, ...],
    gamma: float,
    lam: float = 1.0,
    ratio: Any = None,
    caps: tuple[float, float] = (1.0, 1.0),
) -> Any:
    _check(steps)
    if not (0 <= gamma <= 1 and 0 <= lam <= 1):
        raise ConfigError(f"gamma and lam must be between 0 and 1, not {gamma} and {lam}.")
    settings = (gamma, lam, *caps)
    if not isinstance(steps[0], Tensor):
        return compiled_scan(rule, steps, ratio, settings)
    tensors = steps if ratio is None else (*steps, ratio)
    if not all(map(is_constant_array, tensors)):
        return plain_scan(rule, steps, ratio, settings)
    arrays = [tensor.numpy(force=True) for tensor in tensors]
    return torch.from_numpy(compiled_scan(rule, arrays[:5], None if ratio is None else arrays[5], settings))


def compiled_scan(rule: Kernel, steps: Any, ratio: Any, settings: tuple[float, ...]) -> np.ndarray:
    """Run `rule` over NumPy arrays, in float64 if any of the three numbers is float64. Flags may be None."""
    shape = steps[0].shape
    flat = shape[0], math.prod(shape[1:])
    dtype = np.float64 if any(array.dtype == np.float64 for array in steps[:3]) else np.float32
    numbers = [np.ascontiguousarray(array, dtype).reshape(flat) for array in steps[:3]]
    flags = [None if array is None else np.ascontiguousarray(array, np.bool_).reshape(flat) for array in steps[3:]]
    ratio = None if ratio is None else np.ascontiguousarray(ratio, dtype).reshape(flat)
    out = np.empty(flat, dtype)
    SCANS[rule](*numbers, *flags, ratio, np.array([*settings, 1], dtype), out)
    return out.reshape(shape)


def plain_scan(rule: Kernel, steps: Any, ratio: Tensor | None, settings: tuple[float, ...]) -> Tensor:
    """The same in differentiable torch operations."""
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in steps[:3]))
    reward, value, next_value = (tensor.to(dtype if dtype.is_floating_point else torch.float32) for tensor in steps[:3])
    terminated, truncated = (flag != 0 for flag in steps[3:])
    one_step = one_step_return.function(reward, next_value, terminated, settings[0])
    error = one_step - value
    ratio = torch.ones_like(error) if ratio is None else ratio.to(error.dtype)
    linked = ~(terminated | truncated)
    linked[-1:] = False
    b, a, reaches = rule.function(reward, (error, error.roll(-1, 0)), one_step, ratio, linked, settings)
    a, rows = a * torch.ones_like(b), list(b.unbind())
    for t in range(len(rows) - 2, -1, -1):
        rows[t] = torch.where(reaches[t], rows[t] + a[t] * rows[t + 1], rows[t])
    return torch.stack(rows) if rows else b
