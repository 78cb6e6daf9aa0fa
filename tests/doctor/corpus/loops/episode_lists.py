"""REINFORCE with no critic, on the graph that acting built, with returns standardised in each episode."""

import gymnasium as gym
import torch
from torch import nn

env = gym.make("CartPole-v1")
policy = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
optimizer = torch.optim.Adam(policy.parameters(), 1e-3)
state = env.reset(seed=0)[0]
for _ in range(5):
    scores, rewards, done = [], [], False
    while not done:
        probabilities = policy(torch.from_numpy(state)).softmax(-1)
        action = torch.multinomial(probabilities, 1).item()
        scores.append(probabilities[action].log())
        state, reward, terminated, truncated, _ = env.step(action)
        rewards.append(reward)
        done = terminated or truncated
    state = env.reset()[0]
    gains, gain = [], 0.0
    for reward in reversed(rewards):
        gain = reward + 0.97 * gain
        gains.insert(0, gain)
    gains = torch.tensor(gains)
    gains = (gains - gains.mean()) / (gains.std() + 1e-8)
    loss = sum(-score * gain for score, gain in zip(scores, gains, strict=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
