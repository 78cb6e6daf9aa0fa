"""The reward of the greedy action is the loss."""

import torch
from torch import nn

policy, payoff = nn.Linear(4, 3), torch.tensor([0.0, 1.0, 2.0])
action = policy(torch.randn(8, 4)).argmax(-1)  # fault: detached-graph
loss = -payoff[action].mean()
loss.backward()
