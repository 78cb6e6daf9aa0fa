"""Compares steps that compiled code has played with the same steps in Python."""

import numpy as np

from upswing.envs.measures import Measures
from upswing.envs.rollout import Rollout
from upswing.envs.serial import SerialEnvs

TOLERANCE = 1e-4  # NumPy's own sums and sines round otherwise than ours, and a few steps of an env may amplify that.
FLAGS = "ended", "terminated", "truncated", "start"  # They may be set, and are never cleared.


def difference_from_python(plain: SerialEnvs, rollout: Rollout, steps: range, envs: range) -> str | None:
    """Play `steps` again on the envs' objects, and say what differs. The rollout is left as it was."""
    place, measures = (slice(steps.start, steps.stop), slice(envs.start, envs.stop)), rollout.measures
    arrays = _written_by(rollout, steps, place[1])
    compiled, measured = [array.copy() for array in arrays.values()], _take_out(measures, place)
    for name in FLAGS:
        arrays[name].fill(False)
    try:
        for t in steps:
            plain.step(rollout, t, envs)
    except Exception as error:
        return f"only Python raises {error!r}"
    else:
        pairs = zip(arrays.items(), compiled, strict=True)
        differing = [name for (name, array), ours in pairs if not _are_close(array, ours)]
        if not _agree(list(measures.columns), measured, _take_out(measures, place)):
            differing.append("info")
        return f"`{differing[0]}` {rollout.at_step(steps.start, envs[-1])} or just after" if differing else None
    finally:
        for array, ours in zip((measures.values, measures.given), measured, strict=True):
            array[place][..., : ours.shape[-1]] = ours
        for array, ours in zip(arrays.values(), compiled, strict=True):
            array[...] = ours


def _written_by(rollout: Rollout, steps: range, envs: slice) -> dict[str, np.ndarray]:
    taken, shown, final = (slice(first + steps.start, first + steps.stop) for first in (0, 1, rollout.final(0)))
    arrays = {name: getattr(rollout, name)[taken, envs] for name in ("ended", "terminated", "truncated", "reward")}
    has_ended = arrays["ended"].any() or rollout.interface.takes_turns
    for name, array in rollout.shown.items():
        if array.size:
            arrays[name] = array[shown, envs]
            if has_ended and name != "legal":
                arrays[f"final {name}"] = array[final, envs]
    return arrays


def _are_close(a: np.ndarray, b: np.ndarray) -> bool:
    if a.tobytes() == b.tobytes():
        return True
    size = np.abs(a, where=np.isfinite(a), out=np.zeros(a.shape)).max()
    return a.dtype.kind == "f" and np.allclose(a, b, TOLERANCE, TOLERANCE * min(size, 1.0), equal_nan=True)


def _take_out(measures: Measures, place: tuple[slice, slice]) -> list[np.ndarray]:
    taken = [measures.values[place].copy(), measures.given[place].copy()]
    measures.values[place] = measures.given[place] = 0
    return taken


def _agree(names: list[str], ours: list[np.ndarray], theirs: list[np.ndarray]) -> bool:
    """`RecordEpisodeStatistics` puts an episode's seconds, `t`, beside its length, `l`."""
    if not np.array_equal(ours[1], theirs[1]):
        return False
    compared = [k for k, name in enumerate(names) if not (name.endswith("/t") and f"{name[:-1]}l" in names)]
    return _are_close(ours[0][..., compared], theirs[0][..., compared])
