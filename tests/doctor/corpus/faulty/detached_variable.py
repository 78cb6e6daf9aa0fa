"""The loss is wrapped to silence an error."""

import torch
from torch import nn
from torch.autograd import Variable

model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    loss = model(torch.randn(8, 4)).square().mean()
    loss = Variable(loss, requires_grad=True)  # fault: detached-graph
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
