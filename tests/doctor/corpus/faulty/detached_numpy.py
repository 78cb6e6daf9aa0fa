"""The loss is worked out in NumPy."""

import numpy as np
import torch
from torch import nn

policy = nn.Linear(4, 3)
probabilities = policy(torch.randn(8, 4)).softmax(-1)
values = probabilities.detach().numpy()  # fault: detached-graph
loss = -np.mean(np.log(values[:, 0]) * np.arange(8))
torch.tensor(loss).backward()
