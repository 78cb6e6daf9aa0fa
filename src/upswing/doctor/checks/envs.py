"""`check_env`: plays an env at random, and names what would spoil learning in it."""

import contextlib
import copy
import io
import re
import traceback
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.utils import passive_env_checker
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import VectorEnv

from upswing.base.errors import EnvError, UpswingError
from upswing.base.findings import Finding
from upswing.base.guards import first_non_finite
from upswing.base.imports import require
from upswing.base.settings import checked
from upswing.base.sites import definition_of, is_library
from upswing.doctor.report import Report
from upswing.envs.gym_api import OLD_API
from upswing.envs.making import is_ready, make_env
from upswing.envs.normalisers import running_statistics
from upswing.nn.spaces.observations import MASK

LARGE = 1e3
SMALL_REWARD = 1e-5
REPLAYED_STEPS = 50

Fault = tuple[str, str]


class OldApiError(Exception):
    """Says in what way the env speaks the old Gym API."""


@dataclass
class EnvResult:
    """What one call of `reset` or `step` gave. `masks` has an entry for each agent that must act next."""

    method: str
    observations: dict[Any, Any]
    masks: dict[Any, Any]
    rewards: dict[Any, Any] = field(default_factory=dict)


class RandomPlayer:
    """Plays a Gymnasium env or a PettingZoo parallel env. A single agent is a team of one, named None."""

    def __init__(self, env: Any) -> None:
        self.env, self.is_team = env, callable(getattr(env, "observation_space", None))
        self.masked = False
        self._random = np.random.default_rng(0)
        self._samplers: dict[Any, tuple[Space[Any], Space[Any]]] = {}  # Each agent's action space, and our copy.

    def observation_space(self, agent: Any) -> Space[Any]:
        return self.env.observation_space(agent) if self.is_team else self.env.observation_space

    def reset(self, seed: int | None) -> EnvResult:
        if seed is not None:
            self._random, self._samplers = np.random.default_rng(seed), {}
        try:
            result = self.env.reset(seed=seed)
        except TypeError as error:
            if "unexpected keyword argument" not in str(error):
                raise
            raise OldApiError("reset() does not take the keywords seed and options.") from None
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise OldApiError("reset() does not return the pair (observation, info).")
        observations, infos = map(self._by_agent, result)
        return EnvResult("reset", observations, self._masks(observations, infos, ended=False))

    def step(self, latest: EnvResult) -> EnvResult:
        actions = {agent: self._action(agent, mask) for agent, mask in latest.masks.items()}
        result = self.env.step(actions if self.is_team else actions[None])
        if len(result) == 4:
            raise OldApiError("step() returns four values, with one `done` for terminated and truncated.")
        if not isinstance(result[4], Mapping):
            raise TypeError(f"step() returns a {type(result[4]).__name__} as `info`, which must be a dict")
        observations, rewards, _, _, infos = map(self._by_agent, result)
        ended = not self.is_team and bool(result[2] or result[3])
        return EnvResult("step", observations, self._masks(observations, infos, ended=ended), rewards)

    def run_own_checker(self) -> None:
        """Run the checks of the env's own library, which raise at a fault."""
        if not self.is_team:
            passive_env_checker.check_action_space(self.env.action_space)
            passive_env_checker.check_observation_space(self.env.observation_space)
            passive_env_checker.env_reset_passive_checker(self.env, seed=0, options=None)
            passive_env_checker.env_step_passive_checker(self.env, self._action(None, self.reset(0).masks[None]))
        elif not self.masked:  # It would take illegal actions.
            test = require("pettingzoo.test.parallel_test", extra="multiagent", purpose="Checking a team's env")
            with contextlib.redirect_stdout(io.StringIO()):
                test.parallel_api_test(self.env, num_cycles=100)

    def _by_agent(self, value: Any) -> dict[Any, Any]:
        return dict(value) if self.is_team else {None: value}

    def _masks(self, observations: dict[Any, Any], infos: dict[Any, Any], *, ended: bool) -> dict[Any, Any]:
        if ended:
            return {}
        masks = {}
        for agent in self.env.agents if self.is_team else [None]:
            sources = (observations[agent], infos.get(agent))
            masks[agent] = next((s[MASK] for s in sources if isinstance(s, Mapping) and MASK in s), None)
            if not self.is_team and self.env.has_wrapper_attr("action_masks"):
                masks[agent] = self.env.get_wrapper_attr("action_masks")()
            self.masked |= masks[agent] is not None
        return masks

    def choices(self, agent: Any, mask: Any) -> list[Any]:
        """The mask as one array for each choice that the agent makes. Empty where no mask applies."""
        space = self.env.action_space(agent) if self.is_team else self.env.action_space
        if mask is None or not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            return []
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        flat = np.concatenate([np.ravel(part) for part in mask]).astype(bool)
        if len(flat) != sizes.sum():
            raise ValueError(f"the action mask has {len(flat)} entries, but {space} needs {sizes.sum()}")
        return np.split(flat, sizes.cumsum()[:-1])

    def _action(self, agent: Any, mask: Any) -> Any:
        space = self.env.action_space(agent) if self.is_team else self.env.action_space
        if legal := self.choices(agent, mask):
            picks = [self._random.choice(np.flatnonzero(part)) for part in legal]
            return np.reshape(picks, space.shape) + space.start
        original, sampler = self._samplers.get(agent, (None, space))
        if original is not space:
            sampler = copy.deepcopy(space)  # Seeding the env's own space would change what it samples later.
            sampler.seed(int(self._random.integers(2**31)))
            self._samplers[agent] = space, sampler
        return sampler.sample()


