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
    for episode in range(100):
        observation, scores, done = env.reset(seed=episode)[0], [], False
        while not done:
            choice = Categorical(logits=policy(torch.from_numpy(observation)))
            action = choice.sample()
            scores.append(choice.log_prob(action))
            observation, _, done, _, _ = env.step(action.item())
        descend(optimizer, -(torch.stack(scores) * torch.arange(len(scores), 0, -1)).mean())


def ppo():
    """Four envs, GAE in torch and shuffled minibatches, so that every check of the env is made."""
    envs, actor, critic = gym.make_vec("CartPole-v1", 4, vectorization_mode="sync"), mlp(2), mlp(1)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 3e-4)
    now = torch.tensor(envs.reset(seed=0)[0])
    for _ in range(16):
        steps, advantages, trace = [], torch.zeros(128, 4), 0
        with torch.no_grad():
            for _ in range(128):
                choice = Categorical(logits=actor(now))
                action = choice.sample()
                after, reward, ended = map(torch.tensor, envs.step(action.numpy())[:3])
                steps.append((now, action, choice.log_prob(action), critic(now)[:, 0], reward.float(), ~ended))
                now = after
            seen, action, old, value, reward, alive = map(torch.stack, zip(*steps, strict=True))
            following = torch.cat([value[1:], critic(now).T])
            for t in reversed(range(128)):
                advantages[t] = trace = reward[t] - value[t] + 0.99 * alive[t] * (following[t] + 0.95 * trace)
        batch = [part.flatten(0, 1) for part in (seen, action, old, advantages, advantages + value)]
        for rows in (rows for _ in range(4) for rows in torch.randperm(512).split(128)):
            seen, action, old, advantage, target = (part[rows] for part in batch)
            ratio = (Categorical(logits=actor(seen)).log_prob(action) - old).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            descend(optimizer, ((critic(seen)[:, 0] - target).square() - gain).mean())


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
    "PPO on CartPole, 4 envs": ppo,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, loop in LOOPS.items():
        runs = [(seconds(loop, nullcontext), seconds(loop, watch)) for _ in range(3)]
        plain, watched = map(min, zip(*runs, strict=True))
        print(f"{name:<34}{plain:6.2f} s plain {watched:6.2f} s watched {watched / plain:5.2f}x")
