"""The advantage is not detached."""

import torch
from torch import nn
from torch.distributions import Categorical

actor, critic = nn.Linear(4, 2), nn.Linear(4, 1)
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()])
for _ in range(3):
    observations = torch.randn(8, 4)
    choice = Categorical(logits=actor(observations))
    advantage = torch.randn(8) - critic(observations).squeeze(-1)
    loss = -(choice.log_prob(choice.sample()) * advantage).mean()  # fault: leaky-target
    optimizer.zero_grad()
    (loss + advantage.square().mean()).backward()
    optimizer.step()
