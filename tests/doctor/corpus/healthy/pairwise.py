"""Pairs are built on purpose."""

import torch
import torch.nn.functional as F
from torch import nn

scores = nn.Linear(4, 1)(torch.randn(8, 4))
others = nn.Linear(4, 1)(torch.randn(8, 4))[:, 0]
spread = (scores - scores[:, 0]).abs().mean()
ranking = F.softplus(scores - others).mean() + (1 - scores + others).clamp(min=0).mean()
kernel = (others[:, None] - torch.randn(8)).square().mean()
masked = (torch.rand(8, 8, 1) * nn.Linear(4, 8)(torch.randn(8, 8, 4))).mean()
(spread + ranking + kernel + masked).backward()
