"""Everything that an agent's run was started with, as it stands in the run's config."""

import dataclasses
import inspect
import math
import shlex
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, Self

from upswing.agents.options import Aim, League, Options, aims_from
from upswing.base.errors import ConfigError, RunError, UpswingWarning
from upswing.base.overrides import named, pinned, settings
from upswing.base.progress import notice
from upswing.base.settings import from_json
from upswing.envs.making import is_ready
from upswing.envs.wrappers import Withheld, wrapper_from_file, wrapper_text
from upswing.nn.network import UNRECORDED, UNRECORDED_COMM, CommNet, Entities, GTrXL, Network
from upswing.nn.spaces.interface import Interface
from upswing.objectives import OBJECTIVES, Objective, objective_name
from upswing.runs.folder import CONFIG, RunFolder
from upswing.runs.json_values import code_names, decode, encode, holds_code
from upswing.runs.storage import DamagedError

KIND = "agent"
MAY_BE_CODE = "data", "init_from", "eval_env", "best_by"


@dataclass(frozen=True, kw_only=True)
class Recipe(Options):
    """The options as they are used, and what they are for.

    `env` is None where the env was given as code. A run never holds code, only its name.
    """

    env: str | None
    interface: Interface
    objective: Objective
    network: Network
    target_steps: int | None = None
    target_seconds: float | None = None  # The latest budget of time, if that is what the target came from.
    aims: tuple[Aim, ...] = ()  # The course of the schedules, if their target has changed.
    chosen: tuple[str, ...] = ()  # The settings that follow from the budget and the first rollout,
    open: tuple[str, ...] = ()  # and those of them that have not yet.
    env_kwargs: Mapping[str, Any] = dataclasses.field()
    num_envs: int = dataclasses.field()
    rollout_steps: int = dataclasses.field()
    seed: int = dataclasses.field()

    def to_json(self) -> dict[str, Any]:
        return {
            "env": self.env,
            **{name: _saved(value) for name, value in self.options().items()},
            "env_kwargs": encode(dict(self.env_kwargs)),
            "wrappers": [*map(wrapper_text, self.wrappers)],
            "policies": encode(dict(self.policies) if isinstance(self.policies, Mapping) else self.policies),
            **{name: encode(getattr(self, name)) for name in MAY_BE_CODE},
            "target_steps": self.target_steps,
            **{name: getattr(self, name) for name in ("target_seconds", "aims", "chosen", "open")},
            "objective": objective_to_json(self.objective),
            "network": {name: _saved(value) for name, value in settings(self.network).items()},
            "interface": self.interface.to_json(),
        }

    @classmethod
    def of(
        cls, run: RunFolder, network: Network | None = None, objective: Objective | type[Objective] | None = None
    ) -> Self:
        """The recipe of a run. `network` and `objective` bring what was code, and change none of its settings."""
        kind = objective if isinstance(objective, type) else type(objective)
        if objective is not None and not issubclass(kind, Objective):
            raise ConfigError(f"objective must be an Objective, or its class, not {objective!r}.")
        try:
            content: dict[str, Any] = {"prepare": False, "preparation_version": 1, "vector": "sync"}
            names = [field.name for field in dataclasses.fields(cls)]
            content |= {name: run.config[name] for name in names if name in run.config}
            content["aims"] = aims_from(content.get("aims", ()))
            content |= {name: tuple(content.get(name, ())) for name in ("chosen", "open")}
            content["env_kwargs"] = decode(content["env_kwargs"])
            content["wrappers"] = [*map(wrapper_from_file, content.get("wrappers", ()))]
            content["policies"] = decode(content.get("policies"))
            content["league"] = content.get("league") and from_json(League, content["league"])
            content |= {name: decode(content.get(name)) for name in MAY_BE_CODE}
            content["objective"] = pinned(objective_from_json(content["objective"], objective))
            content["interface"] = Interface.from_json(content["interface"])
            content["network"] = _network(content["network"], network, run)
            return cls(**content)
        except (KeyError, TypeError, ValueError, AttributeError, AssertionError) as error:
            cause = error if isinstance(error, ConfigError) else repr(error)
            raise DamagedError(f"{run.path / CONFIG} is damaged: {cause}") from None

    def options(self) -> dict[str, Any]:
        """The keyword arguments that make a `Trainer` of this recipe."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(Options)}

    def progress(self, steps: int) -> float:
        """How far the schedules are after `steps`, from 0 to 1."""
        if self.objective.anneal_steps:
            return min(1.0, steps / self.objective.anneal_steps)
        return self.spent(steps)

    def spent(self, steps: int) -> float:
        """The share of the budget, which schedules follow unless they have a length of their own."""
        return next((aim.at(steps) for aim in reversed(self._course) if aim.first <= steps), 0.0)

    @property
    def _course(self) -> tuple[Aim, ...]:
        return self.aims or ((Aim(0, 0.0, self.target_steps),) if self.target_steps else ())

    def aimed_at(self, target: int, steps: int, *, goes_back: bool = True) -> Self:
        """With a target that is set after `steps`. Schedules go back for a new one, the further the more it adds.

        The square root leaves a run that is extended again and again with rates that fall as `1 / sqrt(steps)`.
        """
        if self.target_steps in (None, target):
            return dataclasses.replace(self, target_steps=target)
        aims = tuple(aim for aim in self._course if aim.first < steps)
        if target > steps:
            progress = self.progress(steps)
            aims += (Aim(steps, min(progress, 1 - math.sqrt(1 - steps / target)) if goes_back else progress, target),)
        seconds = None if goes_back else self.target_seconds
        return dataclasses.replace(self, target_steps=target, target_seconds=seconds, aims=aims)

    def settled(self, names: Collection[str], values: Mapping[str, Any]) -> Self:
        """With `names` no longer open. Those of them that were take their `values`, where there are any."""
        taken = {name: values[name] for name in self.open if name in names and name in values}
        length = taken.pop("rollout_steps", self.rollout_steps)
        objective = self.objective
        if taken:
            objective = objective.with_settings(**taken)
            objective.__post_init__()  # A subclass may derive something from them.
        rest = tuple(name for name in self.open if name not in names)
        return dataclasses.replace(self, objective=objective, rollout_steps=length, open=rest)

    @property
    def opponent(self) -> Literal["random"] | None:
        """Whom a policy is scored against. In a game, its return against itself says nothing."""
        return "random" if (self.interface.takes_turns and self.interface.slots > 1) or self.league else None

    @property
    def plays_env(self) -> bool:
        """Whether training needs the env. With recorded episodes, only evaluating does."""
        return self.data is None or (self.evaluates and self.eval_env is None)

    def resume_command(self, run: RunFolder) -> str:
        config, algo = self.to_json(), objective_name(self.objective)
        needs = {
            "env": self.env is None and self.plays_env,
            "data": holds_code(self.data),
            "env_kwargs": holds_code(decode(config["env_kwargs"])),
            **{name: holds_code(decode(config[name])) for name in ("eval_env", "best_by")},
            "wrappers": any(map(callable, self.wrappers)),
            "network": any(map(callable, vars(self.network).values())),
            "objective": holds_code(decode(config["objective"])) or algo.startswith("__main__") or "<" in algo,
        }
        if any(needs.values()):
            needs["objective"] |= algo not in OBJECTIVES
            needs["wrappers"] = bool(self.wrapper_flags())
            again = ["env" if name == "env" else f"{name}={name}" for name in needs if needs[name]]
            return f"Trainer.resume({', '.join([repr(str(run.path)), *again])}).train()"
        flags = []
        if self.env and ":" in self.env:
            flags += ["--env", self.env]
        if ":" in (self.eval_env or ""):
            flags += ["--eval-env", self.eval_env]
        if ":" in algo:
            flags += ["--algo", algo]
        return shlex.join(["upswing", "resume", str(run.path), *flags, *self.wrapper_flags()])

    def wrapper_flags(self) -> list[str]:
        """What gives the wrappers again, if the run's config is not enough."""
        texts = [*map(wrapper_text, self.wrappers)]
        return ["--wrappers", *texts] if any(isinstance(wrapper_from_file(text), Withheld) for text in texts) else []

    def env_to_use(self, given: Any) -> tuple[Any, Mapping[str, Any]]:
        """`given`, or else the run's own env if making it imports nothing, and the run's arguments if it takes them."""
        env = self._own_env() if given is None else given
        if self.env_kwargs and not self._takes_arguments(env):
            notice(
                f"The run's env was made with {dict(self.env_kwargs)}. The one given is used as it is, without them."
            )
            return env, {}
        if lost := [name for name, value in self.env_kwargs.items() if holds_code(value)]:
            raise RunError(
                f"This run's env has the argument {lost[0]!r}, which is code or an object, and a run keeps neither. "
                "Give the arguments again, as env_kwargs=, or a callable that makes the env without any."
            )
        return env, self.env_kwargs

    def _own_env(self) -> str:
        if self.env is None and self.data:
            raise RunError("This run learnt from recorded episodes, and names no env. Give one: --env, or env=.")
        if self.env is None:
            raise RunError(
                "This run's env was given as code, which a run does not keep. Give it again: --env, or env=."
            )
        if ":" in self.env:
            raise RunError(
                f"This run's env is {self.env}, and opening a run imports no module that it names. "
                f"If you trust it, give it again: --env {self.env}"
            )
        return self.env

    def _takes_arguments(self, env: Any) -> bool:
        if isinstance(env, str):
            return ":" in env if self.env is None else env.rpartition(":")[2] == self.env.rpartition(":")[2]
        try:
            inspect.signature(env).bind(**self.env_kwargs)
        except (TypeError, ValueError):
            return False
        return not is_ready(env)


