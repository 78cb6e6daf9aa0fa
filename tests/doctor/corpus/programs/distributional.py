"""A categorical DQN with as many atoms as samples, and a fixed random network for curiosity."""

import torch
from torch import nn

net, fixed, predictor = nn.Linear(4, 2 * 8), nn.Linear(4, 5), nn.Linear(4, 5)
opt = torch.optim.Adam(nn.ModuleList([net, fixed, predictor]).parameters())
atoms = torch.linspace(0, 7, 8)
for _ in range(4):
    s, a, r, s2 = torch.randn(8, 4), torch.randint(2, (8,)), torch.rand(8, 1), torch.randn(8, 4)
    surprise = (predictor(s2) - fixed(s2).detach()).pow(2).mean(1, keepdim=True)
    with torch.no_grad():
        following = net(s2).view(8, 2, 8).softmax(2)
        best = following[torch.arange(8), (following * atoms).sum(2).argmax(1)]
        moved = (r + surprise + 0.9 * atoms).clamp(0, 7)
        target = torch.zeros(8, 8).scatter_add_(1, moved.round().long(), best)
    pmf = net(s).view(8, 2, 8).softmax(2)[torch.arange(8), a]
    loss = -(target * pmf.clamp(1e-5, 1 - 1e-5).log()).sum(-1).mean() + surprise.mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
