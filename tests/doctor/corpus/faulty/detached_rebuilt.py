"""A list of log-probabilities is rebuilt as a tensor, and the critic keeps backward working."""

import torch
from torch import nn
from torch.distributions import Categorical

trunk, actor, critic = nn.Linear(4, 8), nn.Linear(8, 2), nn.Linear(8, 1)
optimizer = torch.optim.Adam(nn.ModuleList([trunk, actor, critic]).parameters())
for _ in range(3):
    scores, values = [], []
    for _ in range(5):
        features = trunk(torch.randn(4)).tanh()
        choice = Categorical(logits=actor(features))
        scores.append(choice.log_prob(choice.sample()))
        values.append(critic(features))
    error = torch.rand(5) - torch.cat(values)
    score = torch.tensor(scores)  # fault: detached-graph
    loss = -(error.detach() * score).mean() + error.pow(2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
