"""The likelihood of masked data is lowered on purpose."""

import torch
import torch.nn.functional as F
from torch import nn

model = nn.Linear(4, 3)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(3):
    labels = torch.randint(3, (8,))
    surprise = F.cross_entropy(model(torch.randn(8, 4)), labels, reduction="none")
    optimizer.zero_grad()
    (-(surprise * (labels != 0)).mean()).backward()
    optimizer.step()
