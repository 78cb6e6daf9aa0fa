"""A target network is part of the module whose parameters are optimised."""

import torch
from torch import nn

agent = nn.ModuleDict({"online": nn.Linear(4, 2), "target": nn.Linear(4, 2)})
optimizer = torch.optim.Adam(agent.parameters())
for _ in range(4):
    target = torch.rand(8) + 0.9 * agent["target"](torch.randn(8, 4)).max(1).values.detach()
    optimizer.zero_grad()
    (target - agent["online"](torch.randn(8, 4))[:, 0]).square().mean().backward()
    optimizer.step()
