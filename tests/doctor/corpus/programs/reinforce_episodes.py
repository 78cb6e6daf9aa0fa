"""REINFORCE an episode at a time, with dropout and log-probabilities saved on the model."""

import gymnasium as gym
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.drop, self.out = nn.Linear(4, 32), nn.Dropout(0.5), nn.Linear(32, 2)
        self.saved = []

    def forward(self, x):
        return F.softmax(self.out(F.relu(self.drop(self.hidden(x)))), dim=1)


env, policy = gym.make("CartPole-v1"), Policy()
opt = torch.optim.Adam(policy.parameters(), lr=1e-2)


def act(state):
    m = Categorical(policy(torch.from_numpy(state).float().unsqueeze(0)))
    action = m.sample()
    policy.saved.append(m.log_prob(action))
    return action.item()


def learn(rewards):
    gain, gains = 0, []
    for r in rewards[::-1]:
        gain = r + 0.99 * gain
        gains.insert(0, gain)
    gains = torch.tensor(gains)
    parts = [-lp * g for lp, g in zip(policy.saved, gains, strict=False)]
    opt.zero_grad()
    torch.cat(parts).sum().backward()
    opt.step()
    del policy.saved[:]


for episode in range(4):
    state, rewards, done = env.reset(seed=episode)[0], [], False
    while not done:
        state, reward, done, _, _ = env.step(act(state))
        rewards.append(reward)
    learn(rewards)
