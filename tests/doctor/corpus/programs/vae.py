"""A variational autoencoder with a sampled KL term whose weight is annealed."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Bernoulli, Normal

encoder = nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 6))
decoder = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 12))
opt = torch.optim.Adam([{"params": encoder.parameters()}, {"params": decoder.parameters(), "lr": 1e-2}])
for step in range(5):
    x = torch.bernoulli(torch.full((16, 12), 0.3))
    mu, log_var = encoder(x).split(3, 1)
    posterior = Normal(mu, (0.5 * log_var).exp())
    z = posterior.rsample()
    kl = (posterior.log_prob(z) - Normal(0.0, 1.0).log_prob(z)).sum(1)
    reconstruction = F.binary_cross_entropy_with_logits(decoder(z), x, reduction="none").sum(1)
    loss = (reconstruction + min(1.0, 0.2 * (step + 1)) * kl).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    with torch.no_grad():
        Bernoulli(logits=decoder(torch.randn(4, 3))).sample()
