"""Hand-written descent passes over the missing gradient."""

import torch
from torch import nn
from torch.distributions import Categorical

actor, critic = nn.Linear(4, 2), nn.Linear(4, 1)
for _ in range(3):
    states = torch.randn(8, 4)
    dist = Categorical(logits=actor(states))
    error = torch.rand(8) - critic(states)[:, 0]
    score = dist.log_prob(dist.sample()).detach()  # fault: detached-graph
    (error.pow(2).mean() - (score * error.detach()).mean()).backward()
    with torch.no_grad():
        for p in [*actor.parameters(), *critic.parameters()]:
            if p.grad is not None:
                p -= 0.1 * p.grad
                p.grad = None