@dataclass(frozen=True, kw_only=True)
class MissingObjective(Objective):
    """Stands for an objective that needs the user's code. Acting and exporting never ask for it."""

    saved: Mapping[str, Any]

    def refuse(self) -> NoReturn:
        name = self.saved["name"]
        own = [key for key, value in self.saved.items() if holds_code(decode(value))]
        what = f"has your own {' and '.join(own)}" if own else f"is your own ({name})"
        flag = "" if own else f", or --algo {name.replace('__main__', 'MODULE')}"
        raise RunError(
            f"This run's objective {what}, and a run keeps no code. "
            f"Give it again: Trainer.resume(run, objective=...){flag}."
        )

    def targets(self, steps: Any) -> NoReturn:
        self.refuse()

    def loss(self, samples: Any) -> NoReturn:
        self.refuse()


def objective_to_json(objective: Objective) -> dict[str, Any]:
    if isinstance(objective, MissingObjective):
        return dict(objective.saved)
    stored = {name: encode(value) for name, value in settings(objective).items()}
    # The key `name` is the class's, so a setting of that name stands under another.
    return {"name": objective_name(objective), **{"$name" if key == "name" else key: x for key, x in stored.items()}}


def objective_from_json(saved: Mapping[str, Any], given: Objective | type[Objective] | None = None) -> Objective:
    """The run's objective with the run's own settings. `given` brings the class, and any setting that was code."""
    name = saved["name"]
    stored = {key.removeprefix("$"): decode(value) for key, value in saved.items() if key != "name"}
    if name not in OBJECTIVES and ":" not in name:
        raise KeyError(name)
    if given is None and name in OBJECTIVES:
        given = OBJECTIVES[name]
    code = {key: value for key, value in stored.items() if holds_code(value)}
    plain = {key: value for key, value in stored.items() if key not in code}
    if given is None or (isinstance(given, type) and not _has_as_defaults(given, code)):
        return MissingObjective(saved=saved)

    kind = given if isinstance(given, type) else type(given)
    wanted = OBJECTIVES[name].__name__ if name in OBJECTIVES else name.replace(":", ".").rpartition(".")[2]
    if kind.__name__ != wanted:
        raise RunError(
            f"This run was trained with {wanted}, and cannot go on with {kind.__name__}. "
            "To train its policy with another objective, start a new run with init_from."
        )
    if isinstance(given, type):
        return from_json(given, plain)
    own = settings(given)
    if unknown := stored.keys() - own.keys():
        raise ConfigError(f"This run's {wanted} has the setting {min(unknown)!r}, and the one given has not.")
    for key, value in code.items():
        _require_same_code(key, value, own[key])
    differing = {key: value for key, value in plain.items() if _differ(value, own[key])}
    if chosen := [key for key in differing if key in named(given)]:
        kept = ", ".join(f"{key}={differing[key]!r}" for key in chosen)
        warnings.warn(f"A run goes on with its own settings, so it keeps {kept}.", UpswingWarning, stacklevel=4)
    return given.with_settings(**differing) if differing else given


