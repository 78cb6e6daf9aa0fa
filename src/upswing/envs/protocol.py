"""What every adapter offers, and the steps that they share."""

import numbers
import re
import signal
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.process import BaseProcess
from typing import Any, Protocol, runtime_checkable

import numpy as np

from upswing.base.errors import EnvError
from upswing.envs.rollout import Rollout
from upswing.nn.spaces.interface import Interface
from upswing.nn.spaces.observations import MASK

OLD_API = "Port it to Gymnasium, or wrap it with shimmy's GymV21CompatibilityV0."
OLD_RESET = f"The env's reset does not return (obs, info), so it has the old Gym API. {OLD_API}"


class SubprocessError(EnvError):
    """An env's subprocess died, or met an error that is not one of ours."""


class Envs(Protocol):
    """`size` envs that write straight into a rollout. Nothing past this sees an autoreset mode or an agent dict."""

    interface: Interface
    size: int
    identity: int  # Equal for two batches that play the same env objects.

    def reset(self, rollout: Rollout, seed: int) -> None:
        """Start every episode anew, in the rollout's first row."""

    def step(self, rollout: Rollout, t: int) -> None:
        """Take `action[t]`, and write step t's reward and ends and row t + 1."""

    def close(self) -> None:
        """Close the envs that Upswing made."""


@runtime_checkable
class HasWorld(Protocol):
    """Envs of several agents, which can show a central critic their whole state."""

    def measure_world(self) -> None:
        """Put the size of that state in the interface. It is called before the first reset."""


def are_distinct(envs: Sequence[Any]) -> bool:
    """Whether no two are one env, under whatever wrappers."""
    return len({id(getattr(env, "unwrapped", env)) for env in envs}) == len(envs)


def observe(rollout: Rollout, t: int, b: int, a: int, obs: Any, info: Any, mask: Any = None) -> None:
    """Write what a live agent is shown in row t: its observation, and its mask from wherever there is one."""
    try:
        rollout.observations.write(obs, rollout.obs[t, b, a], rollout.pixels[t, b, a], a)
    except EnvError as error:
        raise located(error, rollout.at_row(t, b, a)) from None
    mask = find_mask(obs, info, mask)
    if mask is not None or len(rollout.actions.spaces) > 1:
        write_mask(rollout, t, b, a, mask)


def find_mask(obs: Any, info: Any, mask: Any) -> Any:
    if mask is None and isinstance(obs, dict):
        mask = obs.get(MASK)
    return info.get(MASK) if mask is None and isinstance(info, dict) else mask


def mask_getter(env: Any) -> Callable[[], Any] | None:
    """What reads a Gymnasium env's `action_masks`, be that a method or a property."""
    if not env.has_wrapper_attr("action_masks"):
        return None
    found = env.get_wrapper_attr("action_masks")
    return found if callable(found) else lambda: env.get_wrapper_attr("action_masks")


def write_mask(rollout: Rollout, t: int, b: int, a: int, mask: Any) -> None:
    rollout.masked = True
    try:
        rollout.actions.write_mask(mask, rollout.legal[t, b, a], a)
        if not rollout.actions.is_playable(rollout.legal[t, b, a]):
            raise EnvError("The mask leaves no legal action. End the episode there, or allow an action that waits.")
    except EnvError as error:
        raise located(error, rollout.at_row(t, b, a)) from None


def observe_last(rollout: Rollout, t: int, row: int, b: int, a: int, obs: Any) -> None:
    """Write into `row` the observation on which step t ended. Only after a truncation must it be sound."""
    try:
        rollout.observations.write(obs, rollout.obs[row, b, a], rollout.pixels[row, b, a], a)
    except EnvError as error:
        if rollout.truncated[t, b, a]:
            raise located(error, rollout.at_step(t, b, a)) from None


def located(error: EnvError, where: str) -> EnvError:
    return EnvError(f"{where[0].upper()}{where[1:]}: {error}")


def as_reward(reward: Any, rollout: Rollout, t: int, b: int, a: int) -> float:
    try:
        return float(reward) if isinstance(reward, numbers.Real) else float(np.asarray(reward).item())
    except (TypeError, ValueError):
        raise EnvError(f"The reward is {reward!r:.80} {rollout.at_step(t, b, a)}. It must be one number.") from None


def numbers_in(info: Any) -> dict[str, float]:
    """The plain numbers in an info, with those of nested dicts under `outer/inner`."""
    found: dict[str, float] = {}
    for key, value in info.items() if isinstance(info, Mapping) else ():
        if isinstance(value, numbers.Real | np.bool_):
            found[str(key)] = float(value)
        else:
            found |= {f"{key}/{inner}": number for inner, number in numbers_in(value).items()}
    return found


def mean_numbers(found: list[dict[str, float]]) -> dict[str, float]:
    """The mean of each key, over the dicts that have it."""
    columns = {key: [each[key] for each in found if key in each] for key in sorted(set().union(*found))}
    return {key: sum(column) / len(column) for key, column in columns.items()}


def reset_result(env: Any, **arguments: Any) -> tuple[Any, Any]:
    """`env.reset(**arguments)`, naming an env that has the old Gym's `reset`."""
    try:
        result = env.reset(**arguments)
    except (TypeError, ValueError) as error:
        name_old_api(error)
        raise
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], list):
        raise EnvError("The env's info is a list, not a dict. If it is wrapped in DictInfoToList, leave that out.")
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise EnvError(OLD_RESET)
    return result


def ending(process: BaseProcess) -> str:
    """How a subprocess died, such as `exited with code 3`."""
    process.join(1)
    code = process.exitcode
    return (
        f"was ended by signal {-code} ({signal.strsignal(-code)})" if code and code < 0 else f"exited with code {code}"
    )


def name_old_api(error: Exception) -> None:
    """Raise a clearer error if this is how a wrapper or a subprocess trips over the old Gym API."""
    if re.search(r"reset\(\) got an unexpected keyword argument", str(error)):
        raise EnvError(f"{error}. That is the old Gym API: reset must take seed and options. {OLD_API}") from None
    if "unpack (expected 5, got 4)" in str(error):
        raise wrong_step_result((None,) * 4) from None
    place = traceback.extract_tb(error.__traceback__)[-1]
    # An error from a vector env's subprocess has lost its place, and is raised again by Gymnasium.
    if "unpack (expected 2" in str(error) and (".reset(" in str(place.line) or "async_vector_env" in place.filename):
        raise EnvError(OLD_RESET) from None


def wrong_step_result(result: Any) -> EnvError:
    if isinstance(result, tuple) and len(result) == 4:
        return EnvError(f"The env's step returns 4 values, with one done flag, so it has the old Gym API. {OLD_API}")
    return EnvError(f"The env's step must return (obs, reward, terminated, truncated, info), not {result!r:.120}.")
