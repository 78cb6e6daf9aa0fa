"""The entropy of a saturated softmax."""

import torch
from torch import nn

probabilities = (1000 * nn.Linear(4, 3)(torch.randn(8, 4))).softmax(-1)
logs = probabilities.log()  # fault: non-finite
(probabilities * logs).sum().backward()
