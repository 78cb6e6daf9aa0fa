"""Recurrent PPO that keeps each step's state, with envs along the first axis."""

import sys

import gymnasium as gym
import torch
import torch.distributions as D
import torch.nn.functional as F
from parts import clipped, descend, standardised, tensor, traced
from torch import nn

FAULTS = {"state kept": "state-survives-reset", "env axis": "credit-leak", "critic times zero": "zero-gradient"}
fault = sys.argv[-1]

envs = gym.vector.SyncVectorEnv([lambda: gym.make("CartPole-v1")] * 5, autoreset_mode="SameStep")
net = nn.ModuleDict({"gru": nn.GRU(4, 16, batch_first=True), "pi": nn.Linear(16, 2), "v": nn.Linear(16, 1)})
optimizer, obs, h = torch.optim.Adam(net.parameters(), 1e-3), envs.reset(seed=0)[0], torch.zeros(1, 5, 16)


def forward(x, h):
    y, h = net["gru"](x[:, None], h)
    return D.Categorical(logits=net["pi"](y[:, 0])), net["v"](y[:, 0])[:, 0], h


for _ in range(3):
    rows = []
    with torch.no_grad():
        for _ in range(32):
            x = tensor(obs)
            dist, value, after = forward(x, h)
            action = dist.sample()
            obs, reward, done, _, _ = envs.step(action.numpy())
            rows.append((x, h[0], action, dist.log_prob(action), value, tensor(reward), tensor(done)))
            h = after.clone()
            if fault != "state kept":
                h[:, done] = 0
        x, states, action, old, value, reward, done = (torch.stack(part, 1) for part in zip(*rows, strict=True))
        following = torch.cat([value[:, 1:], forward(tensor(obs), h)[1][:, None]], 1)
        delta, decay = reward + 0.99 * following * (1 - done) - value, 0.99 * 0.92 * (1 - done)
        advantage = traced(delta, decay) if fault == "env axis" else traced(delta.T, decay.T).T
    for _ in range(2):
        dist, new_value, _ = forward(x.flatten(0, 1), states.flatten(0, 1)[None])
        ratio = (dist.log_prob(action.flatten()) - old.flatten()).exp()
        value_loss = F.mse_loss(new_value, (advantage + value).flatten())
        descend(
            optimizer,
            clipped(ratio, standardised(advantage.flatten()))
            + (0.0 if fault == "critic times zero" else 0.5) * value_loss,
        )
