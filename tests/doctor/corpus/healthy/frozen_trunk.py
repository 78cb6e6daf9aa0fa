"""One trunk is frozen by its flag, and one by no_grad."""

import torch
import torch.nn.functional as F
from torch import nn

model = nn.Sequential(nn.Linear(4, 8).requires_grad_(False), nn.Linear(8, 8), nn.Linear(8, 2))
optimizer = torch.optim.Adam(model.parameters())
for _ in range(3):
    with torch.no_grad():
        features = model[:2](torch.randn(8, 4))
    optimizer.zero_grad()
    F.cross_entropy(model[2](features), torch.randint(2, (8,))).backward()
    optimizer.step()
