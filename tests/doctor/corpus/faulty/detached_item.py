"""Log-probabilities are kept as floats, and the loss is made to require grad."""

import torch
from torch import nn
from torch.distributions import Categorical

policy = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
optimizer = torch.optim.Adam(policy.parameters())
for _ in range(3):
    kept = []
    for _ in range(6):
        choice = Categorical(logits=policy(torch.randn(4)))
        kept.append(choice.log_prob(choice.sample()).item())  # fault: detached-graph
    loss = -(torch.tensor(kept, requires_grad=True) * torch.randn(6)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
