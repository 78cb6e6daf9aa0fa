"""How much slower a small MLP loop runs under `watch()`: CPU seconds on one thread, best of three.

Usage: python benchmarks/doctor_overhead.py
"""

import time
from contextlib import nullcontext

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import Categorical

from upswing.doctor import watch


def mlp(outputs):
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def regression(kind):
    model = mlp(1)
    optimizer = kind(model.parameters(), 1e-3)
    for _ in range(500):
        inputs = torch.randn(32, 4)
        descend(optimizer, nn.functional.mse_loss(model(inputs), inputs[:, :1]))


def batched_policy_gradient():
    policy = mlp(2)
    optimizer = torch.optim.Adam(policy.parameters())
    for _ in range(500):
        choice = Categorical(logits=policy(torch.randn(32, 4)))
        action = choice.sample()
        descend(optimizer, -(choice.log_prob(action) * (action - 0.5)).mean())


def reinforce():
    """One observation at a time: the most operations for the least arithmetic."""
    env, policy = gym.make("CartPole-v1"), mlp(2)
    optimizer = torch.optim.Adam(policy.parameters())
    for episode in range(50):
        observation, scores, done = env.reset(seed=episode)[0], [], False
        while not done:
            choice = Categorical(logits=policy(torch.from_numpy(observation)))
            action = choice.sample()
            scores.append(choice.log_prob(action))
            observation, _, done, _, _ = env.step(action.item())
        descend(optimizer, -(torch.stack(scores) * torch.arange(len(scores), 0, -1)).mean())


def seconds(loop, context):
    torch.manual_seed(0)
    start = time.process_time()
    with context():
        loop()
    return time.process_time() - start


LOOPS = {
    "regression, SGD, batch 32": lambda: regression(torch.optim.SGD),
    "regression, Adam, batch 32": lambda: regression(torch.optim.Adam),
    "policy gradient, Adam, batch 32": batched_policy_gradient,
    "REINFORCE on CartPole, batch 1": reinforce,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, loop in LOOPS.items():
        runs = [(seconds(loop, nullcontext), seconds(loop, watch)) for _ in range(3)]
        plain, watched = map(min, zip(*runs, strict=True))
        print(f"{name:<34}{plain:6.2f} s plain {watched:6.2f} s watched {watched / plain:5.2f}x")
