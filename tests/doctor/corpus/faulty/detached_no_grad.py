"""The log-probabilities come from acting, without gradients."""

import torch
from torch import nn
from torch.distributions import Categorical

policy, critic = nn.Linear(4, 3), nn.Linear(4, 1)
optimizer = torch.optim.Adam([*policy.parameters(), *critic.parameters()])
for _ in range(3):
    observations = torch.randn(8, 4)
    with torch.no_grad():  # fault: detached-graph
        choice = Categorical(logits=policy(observations))
        score = choice.log_prob(choice.sample())
    error = torch.rand(8) - critic(observations)[:, 0]
    optimizer.zero_grad()
    (error.square().mean() - (score * error.detach()).mean()).backward()
    optimizer.step()
