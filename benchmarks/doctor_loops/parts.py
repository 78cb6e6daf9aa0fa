"""What the loops share. Each takes the name of the fault to plant, from its `FAULTS`, as its one argument."""

import numpy as np
import torch
from torch import nn


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 24), nn.Tanh(), nn.Linear(24, outputs))


def tensor(values):
    return torch.tensor(np.array(values), dtype=torch.float32)


def columns(rows):
    return [tensor(column) for column in zip(*rows, strict=True)]


def traced(terms, decay):
    """`sums[t] = terms[t] + decay[t] * sums[t + 1]`."""
    sums, total = torch.zeros_like(terms), 0
    for t in reversed(range(len(terms))):
        sums[t] = total = terms[t] + decay[t] * total
    return sums


def standardised(values):
    return (values - values.mean()) / (values.std() + 1e-8)


def clipped(ratio, advantage):
    return -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
