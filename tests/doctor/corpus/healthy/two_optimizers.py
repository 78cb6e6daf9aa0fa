"""One backward pass serves two optimizers over a shared trunk."""

import torch
from torch import nn
from torch.distributions import Categorical

trunk, actor, critic = nn.Linear(4, 8), nn.Linear(8, 2), nn.Linear(8, 1)
optimizers = [torch.optim.Adam([*trunk.parameters(), *head.parameters()]) for head in (actor, critic)]
for _ in range(4):
    features = trunk(torch.randn(8, 4)).tanh()
    choice, error = Categorical(logits=actor(features)), torch.rand(8) - critic(features)[:, 0]
    (error.square() - choice.log_prob(choice.sample()) * error.detach()).mean().backward()
    for optimizer in optimizers:
        optimizer.step()
    for optimizer in optimizers:
        optimizer.zero_grad(set_to_none=False)
