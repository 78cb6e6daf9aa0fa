"""One layer gives logits and value, and the loss is summed step by step."""

import torch
from torch import nn

network = nn.Linear(4, 3)
optimizer = torch.optim.Adam(network.parameters())
loss = 0
for reward in (1.0, -0.5, 2.0):
    output = network(torch.randn(4))
    score = output[:2].log_softmax(0)[1]
    loss = loss - score * (reward - output[2])  # fault: leaky-target
loss.backward()
optimizer.step()
