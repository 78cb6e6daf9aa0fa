"""Envs in this process, which are stepped one after another."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from upswing.base.errors import UpswingError
from upswing.envs.attributes import set_attributes
from upswing.envs.copying import Copier
from upswing.envs.gym_api import name_old_api
from upswing.envs.rollout import Rollout
from upswing.nn.spaces.interface import Interface


class Adapter(Protocol):
    """Plays one env, and writes its column of a rollout.

    `step` is compiled together with the env, so it keeps to the Python that compiles, and all its state to itself.
    It may be asked to write the same step again.
    """

    def reset(self, rollout: Rollout, row: int, seed: int | None = None) -> None:
        """Start an episode in `row`."""

    def step(self, rollout: Rollout, t: int) -> None:
        """Take `action[t]`, and write step t's rewards and ends, row t + 1 and, at an end, the final row."""


class SerialEnvs:
    """`adapters` has one for each of `envs`. Those that are `owned` are closed with the batch."""

    def __init__(self, envs: Sequence[Any], adapters: Sequence[Adapter], interface: Interface, *, owned: bool) -> None:
        self.envs, self.adapters, self.interface, self._owned = envs, adapters, interface, owned
        self.size, self.identity = len(envs), id(getattr(envs[0], "unwrapped", envs[0]))
        self._copier: Copier | None = None

    def measure_world(self) -> None:
        """Only PettingZoo's envs need asking."""

    def reset(self, rollout: Rollout, seed: int) -> None:
        for b, adapter in enumerate(self.adapters):
            adapter.reset(rollout, 0, seed + b)

    def step(self, rollout: Rollout, t: int, envs: range | None = None) -> None:
        for b in range(self.size) if envs is None else envs:
            try:
                self.adapters[b].step(rollout, t)
            except Exception as error:
                self._locate(error, rollout, t, b)
                raise

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        set_attributes(self.envs, attributes)

    def close(self) -> None:
        for env in self.envs if self._owned else ():
            env.close()

    def _slice(self, envs: range | None) -> slice:
        return slice(0, self.size) if envs is None else slice(envs.start, envs.stop)

    def _copier_for(self, rollout: Rollout) -> Copier:
        if not (self._copier and self._copier.fits(rollout)):
            self._copier = Copier(rollout)
        return self._copier

    def _locate(self, error: Exception, rollout: Rollout, t: int, b: int) -> None:
        """Add to an env's own error where it arose."""
        if isinstance(error, UpswingError):
            return
        name_old_api(error)
        acting = rollout.valid[t, b].nonzero()[0].tolist()
        if len(acting) != 1:
            error.add_note(f"Raised {rollout.at_step(t, b)}.")
            return
        action = rollout.actions.for_one(rollout.action[t, b, acting[0]], acting[0])
        error.add_note(f"Raised {rollout.at_step(t, b, acting[0])}, given the action {action!r}.")