def _has_as_defaults(kind: type[Objective], code: Mapping[str, Any]) -> bool:
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    return not any(_differ(value, defaults.get(key)) for key, value in code.items())


def _require_same_code(key: str, saved: Any, given: Any) -> None:
    """A run knows code only by its names. Those may change, but none may be missing or have swapped places."""
    ours, theirs = code_names(saved), code_names(decode(encode(given)))
    is_reordered = ours != theirs and sorted(ours) == sorted(theirs)
    if len(ours) != len(theirs) or is_reordered:
        raise RunError(
            f"This run's {key} holds your own code ({', '.join(ours)}), and that of the objective given holds "
            f"{', '.join(theirs) or 'none'}. Give it as the run had it, or start a new run with init_from."
        )


def _differ(one: Any, other: Any) -> bool:
    return bool(encode(one) != encode(other))


def _saved(value: Any) -> Any:
    if isinstance(value, GTrXL | CommNet | Entities | League):
        return settings(value)
    return {"code": getattr(value, "__qualname__", type(value).__name__)} if callable(value) else value


def _network(saved: Mapping[str, Any], given: Network | None, run: RunFolder) -> Network:
    options = {**UNRECORDED, **saved}
    if "normalize_encoder" not in saved and run.config.get("init_from"):
        options["initial_std"] = None  # Such a run took its noise from the other, whatever this said.
    for name, value in saved.items():
        if isinstance(value, dict) and "code" in value:
            options[name] = getattr(given, name, None)
            if not callable(options[name]):
                raise RunError(
                    f"The policy in {run.path} has your own {name} ({value['code']}), and a run keeps no code. "
                    f"Give the network that it was trained with, as in load(run_dir, network=Network({name}=...))."
                )
        elif isinstance(value, dict):
            kind = {"memory": GTrXL, "comm": CommNet, "entities": Entities}[name]
            options[name] = from_json(kind, UNRECORDED_COMM | value if kind is CommNet else value)
        elif value == "gtrxl":
            options[name] = GTrXL()
    network = pinned(from_json(Network, options))
    if given and (differing := _differences(given.over(network), network)):
        raise RunError(
            f"The network does not fit the weights in {run.path}: they were trained with {differing[0]}="
            f"{getattr(network, differing[0])!r}. Name only your own modules, and the rest comes from the run."
        )
    return network


def _differences(one: Network, other: Network) -> list[str]:
    """The settings in which they act differently with the same weights."""
    left = {"initial_std", *["memory"] * (one.memory == "auto" and other.memory is not None)}
    return [name for name, value in settings(one).items() if value != getattr(other, name) and name not in left]
