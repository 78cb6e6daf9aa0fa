"""An actor that is weighted by a critic of action values, which learns by expected Sarsa."""

import sys

import gymnasium as gym
import torch
import torch.distributions as D
from parts import columns, descend, mlp, tensor

FAULTS = {"observation lags": "stale-observation", "entropy added": "entropy-sign"}
fault = sys.argv[-1]

env, actor, q = gym.make("Acrobot-v1", max_episode_steps=40), mlp(6, 3), mlp(6, 3)
optimizer = torch.optim.Adam([*actor.parameters(), *q.parameters()], 1e-3)
for episode in range(4):
    obs, rows, done = env.reset(seed=episode)[0], [], False
    shown = obs
    while not done:
        action = D.Categorical(logits=actor(tensor(shown))).sample().item()
        after, reward, terminated, truncated, _ = env.step(action)
        done = terminated or truncated
        rows.append((shown, action, reward, after, terminated))
        shown, obs = obs if fault == "observation lags" else after, after
    x, action, reward, after, stops = columns(rows)
    dist, values = D.Categorical(logits=actor(x)), q(x)
    chosen = values.gather(1, action.long()[:, None])[:, 0]
    with torch.no_grad():
        target, advantage = (
            reward + 0.99 * (1 - stops) * (actor(after).softmax(-1) * q(after)).sum(-1),
            chosen - (dist.probs * values).sum(-1),
        )
    descend(
        optimizer,
        (
            (chosen - target) ** 2
            - dist.log_prob(action) * advantage
            + (0.02 if fault == "entropy added" else -0.02) * dist.entropy()
        ).mean(),
    )
