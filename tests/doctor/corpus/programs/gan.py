"""A Wasserstein GAN with a gradient penalty, batch norm and an averaged generator."""

import torch
from torch import nn


def initialise(module):
    if isinstance(module, nn.Linear):
        module.weight.data.normal_(0.0, 0.2)
        module.bias.data.fill_(0)


G = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2)).apply(initialise)
D = nn.Sequential(nn.Linear(2, 16), nn.LeakyReLU(0.2), nn.Dropout(0.1), nn.Linear(16, 1)).apply(initialise)
averaged = torch.optim.swa_utils.AveragedModel(G)
g_opt, d_opt = torch.optim.Adam(G.parameters(), 1e-3), torch.optim.Adam(D.parameters(), 1e-3)
for _ in range(5):
    real, fake = torch.randn(16, 2) + 3, G(torch.randn(16, 4))
    D.zero_grad()
    (-D(real).mean()).backward()
    D(fake.detach()).mean().backward()
    between = torch.lerp(real, fake.detach(), torch.rand(16, 1)).requires_grad_(True)
    (slope,) = torch.autograd.grad(D(between).sum(), between, create_graph=True)
    (10 * (slope.norm(2, dim=1) - 1) ** 2).mean().backward()
    d_opt.step()
    G.zero_grad()
    g_loss = -D(fake).mean()
    g_loss.backward()
    g_opt.step()
    averaged.update_parameters(G)
