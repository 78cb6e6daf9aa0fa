"""The state is detached between updates."""

import torch
from torch import nn
from torch.autograd import Variable

lstm, head = nn.LSTM(3, 8, num_layers=2, batch_first=True), nn.Linear(8, 1)
optimizer = torch.optim.Adam([*lstm.parameters(), *head.parameters()])
state = (lstm.weight_hh_l0.data.new(2, 4, 8).zero_(), lstm.weight_hh_l0.new_zeros(2, 4, 8))
for _ in range(3):
    output, state = lstm(torch.randn(4, 5, 3), tuple(Variable(part.data) for part in state))
    optimizer.zero_grad()
    head(output).square().mean().backward()
    optimizer.step()
