"""An actor and a critic that are tables, on the slippery lake."""

import sys

import gymnasium as gym
import torch
import torch.distributions as D
from parts import columns, descend, traced
from torch import nn

FAULTS = {"state kept": "stale-observation", "forwards": "time-reversed", "greedy acts": "wrong-action"}
fault = sys.argv[-1]

env = gym.make("FrozenLake-v1")
logits, values = nn.Parameter(0.1 * torch.randn(16, 4)), nn.Parameter(0.1 * torch.randn(16))
optimizer = torch.optim.Adam([logits, values], 0.05)
env.reset(seed=0)
for _ in range(3):
    rows = []
    for _ in range(12):
        state, done = env.reset()[0], False
        while not done:
            action = D.Categorical(logits=logits[state]).sample().item()
            after, reward, terminated, truncated, _ = env.step(
                int(logits[state].argmax()) if fault == "greedy acts" else action
            )
            done = terminated or truncated
            rows.append((state, action, reward, done))
            state = state if fault == "state kept" else after
    state, action, reward, done = columns(rows)
    reward = reward - 0.01
    returns = (
        traced(reward.flip(0), 0.95 * (1 - done.roll(1)).flip(0)).flip(0)
        if fault == "forwards"
        else traced(reward, 0.95 * (1 - done))
    )
    advantage = returns - values[state.long()]
    descend(
        optimizer,
        (advantage**2 - D.Categorical(logits=logits[state.long()]).log_prob(action) * advantage.detach()).mean(),
    )
