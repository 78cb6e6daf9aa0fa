"""The entropy of a masked policy multiplies 0 by -inf."""

import torch
from torch import nn

logits = nn.Linear(4, 3)(torch.randn(8, 4)).masked_fill(torch.tensor([True, False, False]), -torch.inf)
entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)  # fault: non-finite
entropy.mean().backward()
