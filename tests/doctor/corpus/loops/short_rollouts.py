"""Recurrent A2C on a list of envs, which learns after every five steps from n-step returns."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn

envs = [gym.make("CartPole-v1") for _ in range(2)]
net = nn.ModuleDict({"cell": nn.GRUCell(4, 12), "pi": nn.Linear(12, 2), "v": nn.Linear(12, 1)})
optimizer = torch.optim.RMSprop(net.parameters(), 1e-4)
obs, hidden = np.stack([env.reset(seed=seed)[0] for seed, env in enumerate(envs)]), torch.zeros(2, 12)
for _ in range(14):
    steps, hidden = [], hidden.detach()
    for _ in range(5):
        hidden = net["cell"](torch.tensor(obs), hidden)
        log_p = net["pi"](hidden).log_softmax(-1)
        action, value = log_p.exp().multinomial(1), net["v"](hidden)[:, 0]
        results = [env.step(int(a)) for env, a in zip(envs, action, strict=True)]
        obs = np.stack([env.reset()[0] if out[2] else out[0] for env, out in zip(envs, results, strict=True)])
        reward, alive = (torch.tensor(x) for x in zip(*((out[1], 1.0 - out[2]) for out in results), strict=True))
        steps.append((log_p.gather(1, action)[:, 0], value, reward, alive, -(log_p.exp() * log_p).sum(1)))
        hidden = hidden * alive[:, None]
    gain, loss = net["v"](net["cell"](torch.tensor(obs), hidden))[:, 0].detach(), 0
    for score, value, reward, alive, entropy in reversed(steps):
        gain = reward + 0.9 * alive * gain
        advantage = gain - value
        loss += (advantage.pow(2) - score * advantage.detach() - 0.01 * entropy).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
