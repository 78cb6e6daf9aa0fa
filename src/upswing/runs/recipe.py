"""Everything that an agent's run was started with, as it stands in the run's config."""

import dataclasses
import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from upswing.base.errors import ConfigError, RunError
from upswing.config.fields import from_json
from upswing.config.network import CommNet, GTrXL, Network
from upswing.config.objectives import OBJECTIVES, Objective, objective_name
from upswing.envs.making import VectorName, is_ready
from upswing.runs.folder import CONFIG, RunFolder
from upswing.runs.storage import DamagedError
from upswing.spaces.interface import Interface


@dataclass(frozen=True)
class Recipe:
    """`env` is None where the env was given as code. A run never holds code, only its name."""

    env: str | None
    env_kwargs: Mapping[str, Any]
    max_agents: int | None
    interface: Interface
    objective: Objective
    network: Network
    num_envs: int
    rollout_steps: int
    seed: int
    engine: str
    device: str
    target_steps: int | None = None
    threads: int | None = None
    workers: int = 0
    vector: VectorName = "sync"
    init_from: str | None = None
    save_every: float | None = None
    eval_every: int | None = None
    eval_episodes: int = 20
    tensorboard: bool = False

    def to_json(self) -> dict[str, Any]:
        content = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        try:
            json.dumps(self.env_kwargs)
        except (TypeError, ValueError):
            content |= {"env": None, "env_kwargs": {}}
        return content | {
            "objective": {"name": objective_name(self.objective), **dataclasses.asdict(self.objective)},
            "network": {field.name: _saved(getattr(self.network, field.name)) for field in dataclasses.fields(Network)},
            "interface": self.interface.to_json(),
        }

    @classmethod
    def of(cls, run: RunFolder, network: Network | None = None) -> Self:
        """The recipe of a run. `network` is needed where the run's held code."""
        try:
            content = {
                field.name: run.config[field.name] for field in dataclasses.fields(cls) if field.name in run.config
            }
            objective = dict(content["objective"])
            content["objective"] = from_json(OBJECTIVES[objective.pop("name")], objective)
            content["interface"] = Interface.from_json(content["interface"])
            content["network"] = network or _network(content["network"], run)
            return cls(**content)
        except (KeyError, TypeError, ValueError, AssertionError) as error:
            cause = error if isinstance(error, ConfigError) else repr(error)
            raise DamagedError(f"{run.path / CONFIG} is damaged: {cause}") from None

    def options(self) -> dict[str, Any]:
        """The keyword arguments that make a `Trainer` of this recipe."""
        names = (field.name for field in dataclasses.fields(self))
        return {name: getattr(self, name) for name in names if name not in ("env", "interface", "target_steps")}

    def resume_command(self, run: RunFolder) -> str:
        if self.env is None:
            return f"Trainer.resume({str(run.path)!r}, env).train()"
        return shlex.join(["upswing", "resume", str(run.path), *(["--env", self.env] if ":" in self.env else [])])

    def env_to_use(self, given: Any) -> tuple[Any, Mapping[str, Any]]:
        """The env and its arguments: `given`, or else the run's own if making it imports nothing."""
        if given is not None:
            same = given == self.env if isinstance(given, str) else self.env is None and not is_ready(given)
            return given, self.env_kwargs if same else {}
        if self.env is None:
            raise RunError(
                "This run's env was given as code, which a run does not keep. Give it again: --env, or env=."
            )
        if ":" in self.env:
            raise RunError(
                f"This run's env is {self.env}, and opening a run imports no module that it names. "
                f"If you trust it, give it again: --env {self.env}"
            )
        return self.env, self.env_kwargs


def _saved(value: Any) -> Any:
    if isinstance(value, GTrXL | CommNet):
        return dataclasses.asdict(value)
    return {"code": getattr(value, "__qualname__", type(value).__name__)} if callable(value) else value


def _network(saved: Mapping[str, Any], run: RunFolder) -> Network:
    options = dict(saved)
    for name, value in saved.items():
        if isinstance(value, dict) and "code" in value:
            raise RunError(
                f"The policy in {run.path} has your own {name} ({value['code']}), and a run keeps no code. "
                f"Give the network that it was trained with, as in load(run_dir, network=Network({name}=...))."
            )
        if isinstance(value, dict):
            options[name] = from_json({"memory": GTrXL, "comm": CommNet}[name], value)
    return from_json(Network, options)
