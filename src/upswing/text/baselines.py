"""The baseline and the KL penalty that every REINFORCE step on text takes."""

from torch import Tensor


def leave_one_out_mean(values: Tensor, chosen: Tensor) -> Tensor:
    """At each step of `[T, N]`, the mean of the other sequences still going. A lone one takes the first step's."""
    values = values * chosen
    others = chosen.sum(1, keepdim=True) - chosen.long()
    means = (values.sum(1, keepdim=True) - values) / others.clamp(min=1)
    return means.where(others > 0, means[0])


def kl_penalties(log_ratio: Tensor, chosen: Tensor) -> Tensor:
    """From each token's log-ratio `[T, N]`, the weights that make REINFORCE estimate the gradient of the KL."""
    to_come = log_ratio.flip(0).cumsum(0).flip(0)
    return (to_come - leave_one_out_mean(to_come, chosen)) * chosen
