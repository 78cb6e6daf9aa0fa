"""REINFORCE with a recurrent cell that is written by hand, one update for each three episodes."""

import sys
from itertools import accumulate

import gymnasium as gym
import numpy as np
import torch
import torch.distributions as D
from parts import descend, standardised, tensor
from torch import nn

FAULTS = {"state kept": "state-survives-reset", "not reversed": "time-reversed", "shared returns": "credit-leak"}
fault = sys.argv[-1]

env, cell, head = gym.make("CartPole-v1"), nn.Linear(2 + 12, 12), nn.Linear(12, 2)
optimizer, h = torch.optim.Adam([*cell.parameters(), *head.parameters()], 1e-3), torch.zeros(12)
env.reset(seed=0)
for _ in range(3):
    scores, returns, total = [], [], 0.0
    for _ in range(3):
        obs, rewards, done, h = env.reset()[0], [], False, h.detach() if fault == "state kept" else torch.zeros(12)
        while not done:
            h = torch.tanh(cell(torch.cat([tensor(obs[::2]), h])))
            dist = D.Categorical(logits=head(h))
            action = dist.sample()
            obs, reward, done, _, _ = env.step(action.item())
            scores.append(dist.log_prob(action))
            rewards.append(reward)
        returns.append(rewards)
    if fault == "shared returns":
        returns = [[reward for rewards in returns for reward in rewards]]
    gains = [
        [*accumulate(rewards[::-1], lambda total, reward: reward + 0.95 * total)][
            :: 1 if fault == "not reversed" else -1
        ]
        for rewards in returns
    ]
    descend(optimizer, -torch.stack(scores) @ standardised(tensor(np.concatenate(gains))))
