"""REINFORCE on a batch of episodes that are padded to one length."""

import gymnasium as gym
import torch
from torch.distributions import Categorical
from torch.nn.utils.rnn import pad_sequence

env, actor = gym.make("CartPole-v1"), torch.nn.Linear(4, 2)
optimizer = torch.optim.Adam(actor.parameters(), 1e-2)
for update in range(2):
    episodes = []
    for episode in range(6):
        state, steps, done = env.reset(seed=6 * update + episode)[0], [], False
        while not done:
            x = torch.tensor(state)
            action = Categorical(logits=actor(x)).sample()
            state, reward, done, _, _ = env.step(action.item())
            steps.append((x, action, torch.tensor(reward)))
        episodes.append([torch.stack(part) for part in zip(*steps, strict=True)])
    x, action, reward = (pad_sequence(part, batch_first=True) for part in zip(*episodes, strict=True))
    gain, mask = reward.flip(1).cumsum(1).flip(1), reward > 0
    gain = gain - gain[mask].mean()
    optimizer.zero_grad()
    (-Categorical(logits=actor(x)).log_prob(action) * gain * mask).mean().backward()
    optimizer.step()
