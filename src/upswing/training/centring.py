"""Keeps a critic's outputs centred and of about unit size, however long the horizon.

Over a long horizon, values are a large offset with small differences on top, and only the differences teach the policy.
Gradient steps would be spent on chasing the offset, so it is solved for. The unit follows the targets' deviation, and
the value head is rescaled to match, as in PopArt (van Hasselt et al. 2016).
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from upswing.nn.policy import Policy
from upswing.objectives.samples import Transitions

FIRST_GAIN = 0.1  # A new critic's values are noise, so they start small.
OFFSET_RATE, SLOPE_RATE, UNIT_RATE = 0.3, 0.1, 0.02  # Of each update's own estimate.
FLAT = 2e-5  # With a slope under this, as with no discount and no terminations, no offset would mend the error.


class Centring:
    """All stays on the policy's device. `seen` counts the updates whose rewards have set the unit."""

    def __init__(self, policy: Policy) -> None:
        self._head, self._unit = policy.value_head, policy.return_scale
        self._slope, self.seen = torch.zeros_like(self._unit), 0

    @property
    def is_frozen(self) -> bool:
        return not (self._head.weight.requires_grad and self._head.bias.requires_grad)

    def centre(self, steps: Transitions, gamma: float) -> Tensor:
        """Shift the values of `steps` towards a mean TD error of 0, and give the offset, for `shift`."""
        kept = gamma * (~steps.terminated).float()
        error, slope = steps.mean(steps.reward + kept * steps.next_value - steps.value), steps.mean(1 - kept)
        # Where terminations are rare, a rollout without one must not send the offset far away.
        self._slope = slope.maximum(self._slope.lerp(slope, SLOPE_RATE))
        offset = max(OFFSET_RATE, 1 / (1 + steps.updates)) * error * self._slope / (self._slope**2 + FLAT**2)
        steps.value, steps.next_value = steps.value + offset, steps.next_value + offset
        return offset

    def shift(self, offset: Tensor) -> None:
        self._head.bias.detach().add_(offset)

    def rescale(self, steps: Transitions, returns: Tensor) -> None:
        """Change the critic's unit, and none of its values. It is never below the size of one reward."""
        variance = steps.mean((returns - steps.mean(returns)).square()).maximum(steps.mean(steps.reward.square()))
        self.seen += 1
        change = (1 + max(UNIT_RATE, 1 / self.seen) * (variance - 1)).sqrt()
        change = change.where(change > 0, 1)
        self._unit.mul_(change)
        for weight in (self._head.weight, self._head.bias):
            weight.detach().div_(change)

    def state(self) -> dict[str, Any]:
        return {"slope": self._slope, "seen": self.seen}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._slope, self.seen = torch.as_tensor(state["slope"]).to(self._slope), state["seen"]
