"""A bonus for exploring, counted within one rollout, so that it has no state to save or to share out."""

import numpy as np

from upswing.data.rollout import Rollout

FADE = 0.5  # The share of the schedules over which the bonus falls to nothing.


def first_visits(rollout: Rollout) -> np.ndarray:
    """`[T, B, A]`: `1 / sqrt(n)` for a step to an observation that is new to its episode and that n episodes met.

    Other steps get 0, and then the mean is taken off, so that a long episode earns nothing by its length alone. An
    episode's last step gets 0.
    """
    led_to = slice(1, rollout.steps + 1)
    start = rollout.start[led_to]
    counts = rollout.counted & rollout.valid[led_to] & ~start
    episode = start.cumsum(0) * start[0].size + np.arange(start[0].size).reshape(start[0].shape)
    _, seen = np.unique(_fingerprints(rollout, led_to)[counts], return_inverse=True)
    _, first = np.unique(episode[counts] * len(seen) + seen, return_index=True)

    earned, bonus = np.zeros(len(seen)), np.zeros(counts.shape, np.float32)
    earned[first] = np.bincount(seen[first])[seen[first]] ** -0.5
    bonus[counts] = earned - earned.sum() / max(1, len(earned))
    return bonus


def _fingerprints(rollout: Rollout, rows: slice) -> np.ndarray:
    """Equal for equal observations, whatever inputs were added to them."""
    layout, obs, pixels = rollout.observations, rollout.obs[rows], rollout.pixels[rows]
    own = obs[..., : layout.agent_id.start], obs[..., layout.real.start : layout.previous_numbers.start], pixels
    rng, total = np.random.default_rng(0), np.zeros(obs.shape[:3], np.uint64)
    for part in own:
        bits = part.view(f"u{part.itemsize}")
        total += np.einsum("...i,i", bits, rng.integers(2**64, size=part.shape[-1], dtype=np.uint64))
    return total
