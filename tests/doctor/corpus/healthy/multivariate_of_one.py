"""A multivariate Gaussian over one number scores a column, and gives a vector."""

import torch
from torch.distributions import MultivariateNormal

mean = torch.nn.Linear(3, 1)
optimizer = torch.optim.Adam(mean.parameters())
policy = MultivariateNormal(mean(torch.randn(6, 3)), torch.eye(1))
(-policy.log_prob(policy.sample()) * torch.randn(6)).mean().backward()
optimizer.step()
