"""Checks that an env's `reset` and `step` follow Gymnasium's API, and names the old Gym's where they do not."""

import re
import traceback
from collections.abc import Mapping
from typing import Any

from upswing.base.errors import EnvError

OLD_API = "Port it to Gymnasium, or wrap it with shimmy's GymV21CompatibilityV0."
OLD_RESET = f"The env's reset does not return (obs, info), so it has the old Gym API. {OLD_API}"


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
