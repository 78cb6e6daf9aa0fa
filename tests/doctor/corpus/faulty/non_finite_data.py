"""An observation is NaN."""

import torch
from torch import nn
from torch.distributions import Categorical

observation = torch.tensor([0.5, float("nan"), 1.0])  # fault: non-finite
Categorical(logits=nn.Linear(3, 2)(observation))
