"""Compares steps that compiled code has played with the same steps in Python."""

import numpy as np

from upswing.envs.rollout import Rollout
from upswing.envs.serial import SerialEnvs

TOLERANCE = 1e-4  # NumPy's own sums and sines round otherwise than ours, and a few steps of an env may amplify that.


def difference_from_python(plain: SerialEnvs, rollout: Rollout, steps: range, envs: range) -> str | None:
    """Play `steps` again on the envs' objects, and say what differs. The rollout is left as it was."""
    own, taken = slice(envs.start, envs.stop), slice(steps.start, steps.stop)
    shown, final = (slice(first + steps.start, first + steps.stop) for first in (1, rollout.final(0)))
    flags = {name: getattr(rollout, name)[taken, own] for name in ("ended", "terminated", "truncated")}
    flags |= {"start": rollout.start[shown, own]}
    arrays = flags | {"reward": rollout.reward[taken, own]}
    arrays |= {name: array[shown, own] for name, array in rollout.shown.items()}
    arrays |= {f"final {name}": array[final, own] for name, array in rollout.shown.items() if name != "legal"}
    compiled, infos = {name: array.copy() for name, array in arrays.items()}, rollout.infos
    for array in flags.values():
        array[...] = False
    rollout.infos = {}
    try:
        for t in steps:
            plain.step(rollout, t, envs)
    except Exception as error:
        return f"only Python raises {error!r}"
    else:
        differing = [name for name, array in arrays.items() if not _are_close(array, compiled[name])]
        differing += ["info" for place, info in rollout.infos.items() if not _agree(info, infos.get(place, {}))]
        return f"`{differing[0]}` {rollout.at_step(steps.start, envs[-1])} or just after" if differing else None
    finally:
        rollout.infos = infos
        for name, array in arrays.items():
            array[...] = compiled[name]


def _are_close(a: np.ndarray, b: np.ndarray) -> bool:
    if a.tobytes() == b.tobytes():
        return True
    size = np.abs(a, where=np.isfinite(a), out=np.zeros(a.shape)).max()
    return a.dtype.kind == "f" and np.allclose(a, b, TOLERANCE, TOLERANCE * min(size, 1.0), equal_nan=True)


def _agree(a: dict[str, float], b: dict[str, float]) -> bool:
    return a.keys() == b.keys() and _are_close(np.array([*a.values()]), np.array([b[name] for name in a]))
