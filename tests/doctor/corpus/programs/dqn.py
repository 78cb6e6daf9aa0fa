"""Double DQN with a replay buffer and a softly updated target."""

import random
from collections import deque

import gymnasium as gym
import numpy as np
import torch
from torch import nn


def make():
    return nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))


env, online, target = gym.make("CartPole-v1"), make(), make()
target.load_state_dict(online.state_dict())
opt = torch.optim.AdamW(online.parameters(), lr=1e-3, amsgrad=True)
replay, state = deque(maxlen=100), env.reset(seed=0)[0]
for _ in range(30):
    with torch.no_grad():
        action = online(torch.tensor(state)).argmax().item() if random.random() > 0.5 else random.randrange(2)
    after, reward, done, _, _ = env.step(action)
    replay.append((state, action, reward, after, done))
    state = env.reset()[0] if done else after
    if len(replay) < 20:
        continue
    s, a, r, s2, d = (torch.tensor(np.array(x)) for x in zip(*random.sample(replay, 16), strict=True))
    q = online(s).gather(1, a.unsqueeze(1))
    with torch.no_grad():
        best = target(s2).gather(1, online(s2).argmax(1, keepdim=True)).squeeze(1)
    expected = r.float() + 0.99 * best * (~d)
    loss = nn.SmoothL1Loss()(q, expected.unsqueeze(1))
    opt.zero_grad()
    loss.backward()
    nn.utils.clip_grad_value_(online.parameters(), 100)
    opt.step()
    slow, fast = target.state_dict(), online.state_dict()
    target.load_state_dict({key: 0.995 * slow[key] + 0.005 * fast[key] for key in slow})
