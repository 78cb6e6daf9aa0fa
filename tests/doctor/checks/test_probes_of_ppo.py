"""A small PPO passes the probes, and fails them after mistakes that leave its easiest answers right."""

import numpy as np
import pytest
import torch
from torch.distributions import Categorical

from upswing.doctor import check_algorithm

UPDATES, STEPS = 16, 48


def ppo(mistake, *, has_critic, seed=0):
    def train(make_env, gamma):
        torch.manual_seed(seed)
        env, random = make_env(), np.random.default_rng(seed)
        actor, critic = torch.nn.Linear(4, 2, bias=False), torch.nn.Linear(4, 1, bias=False)
        optimizer = torch.optim.Adam([actor.weight, critic.weight], 0.1, betas=(0.5, 0.99))
        observation = env.reset(seed=seed)[0]
        for update in range(UPDATES):
            optimizer.param_groups[0]["lr"] = 0.25 * (1 - update / UPDATES)
            steps = []
            for _ in range(STEPS):
                action = int(random.random() < actor(torch.from_numpy(observation)).softmax(-1).tolist()[1])
                after, reward, terminated, truncated, _ = env.step(action)
                steps.append((observation, action, reward, after, terminated, terminated or truncated))
                observation = env.reset()[0] if terminated or truncated else after
            seen, action, reward, after, terminated, ended = (
                torch.tensor(np.array(part)) for part in zip(*steps, strict=True)
            )
            with torch.no_grad():
                value, following = (critic(x)[:, 0] * has_critic for x in (seen, after))
                old = Categorical(logits=actor(seen)).log_prob(action)
            errors = (reward + gamma * following * ~terminated - value).tolist()
            advantage = torch.tensor(traces(errors, ended.tolist(), gamma, mistake))
            target = advantage + value
            if mistake == "shuffled":
                advantage = advantage[torch.randperm(STEPS)]
            for _ in range(3):
                ratio = (Categorical(logits=actor(seen)).log_prob(action) - old).exp()
                choose = torch.max if mistake == "max" else torch.min
                gain = choose(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
                optimizer.zero_grad()
                ((critic(seen)[:, 0] - target).square() - gain).mean().backward()
                optimizer.step()

        def predict(observations):
            last = torch.tensor(observations[-1])
            return actor(last).argmax().item(), critic(last).item() if has_critic else None

        return predict

    return train


def traces(errors, ended, decay, mistake):
    advantages, episode = [], []
    for step, (error, is_last) in enumerate(zip(errors, ended, strict=True), 1):
        episode.append(error)
        if is_last or step == len(errors):
            sums = [0.0]
            for each in episode if mistake == "forwards" else reversed(episode):
                sums.append(each + decay * sums[-1])
            advantages += sums[1:] if mistake in ("forwards", "unreversed") else sums[:0:-1]
            episode = []
    return advantages


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "has_critic", "code"),
    [
        (None, True, None),
        (None, False, None),
        ("forwards", True, "probe-hindsight"),
        ("forwards", False, "probe-credit"),
        ("unreversed", False, "probe-credit"),
        ("max", True, "probe-update"),
    ],
)
def test_the_mistake_is_named(mistake, has_critic, code):
    findings = check_algorithm(ppo(mistake, has_critic=has_critic)).findings
    assert [finding.code for finding in findings[:1]] == ([code] if code else [])


@pytest.mark.slow
@pytest.mark.parametrize("probe", ["pairing", "update"])
def test_shuffled_advantages_fail(probe):
    assert check_algorithm(ppo("shuffled", has_critic=True), probes=[probe]).findings
