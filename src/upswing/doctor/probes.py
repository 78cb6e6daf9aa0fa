"""Tiny envs whose true values are known. Each tests one part of an algorithm, so a failure names that part."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from upswing.base.errors import ConfigError
from upswing.base.findings import Finding
from upswing.doctor.report import Report

GAMMA = 0.5  # Far from 1, so that a discount left out or applied twice shows.
TOLERANCE = 0.2
STATES = np.eye(4, dtype=np.float32)

Observation = NDArray[np.float32]
Predict = Callable[[list[Observation]], tuple[int, float | None]]


@dataclass(frozen=True)
class Episode:
    """The states shown, one-hot, and then either each step's reward or the last action, which earns 1 or -1."""

    states: tuple[int, ...]
    rewards: tuple[float, ...] = ()
    values: tuple[float, ...] = ()
    answer: int | None = None


@dataclass(frozen=True)
class Probe:
    episodes: tuple[Episode, ...]
    advice: str
    builds_on: str | None = None
    truncates: bool = False


PROBES = {
    "value": Probe(
        (Episode((0,), (1,), (1,)), Episode((1,), (-1,), (-1,))),
        "Each episode is one step, whose reward the observation gives away. Check the value loss and its "
        "shapes, that the critic is in the optimizer, and that nothing is bootstrapped after a termination.",
    ),
    "discount": Probe(
        (Episode((0, 1, 2), (0, 0, 2), (2 * GAMMA**2, 2 * GAMMA, 2)),),
        "A reward of 2 comes on the third step. Check that returns run backwards in time, that gamma is "
        "applied once a step, and that rewards and end flags line up with their observations.",
        builds_on="value",
    ),
    "time-limit": Probe(
        (Episode((0, 1, 1), (-1, 1, 1), (-1 + GAMMA / (1 - GAMMA), 1 / (1 - GAMMA))),),
        "The reward of 1 would go on for ever, but the episode is truncated. At a truncation, bootstrap "
        "from the value of the true final observation: not from 0, and not from the next episode's first.",
        builds_on="discount",
        truncates=True,
    ),
    "policy": Probe(
        (Episode((0,), answer=0), Episode((1,), answer=1)),
        "Each episode is one step, whose observation shows the right action. Check the sign of the policy "
        "loss, and that each advantage meets the log-probability of its own action.",
    ),
    "memory": Probe(
        (Episode((0, 2, 3), answer=0), Episode((1, 2, 3), answer=1)),
        "The right action is shown two steps before it is needed. Check that the state is passed from step "
        "to step, reset only when an episode starts, and that gradient flows back through it.",
        builds_on="policy",
    ),
}


class ProbeEnv(gym.Env[Observation, Any]):
    """One of `value`, `discount`, `time-limit`, `policy` and `memory`. All have 4 inputs and 2 actions."""

    def __init__(self, name: str) -> None:
        self._probe = _probe(name)
        self.observation_space = gym.spaces.Box(0, 1, (len(STATES),), np.float32)
        self.action_space = gym.spaces.Discrete(2)
        self._episode, self._time = self._probe.episodes[0], 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._episode, self._time = (
            self._probe.episodes[self.np_random.integers(len(self._probe.episodes))],
            0,
        )
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        episode, truncates = self._episode, self._probe.truncates
        self._time += 1
        ended = self._time == len(episode.states)
        if episode.answer is None:
            reward = float(episode.rewards[self._time - 1])
        else:
            reward = (1.0 if action == episode.answer else -1.0) if ended else 0.0
        return self._observe(), reward, ended and not truncates, ended and truncates, {}

    def _observe(self) -> Observation:
        states = self._episode.states
        return STATES[states[min(self._time, len(states) - 1)]].copy()


def check_algorithm(
    train: Callable[[Callable[[], ProbeEnv], float], Predict],
    *,
    probes: Sequence[str] = ("value", "discount", "time-limit", "policy"),
) -> Report:
    """Train on each probe and compare with the truth. A finding's code is `probe-` and the probe's name.

    `train(make_env, gamma)` trains a new agent and returns `predict`. `predict(observations)` is given an episode
    so far, and returns the greedy action and the value at its last observation. The value is None without a
    critic. Add `"memory"` to `probes` for an agent that has one.
    """
    wanted = {name: _probe(name) for name in ([probes] if isinstance(probes, str) else probes)}
    report, failed = Report(), set()
    for name, probe in PROBES.items():
        if name not in wanted:
            continue
        if probe.builds_on in failed:
            report.notes.append(f"The {name} probe was skipped, as it builds on the {probe.builds_on} probe.")
            failed.add(name)
            continue
        mistakes = list(_mistakes(probe, train(partial(ProbeEnv, name), GAMMA)))
        if None in mistakes:
            report.notes.append(f"The {name} probe does not apply, as the agent gives no value.")
        elif mistakes:
            report.findings.append(Finding(f"probe-{name}", f"{mistakes[0]} {probe.advice}"))
            failed.add(name)
    return report


def _mistakes(probe: Probe, predict: Predict) -> Iterator[str | None]:
    """A sentence for each wrong answer, and None for each value that the agent does not have."""
    for episode in probe.episodes:
        seen = [STATES[state].copy() for state in episode.states]
        if episode.answer is not None and (action := int(predict(seen)[0])) != episode.answer:
            yield f"After seeing {seen[0].tolist()} the agent takes action {action}, but should take {episode.answer}."
        for time, truth in enumerate(episode.values):
            value = predict(seen[: time + 1])[1]
            if value is None:
                yield None
            elif not abs(float(value) - truth) <= TOLERANCE:
                yield f"The value of {seen[time].tolist()} is {float(value):.2f}, but should be {truth:.2f}."


def _probe(name: str) -> Probe:
    if name not in PROBES:
        raise ConfigError(f"There is no probe {name!r}. Choose from: {', '.join(PROBES)}.")
    return PROBES[name]
