"""A column of action values against a vector of targets."""

import torch
import torch.nn.functional as F
from torch import nn

values = nn.Linear(4, 3)(torch.randn(8, 4)).gather(1, torch.randint(3, (8, 1)))
F.smooth_l1_loss(values, torch.randn(8)).backward()  # fault: broadcast
