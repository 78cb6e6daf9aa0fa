"""After its first iterations the doctor stands back, and what first happens later must still be named."""

import gymnasium as gym
import pytest
import torch
from torch import nn
from torch.distributions import Categorical

from upswing.doctor import updates, watch


class Walk(gym.Env):
    """Episodes of 7 steps at first, and endless ones later."""

    observation_space, action_space = gym.spaces.Box(-9, 9, (3,)), gym.spaces.Discrete(2)
    episodes = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes, self.age = self.episodes + 1, 0
        return self.np_random.normal(size=3).astype("float32"), {}

    def step(self, action):
        self.age += 1
        after = self.np_random.normal(size=3).astype("float32")
        return after, self.np_random.normal(), self.episodes < 24 and self.age == 7, False, {}


def train(*, iterations, limit=1000, spoil=lambda iteration, x: x, average=False):
    torch.manual_seed(0)
    env = gym.make(gym.envs.registration.EnvSpec("Walk", Walk, max_episode_steps=limit))
    actor, critic, slow = nn.Linear(3, 2), nn.Linear(3, 1), nn.Linear(3, 2).requires_grad_(False)
    optimizer = torch.optim.SGD([*actor.parameters(), *critic.parameters()], 1e-3)
    now = torch.tensor(env.reset(seed=0)[0])
    for iteration in range(iterations):
        steps, gains = [], []
        with torch.no_grad():
            for _ in range(24):
                action = Categorical(logits=actor(spoil(iteration, now))).sample()
                after, reward, terminated, truncated, _ = env.step(action.item())
                steps.append((now, action, reward, terminated or truncated))
                now = torch.tensor(env.reset()[0] if terminated or truncated else after)
            gain = critic(now).item()
            for old, new in zip(slow.parameters(), actor.parameters(), strict=True) if average else ():
                old.copy_(0.9 * old + 0.1 * new)
                slow(now)
        for _, _, reward, ended in reversed(steps):
            gains.insert(0, gain := reward + 0.9 * gain * (not ended))
        x, action = (torch.stack([step[part] for step in steps]) for part in (0, 1))
        advantage = torch.tensor(gains) - critic(x)[:, 0]
        optimizer.zero_grad()
        (advantage.square() - Categorical(logits=actor(x)).log_prob(action) * advantage.detach()).mean().backward()
        optimizer.step()


@pytest.fixture(autouse=True)
def _stand_back_early(monkeypatch):
    monkeypatch.setattr(updates, "ENOUGH_WORK", 0)


@pytest.mark.slow
def test_a_late_truncation_is_examined():
    with watch() as report:
        train(iterations=20, limit=60)
    assert [finding.code for finding in report.findings] == ["truncation-as-end"]


@pytest.mark.slow
def test_the_envs_are_let_go_once_their_truncations_have_been_seen():
    step = Walk.step
    with watch():
        train(iterations=5)
        assert Walk.step is not step
        train(iterations=30, limit=60)
        assert Walk.step is step


def test_a_late_nan_in_acting_is_named_where_it_is_made_by_a_watch_throughout():
    def spoil(iteration, x):
        return x * (x.new_ones(()) - (iteration == 5) * 9).sqrt()

    with pytest.raises(ValueError, match="logits"), watch(throughout=True) as report:
        train(iterations=6, spoil=spoil)
    assert [(finding.code, finding.line) for finding in report.findings] == [
        ("non-finite", spoil.__code__.co_firstlineno + 1)
    ]


@pytest.mark.slow
def test_an_average_of_weights_in_a_late_iteration_is_no_fault():
    with watch() as report:
        train(iterations=10, average=True)
    assert (report.findings, report.notes) == ([], [])


def test_once_it_stands_back_no_operation_is_traced_and_steps_still_count():
    modes = []

    def spoil(iteration, x):
        modes.append(torch._C._len_torch_function_stack())
        return x

    with watch(updates=6) as report:
        train(iterations=10, spoil=spoil)
    assert (modes[::24], modes[-1], torch._C._len_torch_function_stack()) == ([1, 1, 1, 1, 0, 0], 0, 0)
    assert "after step 3, when the doctor stood back" in report.unchecked[0] and report.recognised


def test_weights_that_are_spoilt_later_are_named_with_the_way_to_the_cause():
    layer = nn.Linear(1, 1)
    with watch() as report:
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)
        for step in range(3):
            optimizer.zero_grad()
            (layer(torch.ones(1)) / (2 - step)).sum().backward()
            optimizer.step()
    assert [finding.code for finding in report.findings] == ["non-finite"] and "--throughout" in str(report)
