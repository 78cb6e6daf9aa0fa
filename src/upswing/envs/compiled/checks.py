"""Compares steps that compiled code has played with the same steps in Python."""

import numpy as np

from upswing.envs.rollout import Rollout
from upswing.envs.serial import SerialEnvs

TOLERANCE = 1e-4  # NumPy's own sums and sines round otherwise than ours, and a few steps of an env may amplify that.
FLAGS = "ended", "terminated", "truncated", "start"  # They may be set, and are never cleared.


def difference_from_python(plain: SerialEnvs, rollout: Rollout, steps: range, envs: range) -> str | None:
    """Play `steps` again on the envs' objects, and say what differs. The rollout is left as it was."""
    arrays = _written_by(rollout, steps, slice(envs.start, envs.stop))
    compiled, infos = [array.copy() for array in arrays.values()], rollout.infos
    for name in FLAGS:
        arrays[name].fill(False)
    rollout.infos = {}
    try:
        for t in steps:
            plain.step(rollout, t, envs)
    except Exception as error:
        return f"only Python raises {error!r}"
    else:
        pairs = zip(arrays.items(), compiled, strict=True)
        differing = [name for (name, array), ours in pairs if not _are_close(array, ours)]
        differing += ["info" for place, info in rollout.infos.items() if not _agree(info, infos.get(place, {}))]
        return f"`{differing[0]}` {rollout.at_step(steps.start, envs[-1])} or just after" if differing else None
    finally:
        rollout.infos = infos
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


def _agree(a: dict[str, float], b: dict[str, float]) -> bool:
    """`RecordEpisodeStatistics` puts an episode's seconds, `t`, beside its length, `l`."""
    names = [name for name in a if not (name.endswith("/t") and f"{name[:-1]}l" in a)]
    return a.keys() == b.keys() and _are_close(*(np.array([info[name] for name in names]) for info in (a, b)))
