"""From a rollout's arrays, as tensors, to what a policy takes."""

from collections.abc import Mapping

from torch import Tensor

from upswing.envs.rollout import Rollout
from upswing.nn.communication import Channel
from upswing.nn.policy import Steps


def shown_names(rollout: Rollout, *, masks: bool = True) -> list[str]:
    """The arrays that this rollout's policy reads."""
    optional = (name for name in ("pixels", "position", "neighbours", "symbols") if getattr(rollout, name).size)
    return ["obs", "start", *optional, *["legal"] * (masks and rollout.masked), *["valid"] * bool(rollout.comm)]


def as_steps(rollout: Rollout, shown: Mapping[str, Tensor], noise: Tensor | None = None) -> Steps:
    """`shown` has a tensor `[T, B, A, ...]` for each of `shown_names`. `noise` draws a team's symbols."""
    channel = None
    if comm := rollout.comm:
        near = shown.get("neighbours")
        if comm.range is not None:
            position = shown["position"]
            within = (position[..., None, :] - position[..., None, :, :]).norm(dim=-1) <= comm.range
            near = within if near is None else near & within
        channel = Channel(shown["valid"], near, shown.get("symbols"), noise)
    return Steps(shown["obs"], shown["start"], shown.get("legal"), channel, shown.get("pixels"))
