"""SOAP (Vyas et al. 2024): Adam, in the basis where the entries of each weight matrix's gradient are uncorrelated.

An axis of a matrix has the `covariance` of the gradients along it, and as its `basis` the eigenvectors of that. Adam's
moments are those of the gradient in these bases. Each engine takes the steps itself, and both renew the bases here.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

WIDEST = 256  # A longer axis keeps its own basis, since finding another would cost more than the steps do.
LONGEST_WAIT, EARLY_WAIT = 128, 0.25  # In steps, and as a share of those taken so far, before bases are renewed.
RIDGE = 1e-5  # Of the covariance's trace: a little more than its rounding.
KEPT = 0.5  # The share of a covariance that outlasts a renewal.


def turned_axes(shape: Sequence[int]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if len(shape) == 2 and 1 < size <= WIDEST]


def first_bases(weight: Tensor) -> dict[str, Tensor]:
    """What SOAP adds to Adam's state of `weight`. With these, its steps are Adam's."""
    parts: dict[str, Tensor] = {}
    for axis in turned_axes(weight.shape):
        basis = torch.eye(weight.shape[axis], device=weight.device)
        parts |= {f"basis_{axis}": basis, f"covariance_{axis}": torch.zeros_like(basis)}
        parts["renewed"] = basis.new_zeros(())
    return parts


def is_due(steps: float, renewed: float) -> bool:
    return steps > renewed + min(LONGEST_WAIT, EARLY_WAIT * renewed)


def renew(state: Mapping[str, Tensor]) -> None:
    """Take one weight's bases from its covariances, and carry its moments over to them."""
    for axis in turned_axes(state["mean"].shape):
        basis, covariance = state[f"basis_{axis}"], state[f"covariance_{axis}"]
        new = _eigenvectors(covariance, basis)
        change = new.T @ basis
        state["mean"].copy_(along(change, state["mean"], axis))
        state["square"].copy_(along(change.square(), state["square"], axis))
        basis.copy_(new)
        covariance.mul_(KEPT)
    state["renewed"].copy_(state["steps"])


def along(matrix: Tensor, x: Tensor, axis: int) -> Tensor:
    """`matrix` times each vector of `x` that lies along `axis`."""
    return x @ matrix.T if axis else matrix @ x


def _eigenvectors(covariance: Tensor, old: Tensor) -> Tensor:
    """Along directions that no gradient has taken, they stay near the `old` ones, where rounding would choose any.

    LAPACK's float32 routine fails on such matrices now and then, and Apple's GPUs have no float64.
    """
    matrix, basis = ((each.cpu() if each.is_mps else each).double() for each in (covariance, old))
    ridge = (basis * torch.linspace(0, RIDGE, len(basis), dtype=basis.dtype, device=basis.device)) @ basis.T
    vectors: Tensor = torch.linalg.eigh(matrix / (matrix.trace() + 1e-300) + ridge).eigenvectors
    return vectors.float().to(old.device)
