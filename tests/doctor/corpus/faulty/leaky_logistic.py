"""A logistic policy with its log-probability written out."""

import torch
from torch import nn

actor, critic = nn.Linear(4, 1), nn.Linear(4, 1)
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()])
states = torch.randn(6, 4)
p = torch.sigmoid(actor(states))
action = torch.bernoulli(p).detach()
score = action * torch.log(p) + (1 - action) * torch.log(1 - p)
loss = -(score * (action - critic(states))).mean()  # fault: leaky-target
loss.backward()
optimizer.step()
