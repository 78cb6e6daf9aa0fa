"""Cross-entropy takes its own softmax."""

import torch
from torch import nn

probabilities = nn.Linear(4, 3)(torch.randn(8, 4)).softmax(1)
nn.CrossEntropyLoss()(probabilities, torch.randint(3, (8,))).backward()  # fault: wrong-scale
