"""Independent REINFORCE with baselines for agents that take turns."""

import sys
from itertools import accumulate

import torch
import torch.distributions as D
from mpe2 import simple_push_v3
from parts import columns, descend, mlp, tensor
from torch import nn

FAULTS = {"not reversed": "time-reversed", "other draw": "wrong-action", "baseline minus return": "wrong-sign"}
fault = sys.argv[-1]

env = simple_push_v3.env(max_cycles=20)
env.reset(seed=0)
sizes = {name: env.observation_space(name).shape[0] for name in env.agents}
nets = {name: nn.ModuleList([mlp(size, 5), mlp(size, 1)]) for name, size in sizes.items()}
optimizers = {name: torch.optim.Adam(net.parameters(), 1e-3) for name, net in nets.items()}
for episode in range(3):
    env.reset(seed=episode)
    rows, rewards = {name: [] for name in nets}, {name: [] for name in nets}
    for name in env.agent_iter():
        obs, reward, terminated, truncated, _ = env.last()
        rewards[name].append(reward)
        if terminated or truncated:
            env.step(None)
            continue
        dist = D.Categorical(logits=nets[name][0](tensor(obs)))
        action = dist.sample().item()
        rows[name].append((obs, action))
        env.step(dist.sample().item() if fault == "other draw" else action)
    for name, (actor, critic) in nets.items():
        (x, action), gains = (
            columns(rows[name]),
            [*accumulate(rewards[name][:0:-1], lambda total, reward: reward + 0.9 * total)],
        )
        advantage = tensor(gains if fault == "not reversed" else gains[::-1]) - critic(x)[:, 0]
        weight = -advantage if fault == "baseline minus return" else advantage
        descend(
            optimizers[name],
            (advantage.square() - D.Categorical(logits=actor(x)).log_prob(action) * weight.detach()).mean(),
        )
