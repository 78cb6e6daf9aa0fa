"""There is no loss, and the printed result is -inf."""

import torch
from torch import nn

model = nn.Linear(4, 2)
p = torch.relu(model(torch.randn(8, 4)))
logs = p.log()  # fault: non-finite
print(logs.mean())
