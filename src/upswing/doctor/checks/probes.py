"""Tiny envs whose true values are known. Each tests one part of an algorithm, so a failure names that part."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from upswing.base.errors import ConfigError
from upswing.base.findings import Finding
from upswing.doctor.report import Report
from upswing.doctor.watching import watch

GAMMA = 0.5  # Far from 1, so that a discount left out or applied twice shows.
STATES = np.eye(4, dtype=np.float32)

Observation = NDArray[np.float32]
Predict = Callable[[list[Observation]], tuple[int, float | None]]


@dataclass(frozen=True)
class ProbeEpisode:
    """The states shown, one-hot, and then either each step's reward or the last action, which earns 1 or -1."""

    states: tuple[int, ...]
    rewards: tuple[float, ...] = ()
    values: tuple[float | None, ...] = ()  # None where a value is too noisy to ask for
    answer: int | None = None


@dataclass(frozen=True)
class Probe:
    episodes: tuple[ProbeEpisode, ...]
    advice: str
    builds_on: str | None = None
    truncates: bool = False
    forks: bool = False  # the first action picks the episode, and the last of them is the best
    tolerance: float = 0.2
    watched_for: tuple[str, ...] = ()  # faults that no final answer gives away, so that training is watched


PROBES = {
    "value": Probe(
        (ProbeEpisode((0,), (1,), (1,)), ProbeEpisode((1,), (-1,), (-1,))),
        "Each episode is one step, whose reward the observation gives away. Check the value loss and its "
        "shapes, that the critic is in the optimizer, and that nothing is bootstrapped after a termination.",
    ),
    "discount": Probe(
        (ProbeEpisode((0, 1, 2), (0, 0, 2), (2 * GAMMA**2, 2 * GAMMA, 2)),),
        "A reward of 2 comes on the third step. Check that returns run backwards in time, that gamma is "
        "applied once a step, and that rewards and end flags line up with their observations.",
        builds_on="value",
    ),
    "time-limit": Probe(
        (ProbeEpisode((0, 1, 1), (-1, 1, 1), (-1 + GAMMA / (1 - GAMMA), 1 / (1 - GAMMA))),),
        "The reward of 1 would go on for ever, but the episode is truncated. At a truncation, bootstrap "
        "from the value of the true final observation: not from 0, and not from the next episode's first.",
        builds_on="discount",
        truncates=True,
    ),
    "hindsight": Probe(
        (ProbeEpisode((0, 1, 3), (2, 0, 0), (None, 0)), ProbeEpisode((0, 2, 3), (-2, 0, 0), (None, 0))),
        "That state shows what luck the step before had, and nothing more is to come. So the past has got into "
        "its value: run the returns from the last step to the first, and reverse the list afterwards.",
        builds_on="discount",
        tolerance=0.5,
    ),
    "policy": Probe(
        (ProbeEpisode((0,), answer=0), ProbeEpisode((1,), answer=1)),
        "Each episode is one step, whose observation shows the right action. Check the sign of the policy "
        "loss, and that each advantage meets the log-probability of its own action.",
    ),
    "pairing": Probe(
        tuple(ProbeEpisode((state,), answer=answer) for state, answer in enumerate((1, 0, 0, 1))),
        "The policy probe can be passed by luck, and this one has four cases. Check that advantages, actions and "
        "observations are flattened and shuffled alike, with one index.",
        builds_on="policy",
    ),
    "credit": Probe(
        (ProbeEpisode((0, 2, 2), (0, 0, 0)), ProbeEpisode((0, 1, 3), (-0.5, 3, -1))),
        "That action earns -0.5, 3 and then -1, and the other nothing. Check that each action is credited with "
        "the rewards after it: run the returns from the last step to the first, and reverse the list afterwards.",
        builds_on="pairing",
        forks=True,
    ),
    "update": Probe(
        (ProbeEpisode((0, 1, 2, 3, 1, 2, 3, 1), answer=0), ProbeEpisode((1, 2, 0, 3, 2, 0, 3, 0), answer=1)),
        "It was seen by watching the agent train.",
        builds_on="credit",
        watched_for=("time-reversed", "mispaired", "constant-ratio", "broken-clip"),
    ),
    "memory": Probe(
        (ProbeEpisode((0, 2, 3), answer=0), ProbeEpisode((1, 2, 3), answer=1)),
        "The right action is shown two steps before it is needed. Check that the state is passed from step "
        "to step, reset only when an episode starts, and that gradient flows back through it.",
        builds_on="policy",
    ),
}


class ProbeEnv(gym.Env[Observation, Any]):
    """The env of the probe with this name. All have 4 inputs and 2 actions."""

    def __init__(self, name: str) -> None:
        self._probe = _probe(name)
        self.observation_space = gym.spaces.Box(0, 1, (len(STATES),), np.float32)
        self.action_space = gym.spaces.Discrete(2)
        self._episode, self._time = self._probe.episodes[0], 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        episodes = self._probe.episodes
        self._episode, self._time = episodes[self.np_random.integers(len(episodes))], 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        if self._probe.forks and not self._time:
            self._episode = self._probe.episodes[int(np.asarray(action).item())]
        episode, truncates = self._episode, self._probe.truncates
        self._time += 1
        ended = self._time == len(episode.states)
        if episode.answer is None:
            reward = float(episode.rewards[self._time - 1])
        elif ended:
            reward = 1.0 if action == episode.answer else -1.0
        else:
            reward = 0.0
        if self._probe.watched_for:
            reward += self.np_random.normal(0, 0.3)
        return self._observe(), reward, ended and not truncates, ended and truncates, {}

    def _observe(self) -> Observation:
        states = self._episode.states
        # Where no two steps are alike, a watcher can tell which one each sample is.
        brightness = self.np_random.uniform(0.5, 1) if self._probe.watched_for else 1
        return STATES[states[min(self._time, len(states) - 1)]] * np.float32(brightness)


def check_algorithm(
    train: Callable[[Callable[[], ProbeEnv], float], Predict],
    *,
    probes: Sequence[str] = ("value", "discount", "time-limit", "hindsight", "policy", "pairing", "credit", "update"),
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
        if probe.watched_for:
            with watch() as seen:
                train(partial(ProbeEnv, name), GAMMA)
            faults = [finding for finding in seen.findings if finding.code in probe.watched_for]
            report.findings += (
                replace(fault, code=f"probe-{name}", message=f"{fault.message} {probe.advice}") for fault in faults[:1]
            )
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
    if probe.forks and (action := int(predict([STATES[0].copy()])[0])) != (best := len(probe.episodes) - 1):
        yield f"On the first step the agent takes action {action}, but should take {best}."
    for episode in probe.episodes:
        seen = [STATES[state].copy() for state in episode.states]
        if episode.answer is not None and (action := int(predict(seen)[0])) != episode.answer:
            yield f"After seeing {seen[0].tolist()} the agent takes action {action}, but should take {episode.answer}."
        for time, truth in enumerate(episode.values):
            if truth is None:
                continue
            value = predict(seen[: time + 1])[1]
            if value is None:
                yield None
            elif not abs(float(value) - truth) <= probe.tolerance:
                yield f"The value of {seen[time].tolist()} is {float(value):.2f}, but should be {truth:.2f}."


def _probe(name: str) -> Probe:
    if name not in PROBES:
        raise ConfigError(f"There is no probe {name!r}. Choose from: {', '.join(PROBES)}.")
    return PROBES[name]
