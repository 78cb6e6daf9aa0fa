"""How an agent is trained, apart from its env, objective and network.

Each option is declared here alone. `Trainer`'s keywords, a run's config and the flags of `upswing train` follow.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from upswing.base.errors import ConfigError
from upswing.base.settings import checked, option, validate
from upswing.envs.preparation import CompileEnv, Preparation, VectorName
from upswing.envs.wrappers import Wrapper
from upswing.nn.network import EngineName
from upswing.runs.json_values import Code

Precision = Literal["float32", "bf16"]


@dataclass(frozen=True)
class League:
    """Some envs seat the policy against frozen earlier selves, the more often the more they win."""

    size: int = option(16, "The most frozen selves to keep; the one that wins least makes room.", at_least=2)
    every: int = option(10, "Updates between one frozen self and the next.", at_least=1)
    share: float = option(0.5, "The share of the envs that have a frozen opponent.", above=0, at_most=1)
    opponents: int | None = option(None, "Frozen selves in play at once; 2 by default, if size allows.", at_least=1)

    def __post_init__(self) -> None:
        validate(self)
        if self.opponents and self.opponents >= self.size:
            raise ConfigError(f"League.size must be over opponents, {self.opponents}, to leave room for the newest.")


class Aim(NamedTuple):
    """From step `first` on, schedules go from this `progress` to their end at step `target`."""

    first: int
    progress: float
    target: int

    def at(self, steps: int) -> float:
        return min(1.0, self.progress + (1 - self.progress) * (steps - self.first) / (self.target - self.first))


def aims_from(rows: Any) -> tuple[Aim, ...]:
    """As a file has them."""
    try:
        aims = tuple(Aim(int(first), float(progress), int(target)) for first, progress, target in rows)
    except (TypeError, ValueError, OverflowError):
        aims = None
    if aims is None or not all(0 <= aim.first < aim.target and 0 <= aim.progress <= 1 for aim in aims):
        raise ConfigError(
            f"aims must be rows of a first step, a progress from 0 to 1 and a later step, not {rows!r:.80}."
        )
    return aims


def names_function(text: str) -> bool:
    """Whether it is `module:function`, and no run folder."""
    return re.fullmatch(r"[\w.]+:\w+", text) is not None and not Path(text).exists()


@dataclass(frozen=True, kw_only=True)
class Options:
    env_kwargs: Mapping[str, Any] | None = option(None, "Arguments for the env; as a flag, a JSON object.")
    prepare: bool | None = option(
        None, "Skip, grey and stack the frames of Atari or CarRacing; by default unless your wrappers change them."
    )
    preparation_version: int = option(2, "How envs are prepared. A run that does not say has 1.", at_least=1, at_most=2)
    keep_keys: tuple[str, ...] = option((), "Of a Dict observation, keep only these keys; outer/inner is nested.")
    drop_keys: tuple[str, ...] = option((), "Of a Dict observation, drop these keys.")
    wrappers: tuple[Wrapper, ...] = option((), 'Wrap each env in these: Gymnasium\'s "Name(4)", or "module:Name(k=4)".')
    num_envs: int | None = option(None, "Envs played side by side; 16 by default.", at_least=1)
    rollout_steps: int | None = option(
        None, "Steps of each env between updates; by default from the budget.", at_least=1
    )
    seed: int | None = option(None, "Drawn and recorded if not given.", at_least=0, below=2**63)
    max_agents: int | None = option(None, "The most agents at once, in a team without possible_agents.", at_least=1)
    vector: VectorName = option(
        "auto", "With pool, envs run in a process for each core; with async, one each; auto pools where that is safe."
    )
    processes: int | None = option(None, "The processes of a pool; by default one for each core.", at_least=1)
    policies: Literal["separate"] | Mapping[str, Sequence[Any]] | None = option(
        None, "One policy for each agent (separate), or a name for each list of agents; by default all share one."
    )
    league: League | None = option(None, "Also play against frozen earlier selves.")
    workers: int = option(0, "Ray actors to share the envs out among.", at_least=0)
    engine: EngineName = option("auto", "What runs the policy; auto takes native where it can.")
    compile_env: CompileEnv = option("auto", "Compile the env's own code; auto does where that is safe.")
    device: str = option("cpu", "The torch device.")
    precision: Precision = option("float32", "With bf16, hidden layers multiply in 16 bits while training.")
    threads: int | None = option(None, "Threads to learn with.", at_least=1)
    init_from: str | Callable[[Any], Any] | Code | None = option(
        None, "Start from this run's policy and network, or from a rule: a function, or MODULE:FUNCTION."
    )
    imitation_updates: int | None = option(
        None, "Updates in which to imitate that rule; by default until the policy plays as well.", at_least=1
    )
    limits: Mapping[str, float] | None = option(
        None, "The most that each of these numbers in info may sum to in a mean episode; as a flag, a JSON object."
    )
    data: Any = option(None, "Learn from recorded episodes alone: a Minari dataset's folder or id.")
    save_every: float | None = option(None, "Seconds between checkpoints; 15 by default, or more if slow.", at_least=0)
    eval_every: int | None = option(None, "Steps between evaluations; the best is kept as a checkpoint.", at_least=1)
    eval_episodes: int = option(20, "Episodes in each of those evaluations.", at_least=1)
    eval_env: Any = option(None, "The env to evaluate on, if it is not the one to train on.")
    best_by: str | Callable[[dict[str, float]], Any] | Code | None = option(
        None, "The metric that picks the best checkpoint, or a function of the metrics; eval_return by default."
    )
    tensorboard: bool = option(False, "Also log for TensorBoard, in the run folder.")

    def __post_init__(self) -> None:
        if isinstance(self.init_from, os.PathLike):
            object.__setattr__(self, "init_from", os.fspath(self.init_from))
        object.__setattr__(self, "device", str(self.device))
        for name in ("keep_keys", "drop_keys", "wrappers"):
            if isinstance(one := getattr(self, name), str) or callable(one):
                object.__setattr__(self, name, (one,))
        validate(self, prefix="")
        limits = {checked("A name in limits", name, str): most for name, most in (self.limits or {}).items()}
        limits = {name: checked(f"limits[{name!r}]", most, float) for name, most in limits.items()}
        object.__setattr__(self, "limits", limits or None)

    @property
    def starts_from_rule(self) -> bool:
        return self.init_from is not None and (not isinstance(self.init_from, str) or names_function(self.init_from))

    @property
    def origin(self) -> str | None:
        """The run to start from."""
        return self.init_from if isinstance(self.init_from, str) and not self.starts_from_rule else None

    @property
    def evaluates(self) -> bool:
        return bool(self.eval_every or self.best_by or self.eval_env is not None)

    @property
    def preparation(self) -> Preparation:
        return Preparation(self.prepare, self.keep_keys, self.drop_keys, self.wrappers, self.preparation_version)

    def for_envs(self) -> dict[str, Any]:
        """The keyword arguments that `make_envs` takes from these."""
        names = "max_agents", "vector", "processes", "preparation"
        given = {"arguments": self.env_kwargs} | {name: getattr(self, name) for name in names}
        return given | {"vector": "sync"} if self.vector == "auto" and self.compile_env is True else given