def check_env(env: Any, *, steps: int = 1000) -> Report:
    """Check a Gymnasium env or a PettingZoo parallel env, given as `Trainer` takes it, over `steps` steps."""
    steps = checked("steps", steps, int, at_least=1)
    try:
        made = make_env(env)
    except EnvError as error:
        if OLD_API not in str(error):
            raise
        return Report([Finding("old-gym-api", str(error), *definition_of(getattr(env, "step", None)))])
    try:
        if isinstance(made, VectorEnv):
            raise EnvError("check_env takes one env, not a vector env. Give it the id or the callable behind it.")
        return _EnvChecker(RandomPlayer(made)).run(steps)
    finally:
        if not is_ready(env):
            made.close()


class _EnvChecker:
    def __init__(self, player: RandomPlayer) -> None:
        self._player = player
        self._findings: dict[str, Finding] = {}

    def run(self, steps: int) -> Report:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            try:
                self._play(steps)
                if not self._findings.keys() & {"non-finite", "no-legal-action"}:
                    self._replay()
                if not self._findings:
                    self._player.run_own_checker()
            except OldApiError as error:
                self._add("old-gym-api", f"{error} {OLD_API}", str(error).partition("(")[0])
            except UpswingError:
                raise
            except Exception as error:
                self._add_error(error)
        remarks = dict.fromkeys(re.sub(r"\x1b\[\d+m|WARN: ", "", str(warning.message)) for warning in caught)
        notes = [] if self._findings else [f"The env or its library warns: {remark}" for remark in remarks]
        return Report(list(self._findings.values()), notes[:5])

    def _play(self, steps: int) -> None:
        player, largest_reward = self._player, 0.0
        latest = player.reset(0)
        for step in range(steps):
            for agent in latest.observations:
                for code, message in _faults(player, latest, agent):
                    who = f" for {agent!r}" if player.is_team else ""
                    self._add(code, f"From {latest.method}(){who}, at step {step}: {message}", latest.method)
            if "no-legal-action" in self._findings:
                return
            largest_reward = max([largest_reward, *(np.abs(reward).max() for reward in latest.rewards.values())])
            handed_out, kept = latest.observations, copy.deepcopy(latest.observations)
            latest = player.step(latest) if latest.masks else player.reset(None)
            if "non-finite" not in self._findings and not data_equivalence(handed_out, kept, exact=True):
                message = (
                    f"{latest.method}() overwrites the observation that the env returned before. Whoever keeps "
                    "observations without copying ends up with many of the last one. Return a copy."
                )
                self._add("reused-buffer", message, latest.method)
        if 0 < largest_reward < SMALL_REWARD:
            message = (
                f"No reward is larger than {largest_reward:.1g}, so an entropy bonus drowns it. Scale it to about 1."
            )
            self._add("badly-scaled", message, "step")

    def _replay(self) -> None:
        if found := running_statistics(self._player.env, thorough=True):
            wrapper, finding = found
            method = getattr(wrapper, "observation", getattr(wrapper, "reward", wrapper.step))
            self._findings[finding.code] = Finding(finding.code, finding.message, *definition_of(method))
            return
        for seed in (1, 2):
            first, second = self._episode(seed), self._episode(seed)
            same = [data_equivalence(one, other) for one, other in zip(first, second, strict=False)]
            if not all(same):
                step = same.index(False)
                message = (
                    f"The same seed and actions give another episode, from step {step} on, so no run can be "
                    "repeated. Seed in reset() with super().reset(seed=seed), draw only from "
                    "self.np_random, and keep nothing from the episode before."
                )
                self._add("ignored-seed", message, "step" if step else "reset")

    def _episode(self, seed: int) -> list[Any]:
        latest, seen = self._player.reset(seed), []
        for _ in range(REPLAYED_STEPS):
            seen.append(copy.deepcopy((latest.observations, latest.rewards)))
            legal = (part.any() for agent, mask in latest.masks.items() for part in self._player.choices(agent, mask))
            if not latest.masks or not all(legal):
                break
            latest = self._player.step(latest)
        return seen

    def _add(self, code: str, message: str, method: str) -> None:
        env = getattr(self._player.env, "unwrapped", self._player.env)
        self._findings.setdefault(code, Finding(code, message, *definition_of(getattr(env, method))))

    def _add_error(self, error: Exception) -> None:
        message = f"The env breaks its interface, so training would stop. {type(error).__name__}: {error}"
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_library(frame.filename)]
        if "expected 5, got 4" in str(error):  # A wrapper has met it first.
            self._add("old-gym-api", f"step() returns four values. {OLD_API}", "step")
        elif frames:
            self._findings["env-api"] = Finding("env-api", message, frames[-1].filename, frames[-1].lineno)
        else:
            self._add("env-api", message, "step")


