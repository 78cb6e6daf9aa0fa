"""Running statistics of observations and returns. They live on in the policy's buffers, which acting reads."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from upswing.base.tensors import is_constant_array
from upswing.compiler.kernels.samples import add_moments, discounted_squares
from upswing.envs.rollout import Rollout, flat
from upswing.nn.first_layers import Rescaling
from upswing.nn.inputs import ImageEncoder, UserEncoder
from upswing.nn.policy import Policy

# A user's encoder must be run to see what its layers get, so after the first updates that is done seldom.
ENCODER_PERIOD, ENCODER_SAMPLES = 16, 256
ENCODER_PIXELS = 2**18  # It is given so many at a time, which stay in the cache.
ASSUMED_STEPS = 100_000

Module = TypeVar("Module", bound=torch.nn.Module)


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
        if rows := policy.inputs.entities:
            self._arrays |= {f"rows_{key}": np.zeros(len(rows.mean)) for key in ("mean", "deviations")}
            self._arrays["rows_observations"] = np.zeros(())
        # For each column of a first layer: its count, mean, variance, least and most.
        rescalings = {name: each for name, each in policy.named_modules() if isinstance(each, Rescaling)}
        self._columns = {each: np.zeros((5, len(each.mean))) for each in rescalings.values()}
        self._arrays |= {name: self._columns[each] for name, each in rescalings.items()}

    def see_observations(self, rollout: Rollout, updates: int) -> None:
        """Call it after learning from `rollout`, so that acting and learning use the same statistics."""
        if rollout.pixels.size:
            for encoder in self._modules(ImageEncoder):
                encoder.see(rollout.pixels[: rollout.steps], rollout.counted)
        if self._columns and (updates < ENCODER_PERIOD or updates % ENCODER_PERIOD == 0):
            self._see_first_layers(rollout)
        counted, inputs = rollout.counted.ravel(), self._policy.inputs
        if len(inputs.mean):
            self._follow("", inputs, flat(rollout.obs)[: len(counted), rollout.observations.real], counted)

    def see_entities(self, rollout: Rollout) -> None:
        if not (entities := rollout.observations.entities):
            return
        scaling, counted = self._policy.inputs.entities, rollout.counted.ravel()
        rows, present = entities.split(flat(rollout.obs)[: len(counted)])
        present = present & counted[:, None]
        if (present[:, 1:] > present[:, :-1]).any():
            scaling.has_gaps.fill_(1)
        if self._policy.network.normalize_observations and present.any():
            self._follow("rows_", scaling, rows.reshape(-1, entities.width), present.ravel())

    def see_rewards(self, rollout: Rollout, gamma: float) -> None:
        """Make the root mean square of the discounted return the critic's unit. Nothing is clipped."""
        squares, count, running = (self._arrays[key] for key in ("squares", "returns", "running"))
        squares[...] = float(squares) + discounted_squares(rollout.reward, rollout.valid, rollout.start, gamma, running)
        count[...] = float(count) + np.count_nonzero(rollout.counted)
        _write(self._policy.return_scale, np.array(math.sqrt(float(squares) / float(count)) or 1.0, np.float32))

    def state(self) -> dict[str, np.ndarray]:
        return self._arrays

    def load_state(self, state: Mapping[str, Any]) -> None:
        for name, array in self._arrays.items():
            array[...] = state[name]

    def take_from_policy(self) -> None:
        """For one that was saved without them: statistics that give its scales, and weigh as much as a short run."""
        arrays, inputs = self._arrays, self._policy.inputs
        for prefix, scaling in (("", inputs), ("rows_", inputs.entities)):
            if scaling:
                mean, scale = (each.double().numpy(force=True) for each in (scaling.mean, scaling.scale))
                arrays[f"{prefix}mean"][:], arrays[f"{prefix}deviations"][:] = mean, ASSUMED_STEPS / scale**2
                arrays[f"{prefix}observations"][...] = ASSUMED_STEPS
        arrays["squares"][...] = ASSUMED_STEPS * self._policy.return_scale.item() ** 2
        arrays["returns"][...] = ASSUMED_STEPS

    def _follow(self, prefix: str, scaling: Any, values: np.ndarray, counted: np.ndarray) -> None:
        mean, deviations, count = (self._arrays[prefix + key] for key in ("mean", "deviations", "observations"))
        add_moments(values, counted, mean, deviations, count.reshape(1), out := np.empty((2, len(mean)), np.float32))
        _write(scaling.mean, out[0])
        _write(scaling.scale, out[1])

    def _modules(self, kind: type[Module]) -> list[Module]:
        return [module for module in self._policy.modules() if isinstance(module, kind)]

    def _see_first_layers(self, rollout: Rollout) -> None:
        slots = np.flatnonzero(rollout.counted)
        slots = slots[np.linspace(0, len(slots) - 1, min(len(slots), ENCODER_SAMPLES)).astype(int)]
        device, at_once = self._policy.return_scale.device, 1 + ENCODER_PIXELS // (1 + rollout.pixels.shape[-1])
        rows, pixels = (torch.from_numpy(flat(each)[slots]).to(device) for each in (rollout.obs, rollout.pixels))
        for encoder in self._modules(UserEncoder):
            for part in zip(rows.split(at_once), pixels.split(at_once), strict=True):
                for rescaling, x in (seen := encoder.first_inputs(*part)).items():
                    _add_columns(self._columns[rescaling], x.nan_to_num(0.0, 0.0, 0.0).double().numpy(force=True))
            for rescaling in seen:
                _, mean, variance, least, most = torch.from_numpy(self._columns[rescaling])
                rescaling.fit(mean, variance.sqrt(), least, most)


def _write(buffer: torch.Tensor, array: np.ndarray) -> None:
    """On a CPU, NumPy's copy takes a fraction of the time of torch's."""
    if is_constant_array(buffer):
        buffer.numpy()[...] = array
        torch.autograd.graph.increment_version(buffer)
    else:
        buffer.copy_(torch.from_numpy(array))


def _add_columns(statistics: np.ndarray, x: np.ndarray) -> None:
    count, mean, variance, least, most = statistics
    x = np.asfortranarray(x)  # NumPy is slow to reduce many short rows.
    least[:] = np.minimum(x.min(0), np.where(count, least, np.inf))
    most[:] = np.maximum(x.max(0), np.where(count, most, -np.inf))
    count += len(x)
    share, shift = len(x) / count, x.mean(0) - mean
    variance[:] = (1 - share) * (variance + share * shift**2) + share * x.var(0)
    mean += share * shift
