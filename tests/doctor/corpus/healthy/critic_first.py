"""The critic trains alone at first."""

import torch
from torch import nn
from torch.distributions import Categorical

actor, critic = nn.Linear(4, 2), nn.Linear(4, 1)
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()])
for i in range(6):
    states = torch.randn(8, 4)
    dist = Categorical(logits=actor(states))
    act = dist.sample()
    error = act.float() - critic(states)[:, 0]
    loss = error.pow(2).mean()
    if i > 3:
        loss = loss - (dist.log_prob(act) * error.detach()).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
