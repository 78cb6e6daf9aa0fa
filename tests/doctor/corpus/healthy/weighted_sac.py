"""A squashed reparameterised policy with a weight on each sample."""

import torch
from torch import nn
from torch.distributions import Normal, TanhTransform, TransformedDistribution

actor = nn.Linear(4, 2)
critic = nn.Linear(6, 1)
optimizer = torch.optim.Adam(actor.parameters())
critic_optimizer = torch.optim.Adam(critic.parameters())
for _ in range(4):
    states = torch.randn(8, 4)
    critic_optimizer.zero_grad()
    critic(torch.randn(8, 6)).pow(2).mean().backward()
    critic_optimizer.step()
    dist = TransformedDistribution(Normal(actor(states), 1.0), [TanhTransform(cache_size=1)])
    a = dist.rsample()
    loss = (torch.rand(8) * (0.2 * dist.log_prob(a).sum(-1) - critic(torch.cat([states, a], 1))[:, 0])).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
