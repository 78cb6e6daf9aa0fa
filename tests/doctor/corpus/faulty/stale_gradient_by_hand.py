"""Hand-written descent never clears its gradient."""

import torch

weight = torch.randn(4, requires_grad=True)
for _ in range(4):
    (torch.randn(8, 4) @ weight).square().mean().backward()  # fault: stale-gradient
    with torch.no_grad():
        weight -= 0.01 * weight.grad
