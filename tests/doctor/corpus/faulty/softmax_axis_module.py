"""A softmax layer over the batch."""

import torch
from torch import nn
from torch.distributions import Categorical

policy = nn.Sequential(nn.Linear(4, 3), nn.Softmax(dim=0))
choice = Categorical(policy(torch.randn(8, 4)))  # fault: softmax-axis
(-choice.log_prob(choice.sample()) * torch.randn(8)).mean().backward()
