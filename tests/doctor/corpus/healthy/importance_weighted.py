"""A reparameterised draw whose log-probability is weighted, as in IWAE."""

import torch
from torch import nn
from torch.distributions import Normal

encoder, decoder = nn.Linear(4, 2), nn.Linear(2, 4)
optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()])
for _ in range(4):
    x = torch.randn(8, 4)
    dist = Normal(encoder(x), 1.0)
    z = dist.rsample((5,))
    log_weight = (
        Normal(decoder(z), 1.0).log_prob(x).sum(-1) + Normal(0.0, 1.0).log_prob(z).sum(-1) - dist.log_prob(z).sum(-1)
    )
    w = log_weight.softmax(0).detach()
    optimizer.zero_grad()
    (-(w * log_weight).sum(0).mean()).backward()
    optimizer.step()
