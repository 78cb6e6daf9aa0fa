"""Unused entries of a codebook are reseeded from the encoder's outputs."""

import torch
import torch.nn.functional as F
from torch import nn

encoder, codebook = nn.Linear(5, 3), nn.Embedding(8, 3)
optimizer = torch.optim.Adam([*encoder.parameters(), *codebook.parameters()])
for _ in range(4):
    codes = encoder(torch.randn(8, 5))
    nearest = torch.cdist(codes, codebook.weight).argmin(1)
    optimizer.zero_grad()
    F.mse_loss(codes, codebook(nearest)).backward()
    optimizer.step()
    dead = torch.bincount(nearest, minlength=8) == 0
    codebook.weight.data[dead] = codes.detach()[dead]
