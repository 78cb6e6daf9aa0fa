"""Running statistics of observations and returns. They live on in the policy's buffers, which acting reads."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from upswing.kernels.episodes import discounted_squares
from upswing.nn.policy import Policy
from upswing.rollout import Rollout


class Normalisers:
    """No absolute epsilon appears here, so an env in millions and one in millionths learn alike."""

    def __init__(self, policy: Policy, gamma: float, envs: int) -> None:
        self._policy, self._gamma = policy, gamma
        self._arrays = {
            "mean": np.zeros(len(policy.inputs.mean)),
            "deviations": np.zeros(len(policy.inputs.mean)),  # The sum of squared deviations from the mean.
            "observations": np.zeros(()),
            "squares": np.zeros(()),
            "returns": np.zeros(()),
            "running": np.zeros((envs, policy.interface.slots)),
        }

    def see_observations(self, rollout: Rollout) -> None:
        """Call it after learning from `rollout`, so that acting and learning use the same statistics."""
        inputs, mean, deviations, count = (
            self._policy.inputs,
            *(self._arrays[key] for key in ("mean", "deviations", "observations")),
        )
        if not len(mean):
            return
        rows = rollout.obs[: rollout.steps, ..., rollout.observations.real]
        rows = rows.reshape(-1, len(mean)) if rollout.counted.all() else rows[rollout.counted]
        columns = np.array(rows.T, np.float64, order="C")
        new_mean = columns.mean(1)
        columns -= new_mean[:, None]
        shift, share = new_mean - mean, len(rows) / (count + len(rows))
        deviations += np.einsum("ij,ij->i", columns, columns) + shift**2 * count * share
        mean += shift * share
        count += len(rows)

        # An input that has never varied keeps its own size as its unit.
        spread = np.sqrt(deviations / count)
        spread = np.where(spread > 1e-7 * np.abs(mean), spread, np.abs(mean))
        inputs.mean.copy_(inputs.mean.new_tensor(mean))
        inputs.scale.copy_(inputs.scale.new_tensor(1 / np.where(spread > 1e-30, spread, 1)))

    def see_rewards(self, rollout: Rollout) -> None:
        """Make the root mean square of the discounted return the critic's unit. Nothing is clipped."""
        squares, count, running = (self._arrays[key] for key in ("squares", "returns", "running"))
        squares += discounted_squares(rollout.reward, rollout.valid, rollout.start, self._gamma, running)
        count += np.count_nonzero(rollout.counted)
        self._policy.return_scale.fill_(float(np.sqrt(squares / count)) or 1.0)

    def state(self) -> dict[str, np.ndarray]:
        return self._arrays

    def load_state(self, state: Mapping[str, Any]) -> None:
        for name, array in self._arrays.items():
            array[...] = state[name]
