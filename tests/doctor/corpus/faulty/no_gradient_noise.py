"""The draw is written out as mean plus noise."""

import torch
from torch.distributions import Normal

mean = torch.zeros(2, requires_grad=True)
optimizer = torch.optim.SGD([mean], 0.1)
for _ in range(3):
    action = mean + 0.3 * torch.randn(16, 2)
    score = Normal(mean, 0.3).log_prob(action).sum(1)  # fault: no-gradient
    optimizer.zero_grad()
    (-score * torch.randn(16)).mean().backward()
    optimizer.step()
