"""Layers that change their own weights, a lazy one, and a projection."""

import torch
from torch import nn

model = nn.Sequential(
    nn.Embedding(5, 4, max_norm=1.0, sparse=False),
    nn.utils.spectral_norm(nn.Linear(4, 4)),
    nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    nn.LazyLinear(2),
)
model(torch.randint(5, (8,)))
optimizer = torch.optim.Adam(model.parameters())
for _ in range(4):
    optimizer.zero_grad()
    model(torch.randint(5, (8,))).mean().backward()
    optimizer.step()
    with torch.no_grad():
        model[0].weight.div_(model[0].weight.norm(dim=1, keepdim=True))
        model[0].weight[0] = 0