def _faults(player: RandomPlayer, latest: EnvResult, agent: Any) -> Iterator[Fault]:
    yield from _observation_faults("obs", latest.observations[agent], player.observation_space(agent))
    reward = np.asarray(latest.rewards.get(agent, 0.0), dtype=float)
    if not np.isfinite(reward).all():
        yield ("non-finite", f"the reward is {reward}, which makes every weight NaN. Look for a division by zero.")
    elif np.abs(reward).max() > LARGE:
        yield ("badly-scaled", f"the reward is {reward}, so the value loss swamps the policy's. Scale it to about 1.")
    if not all(part.any() for part in player.choices(agent, latest.masks.get(agent))):
        yield (
            "no-legal-action",
            (
                "the mask leaves no legal action though the episode goes on, so the policy is NaN. End the "
                "episode there, or allow an action that waits."
            ),
        )


def _observation_faults(name: str, value: Any, space: Space[Any]) -> Iterator[Fault]:
    if isinstance(space, spaces.Dict) and isinstance(value, Mapping) and value.keys() == space.keys():
        for key, part in space.items():
            yield from _observation_faults(f"{name}[{key!r}]", value[key], part)
    elif isinstance(space, spaces.Tuple) and isinstance(value, tuple | list) and len(value) == len(space):
        for place, part in enumerate(space):
            yield from _observation_faults(f"{name}[{place}]", value[place], part)
    elif isinstance(space, spaces.Box) and np.shape(value) == space.shape:
        yield from _box_faults(name, np.asarray(value), space)
    elif not space.contains(value):
        shown = (
            f"has shape {list(value.shape)}"
            if np.ndim(value if isinstance(value, np.ndarray) else 0)
            else f"is {value!r:.80}"
        )
        yield ("outside-space", f"{name} {shown}, which is not in {space}, the space that the network is built for.")


def _box_faults(name: str, value: Any, space: spaces.Box) -> Iterator[Fault]:
    def entry(index: Any) -> str:
        return f"{name}{[int(place) for place in index] or ''} is {value[tuple(index)]:.6g}"

    if (index := first_non_finite(value)) is not None:
        yield "non-finite", f"{entry(index)}, which makes every weight NaN. Look for a division by zero."
    elif (outside := ((cast := value.astype(space.dtype)) < space.low) | (cast > space.high)).any():
        index = tuple(np.argwhere(outside)[0])
        yield (
            "outside-space",
            (
                f"{entry(index)}, outside its space's range of {space.low[index]:.6g} to {space.high[index]:.6g}. "
                "Whatever scales by those bounds will be wrong. Clip the value, or widen the space."
            ),
        )
    elif not np.can_cast(value.dtype, space.dtype):
        yield (
            "outside-space",
            (
                f"{name} is {value.dtype}, but its space is {space.dtype}, and a layer takes only its own "
                f"type. Return it with .astype(np.{space.dtype})."
            ),
        )
    elif value.dtype.kind == "f" and len(large := np.argwhere(np.abs(value) > LARGE)):
        yield ("badly-scaled", f"{entry(large[0])}, which saturates a network's first layer. Scale it to about 1.")
