"""A batch of categorical distributions scores a column of actions."""

import torch
from torch import nn
from torch.distributions import Categorical

choice = Categorical(logits=nn.Linear(4, 2)(torch.randn(8, 4)))
actions = choice.sample().unsqueeze(1)
score = choice.log_prob(actions)  # fault: broadcast
(-score * torch.randn(8, 1)).mean().backward()
