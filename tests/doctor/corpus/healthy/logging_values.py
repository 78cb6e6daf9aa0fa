"""Values leave the graph only to be logged, and some statistics are NaN."""

import torch
from torch import nn
from torch.distributions import Categorical

policy = nn.Linear(4, 3)
optimizer = torch.optim.Adam(policy.parameters())
log, best = [], torch.tensor(-torch.inf)
for _ in range(3):
    choice = Categorical(logits=policy(torch.randn(8, 4)))
    score, reward = choice.log_prob(choice.sample()), torch.rand(8)
    loss = -(score * reward).mean()
    best = torch.maximum(best, reward.max())
    log += [loss.item(), score.detach().numpy(), score.data.mean(), reward[:1].std().item(), float(best)]
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
