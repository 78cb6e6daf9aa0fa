"""Weights are set before training, clipped and decayed during it, and restored after."""

import copy

import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
model(torch.zeros(1, 4))
model[1].weight.data.mul_(0.01)
nn.init.zeros_(model[1].bias)
saved = copy.deepcopy(model.state_dict())
optimizer = torch.optim.Adam(model.parameters())
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    for parameter in model.parameters():
        parameter.data.clamp_(-0.1, 0.1).mul_(0.999)
model.load_state_dict(saved)
model[0].reset_parameters()
