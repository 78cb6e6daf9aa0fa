"""PPO whose policy attends over its last four observations, with a shaped reward."""

import sys

import gymnasium as gym
import torch
import torch.distributions as D
import torch.nn.functional as F
from parts import columns, descend, standardised, tensor, traced
from torch import nn

FAULTS = {"max for min": "broken-clip", "trace runs on": "credit-leak", "negated": "wrong-sign"}
fault = sys.argv[-1]

env, embed, block = (
    gym.make("CartPole-v1"),
    nn.Linear(4, 8),
    nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True),
)
actor, critic = nn.Linear(8, 2), nn.Linear(8, 1)
optimizer, window = (
    torch.optim.Adam([weight for part in (embed, block, actor, critic) for weight in part.parameters()], 1e-3),
    [env.reset(seed=0)[0]] * 4,
)


def forward(x):
    last = block(embed(x))[:, -1]
    return D.Categorical(logits=actor(last)), critic(last)[:, 0]


for _ in range(2):
    rows = []
    with torch.no_grad():
        for _ in range(80):
            dist, value = forward(tensor([window]))
            action = dist.sample()
            obs, reward, done, _, _ = env.step(action.item())
            rows.append((window, action.item(), dist.log_prob(action).item(), value.item(), reward - 5 * done, done))
            window = [env.reset()[0]] * 4 if done else [*window[1:], obs]
        x, action, old, value, reward, done = columns(rows)
        following = torch.cat([value[1:], forward(tensor([window]))[1]])
        advantage = traced(
            reward + 0.99 * following * (1 - done) - value, 0.99 * 0.95 * (1 - done * (fault != "trace runs on"))
        )
    for _ in range(3):
        dist, new_value = forward(x)
        ratio, weight = (
            (dist.log_prob(action) - old).exp(),
            standardised(-advantage if fault == "negated" else advantage),
        )
        terms = torch.stack([ratio * weight, ratio.clamp(0.8, 1.2) * weight])
        gain = terms.max(0).values if fault == "max for min" else terms.min(0).values
        descend(optimizer, F.mse_loss(new_value, advantage + value) - gain.mean())
