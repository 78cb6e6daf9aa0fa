"""A state is carried from one update to the next. Its gradients wreck the weights, but it overflows without them."""

import torch
from torch import nn

see, speak, choose = (nn.Linear(24, 24) for _ in range(3))
nn.init.normal_(speak.weight)
optimizer = torch.optim.SGD([*see.parameters(), *speak.parameters(), *choose.parameters()], 1e-6)
hidden = torch.zeros(4, 24)
for _ in range(60):
    said = speak(hidden.detach())
    hidden = (see(torch.randn(4, 24)) + said.sum(0) - said).relu()  # fault: non-finite
    optimizer.zero_grad()
    choose(hidden).square().sum().backward()
    optimizer.step()
