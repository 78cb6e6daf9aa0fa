"""A2C with a shared trunk on an asynchronous-style vector env that resets on the next step, idle steps masked."""

import sys

import gymnasium as gym
import torch
import torch.distributions as D
from parts import descend
from torch import nn

FAULTS = {"no mask": "credit-leak", "plus entropy": "entropy-sign", "target is reward": "value-target"}
fault = sys.argv[-1]

envs = gym.make_vec("CartPole-v1", 6, vectorization_mode="sync")
trunk, head, value_head = nn.Sequential(nn.Linear(4, 32), nn.ELU()), nn.Linear(32, 2), nn.Linear(32, 1)
optimizer = torch.optim.RMSprop([*trunk.parameters(), *head.parameters(), *value_head.parameters()], 5e-4)
obs, _ = envs.reset(seed=3)
idle = torch.zeros(6)
for _ in range(8):
    rewards, values, log_probs, masks, valid, entropy = (torch.zeros(10, 6) for _ in range(6))
    for t in range(10):
        h = trunk(torch.Tensor(obs))
        dist = D.Categorical(logits=head(h))
        action = dist.sample()
        obs, reward, terminated, truncated, _ = envs.step(action.numpy())
        values[t], log_probs[t], entropy[t] = value_head(h).squeeze(), dist.log_prob(action), dist.entropy()
        rewards[t], masks[t], valid[t] = torch.tensor(reward), torch.tensor(~terminated), 1 - idle
        idle = torch.tensor(terminated | truncated).float()
    with torch.no_grad():
        running, returns = value_head(trunk(torch.Tensor(obs))).squeeze(), torch.zeros(10, 6)
        for t in range(9, -1, -1):
            running = rewards[t] + 0.97 * running * (1 if fault == "no mask" else masks[t])
            returns[t] = running
    target = rewards if fault == "target is reward" else returns
    loss = (
        -log_probs * (returns - values.detach())
        + 0.5 * (values - target) ** 2
        + (0.01 if fault == "plus entropy" else -0.01) * entropy
    )
    descend(optimizer, (loss * valid).sum() / valid.sum())
