"""Hand-written ascent, with no optimizer."""

import torch
from torch.distributions import Categorical

logits = torch.zeros(3, requires_grad=True)
for _ in range(4):
    choice = Categorical(logits=logits)
    (choice.log_prob(choice.sample((8,))) * torch.rand(8)).mean().backward()
    logits.data += 0.5 * logits.grad
    logits.grad.zero_()
