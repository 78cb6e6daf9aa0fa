"""Running statistics of observations and returns. They live on in the policy's buffers, which acting reads."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from upswing.data.rollout import Rollout, flat
from upswing.kernels.episodes import discounted_squares
from upswing.kernels.samples import add_moments
from upswing.nn.images import ImageEncoder
from upswing.nn.policy import Policy


class Normalisers:
    """No absolute epsilon appears here, so an env in millions and one in millionths learn alike."""

    def __init__(self, policy: Policy, like: Rollout) -> None:
        self._policy = policy
        self._arrays = {
            "mean": np.zeros(len(policy.inputs.mean)),
            "deviations": np.zeros(len(policy.inputs.mean)),  # The sum of squared deviations from the mean.
            "observations": np.zeros(()),
            "squares": np.zeros(()),
            "returns": np.zeros(()),
            "running": np.zeros((like.envs, like.agents)),
        }

    def see_observations(self, rollout: Rollout) -> None:
        """Call it after learning from `rollout`, so that acting and learning use the same statistics."""
        for encoder in self._policy.modules() if rollout.pixels.size else ():
            if isinstance(encoder, ImageEncoder):
                encoder.see(rollout.pixels[: rollout.steps], rollout.counted)
        mean, deviations, count = (self._arrays[key] for key in ("mean", "deviations", "observations"))
        if not len(mean):
            return
        counted, out = rollout.counted.ravel(), np.empty((2, len(mean)), np.float32)
        real = flat(rollout.obs)[: len(counted), rollout.observations.real]
        add_moments(real, counted, mean, deviations, count.reshape(1), out)
        self._policy.inputs.mean.copy_(torch.from_numpy(out[0]))
        self._policy.inputs.scale.copy_(torch.from_numpy(out[1]))

    def see_rewards(self, rollout: Rollout, gamma: float) -> None:
        """Make the root mean square of the discounted return the critic's unit. Nothing is clipped."""
        squares, count, running = (self._arrays[key] for key in ("squares", "returns", "running"))
        squares += discounted_squares(rollout.reward, rollout.valid, rollout.start, gamma, running)
        count += np.count_nonzero(rollout.counted)
        self._policy.return_scale.fill_(float(np.sqrt(squares / count)) or 1.0)

    def state(self) -> dict[str, np.ndarray]:
        return self._arrays

    def load_state(self, state: Mapping[str, Any]) -> None:
        for name, array in self._arrays.items():
            array[...] = state[name]
