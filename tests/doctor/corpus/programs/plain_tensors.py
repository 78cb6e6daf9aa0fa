"""A Gaussian policy written with bare tensors, its own log-density and its own momentum."""

import torch

w1 = (0.3 * torch.randn(3, 8)).requires_grad_()
w2 = torch.randn(8, 1, requires_grad=True)
log_std = torch.zeros(1, requires_grad=True)
weights = [w1, w2, log_std]
velocity = [torch.zeros_like(w) for w in weights]
for _ in range(5):
    state = torch.randn(16, 3)
    mean = (torch.tanh(state @ w1) @ w2).squeeze(1)
    action = (mean + log_std.exp() * torch.randn(16)).detach()
    reward = -((action - state[:, 0]) ** 2)
    logp = -0.5 * ((action - mean) / log_std.exp()) ** 2 - log_std
    loss = -(logp * (reward - reward.mean())).mean()
    loss.backward()
    with torch.no_grad():
        for w, v in zip(weights, velocity, strict=True):
            v.mul_(0.9).add_(w.grad)
            w.sub_(0.01 * v)
            w.grad = None
