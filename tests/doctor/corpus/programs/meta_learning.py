"""MAML through a functional call, then a natural-gradient step set from a flat vector."""

import torch
import torch.nn.functional as F
from torch import nn

model = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.Adam(model.parameters())
for _ in range(3):
    opt.zero_grad()
    for _ in range(2):
        x, named = torch.randn(8, 1), dict(model.named_parameters())
        slopes = torch.autograd.grad(F.mse_loss(model(x), x.sin()), list(named.values()), create_graph=True)
        fast = {name: p - 0.1 * g for (name, p), g in zip(named.items(), slopes, strict=True)}
        F.mse_loss(torch.func.functional_call(model, fast, x), x.sin()).backward()
    opt.step()
flat = nn.utils.parameters_to_vector(model.parameters()).detach()
slope = nn.utils.parameters_to_vector(torch.autograd.grad(model(x).mean(), list(model.parameters())))
nn.utils.vector_to_parameters(flat - slope, model.parameters())
