"""Only the entropy bonus still reaches the policy."""

import torch
from torch import nn
from torch.distributions import Categorical

policy = nn.Linear(4, 3)
optimizer = torch.optim.Adam(policy.parameters())
for _ in range(3):
    choice = Categorical(logits=policy(torch.randn(8, 4)))
    score = choice.log_prob(choice.sample()).detach()  # fault: detached-graph
    loss = -(score * torch.randn(8)).mean() - 0.01 * choice.entropy().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
