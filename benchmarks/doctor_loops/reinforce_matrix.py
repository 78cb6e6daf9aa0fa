"""REINFORCE whose returns are a product with a triangular matrix, against a moving average."""

import random
import sys

import gymnasium as gym
import torch
from parts import descend, mlp, tensor

FAULTS = {"lower triangle": "time-reversed", "no minus": "wrong-sign", "probability": "missing-log"}
fault = sys.argv[-1]

env, actor = gym.make("Acrobot-v1", max_episode_steps=60), mlp(6, 3)
optimizer, baseline = torch.optim.SGD(actor.parameters(), 1e-3), -20.0
for episode in range(4):
    obs, chosen, rewards, done = env.reset(seed=episode)[0], [], [], False
    while not done:
        p = actor(tensor(obs)).softmax(-1)
        action = random.choices(range(3), p.tolist())[0]
        obs, reward, terminated, truncated, _ = env.step(action)
        chosen.append(p[action])
        rewards.append(reward)
        done = terminated or truncated
    time = torch.arange(len(rewards))
    powers = (0.95 ** (time[None] - time[:, None]).abs()).triu()
    returns = (powers.T if fault == "lower triangle" else powers) @ tensor(rewards)
    scores = torch.stack(chosen) if fault == "probability" else torch.stack(chosen).log()
    gain = (scores * (returns - baseline)).sum()
    baseline = 0.9 * baseline + 0.1 * returns.mean().item()
    descend(optimizer, gain if fault == "no minus" else -gain)
