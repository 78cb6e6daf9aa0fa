"""The env's steps, as one stream for each env of a vector and each agent of a team."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from upswing.doctor.experience.fingerprints import Numbers, numbers, observation_keys
from upswing.doctor.tracing.env_calls import EnvCall

FINAL = ("final_obs", "final_observation", "terminal_observation")
REMEMBERED_ENVS = 1024

Keys = tuple[int, ...]


@dataclass(eq=False)
class Stream:
    number: int
    choices: int | None  # of a Discrete action
    shown: Keys = ()  # the current observation
    stepped_at: int = 0  # by the log's clock
    last: "EnvStep | None" = None
    age: int = 0  # steps into the episode
    total: float = 0.0
    ended: bool = False  # the next step only resets the env
    past_end: str = ""  # how an episode of several steps ended, if the env has not been reset since


@dataclass(eq=False, slots=True)
class EnvStep:
    """One step of one stream."""

    stream: Stream
    since: int  # the clock at the stream's step before
    age: int
    shown: Keys
    action: Numbers | None  # as the env was given it
    former_action: Numbers | None
    follows_idle: bool
    is_idle: bool  # the env ignored the action, and began a new episode
    reward: float = 0.0
    team_reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    past_end: str = ""  # the env went on saying that the episode was over, as it had first for this reason
    abandoned: bool = False  # the script reset an episode that had not ended
    final: Keys = ()  # the observation that it led to, if the env gave it
    next: "EnvStep | None" = None
    # What the policy made of it.
    key: int | None = None
    decision: Any = None
    row: int = 0
    clock: int = 0  # when the policy read its input
    follows_end: bool = False  # an episode of its stream has ended earlier in the iteration
    is_sure: bool = False  # that row is this step's beyond doubt
    other_keys: Keys = ()  # of what a critic saw in place of the observation


class StepLog:
    def __init__(self) -> None:
        self.clock = 0  # goes up with each call of an env
        self.shown: list[int] = []  # the keys of what the latest call gave
        self.rewards_differ = False
        self._streams: OrderedDict[int, tuple[type, dict[Any, Stream]]] = OrderedDict()
        self._count = 0
        self._totals: set[float] = set()
        self._rewards: set[float] = set()

    def enter(self, call: EnvCall) -> list[EnvStep]:
        """Take in a call, and give the steps that it made."""
        self.shown = []
        if call.method == "observe":
            if call.kind == "turns" and call.args:
                stream = self._stream(call, call.args[0])
                self._show(stream, observation_keys(call.result, 1, call.env.observation_space(call.args[0]))[0])
            return []
        self.clock += 1
        if call.method == "reset":
            self._reset(call)
            return []
        action = call.args[0] if call.args else next(iter(call.kwargs.values()))
        if call.kind == "turns":
            return self._turn(call, action)
        if not isinstance(call.result, tuple) or len(call.result) != 5:
            return []
        return self._step_team(call, action) if call.kind == "parallel" else self._step(call, action)

    def forget(self) -> None:
        """Some steps have gone unseen."""
        self._streams.clear()

    def _reset(self, call: EnvCall) -> None:
        observations = call.result[0] if isinstance(call.result, tuple) else call.result
        shown = dict.fromkeys(call.env.agents, ()) if call.kind == "turns" else self._keys(call, observations)
        chosen = (call.kwargs.get("options") or {}).get("reset_mask") if call.kind == "vector" else None
        for name, keys in shown.items():
            stream = self._stream(call, name)
            if chosen is None and call.kind == "vector" and stream.age and keys == stream.shown:
                continue  # A vector env takes the mask out of its options, but this row has plainly gone on.
            if chosen is None or chosen[name]:
                if stream.last is not None and stream.age:
                    stream.last.abandoned = True
                stream.age, stream.total, stream.ended, stream.past_end = 0, 0.0, False, ""
                self._show(stream, keys)

    def _step(self, call: EnvCall, action: Any) -> list[EnvStep]:
        observations, reward, terminated, truncated, info = call.result
        shown = self._keys(call, observations)
        rows = len(shown)
        actions = _flat(action, rows)
        if call.kind == "single":
            outcomes: Any = [(float(numbers(reward).sum()), bool(np.all(terminated)), bool(np.all(truncated)))]
        else:
            flags = (numbers(flag, bool).reshape(rows).tolist() for flag in (terminated, truncated))
            outcomes = zip(numbers(reward).reshape(rows).tolist(), *flags, strict=True)
        steps = []
        for row, outcome in enumerate(outcomes):
            stream = self._stream(call, row)
            step = self._append(stream, None if actions is None else actions[row], *outcome)
            step.final = shown[row]
            if stream.ended and (finals := _finals(call, info)) is not None:
                final = finals if call.kind == "single" or finals is ... else finals[row]
                known = final is not ... and final is not None
                step.final = observation_keys(final, 1, _space(call))[0] if known else ()
                stream.ended = False
            step.past_end = stream.past_end if stream.ended else ""
            first_end = "terminated" if step.terminated else "truncated"
            stream.past_end = step.past_end or (first_end if stream.ended and step.age else "")
            steps.append(step)
        for step, keys in zip(steps, shown.values(), strict=True):
            self._show(step.stream, keys)
        return steps

    def _step_team(self, call: EnvCall, actions: Mapping[Any, Any]) -> list[EnvStep]:
        observations, rewards, terminated, truncated, _ = call.result
        shown, steps = self._keys(call, observations), []
        for name in (name for name in actions if name in rewards):
            action = _flat(actions[name], 1)
            outcome = float(rewards[name]), bool(terminated[name]), bool(truncated[name])
            step = self._append(self._stream(call, name), None if action is None else action[0], *outcome)
            step.team_reward, step.final = float(sum(rewards.values())), shown.get(name, ())
            steps.append(step)
        for name, keys in shown.items():
            self._show(self._stream(call, name), keys)
        return steps

    def _turn(self, call: EnvCall, action: Any) -> list[EnvStep]:
        """A step's reward is all that its player gets until that player's next step."""
        if action is None:
            return []
        env, flat = call.env, _flat(action, 1)
        step = self._append(self._stream(call, call.mover), None if flat is None else flat[0], 0.0, False, False)
        for name, reward in env.rewards.items():
            stream = self._stream(call, name)
            if (last := stream.last) is not None and stream.age:
                last.reward += float(reward)
                last.team_reward = last.reward
                self._close(last, float(reward), bool(env.terminations[name]), bool(env.truncations[name]))
                stream.ended = False
        return [step]

    def _append(self, stream: Stream, action: Any, reward: float, terminated: bool, truncated: bool) -> EnvStep:
        last, is_idle = stream.last, stream.ended and not (reward or terminated or truncated)
        former, follows_idle = (last.action, last.is_idle) if last else (None, False)
        step = EnvStep(
            stream, stream.stepped_at, stream.age, stream.shown, action, former, follows_idle, is_idle, reward, reward
        )
        if last is not None:
            last.next = step
        stream.last, stream.ended, stream.stepped_at = step, False, self.clock
        if not is_idle:
            stream.age += 1
            self._close(step, reward, terminated, truncated)
        return step

    def _close(self, step: EnvStep, reward: float, terminated: bool, truncated: bool) -> None:
        stream = step.stream
        stream.total += reward
        if len(self._rewards) < 2:
            self._rewards.add(reward)
        if terminated or truncated:
            step.terminated, step.truncated = terminated, not terminated
            if len(self._totals) < 2:
                self._totals.add(stream.total)
            stream.age, stream.total, stream.ended = 0, 0.0, True
        self.rewards_differ = len(self._totals or self._rewards) > 1

    def _show(self, stream: Stream, keys: Keys) -> None:
        stream.shown = keys
        self.shown += keys

    def _keys(self, call: EnvCall, observations: Any) -> dict[Any, Keys]:
        if call.kind == "parallel":
            spaces = call.env.observation_space
            # A team's critic may be shown all observations side by side.
            joint = observation_keys(observations, 1, None)[0][:1]
            return {name: observation_keys(seen, 1, spaces(name))[0] + joint for name, seen in observations.items()}
        rows = call.env.num_envs if call.kind == "vector" else 1
        return dict(enumerate(observation_keys(observations, rows, _space(call))))

    def _stream(self, call: EnvCall, name: Any) -> Stream:
        # Keyed by id, since an env need not be hashable. A new env at an old address begins with a reset anyway.
        kind, streams = self._streams.get(id(call.env), (None, {}))
        if kind is not type(call.env):
            streams = {}
            self._streams[id(call.env)] = type(call.env), streams
            if len(self._streams) > REMEMBERED_ENVS:
                self._streams.popitem(last=False)
        if name not in streams:
            space: Any = getattr(call.env, "single_action_space" if call.kind == "vector" else "action_space", None)
            space = space(name) if callable(space) else space
            self._count += 1
            choices = int(space.n) if type(space).__name__ == "Discrete" else None
            streams[name] = Stream(self._count, choices)
        return streams[name]


def is_truncation(call: EnvCall) -> bool:
    if call.method != "step" or not isinstance(call.result, tuple) or len(call.result) != 5:
        return False
    flags = call.result[3]
    return flags is not False and bool(numbers([*flags.values()] if isinstance(flags, Mapping) else flags, bool).any())


def _space(call: EnvCall) -> Any:
    return getattr(call.env, "single_observation_space" if call.kind == "vector" else "observation_space", None)


def _finals(call: EnvCall, info: Any) -> Any:
    """The last observations, if the env has begun the next episode already, with `...` if it keeps them back."""
    if isinstance(info, Mapping) and (name := next((name for name in FINAL if name in info), None)):
        return info[name]
    mode = getattr(call.env, "metadata", {}).get("autoreset_mode")
    return (
        ...
        if call.kind == "vector" and (getattr(mode, "value", mode) == "SameStep" or isinstance(info, list))
        else None
    )


def _flat(action: Any, rows: int) -> Numbers | None:
    try:
        return numbers(action).reshape(rows, -1)
    except (TypeError, ValueError):
        return None  # A Dict or Tuple action is not compared.
