"""A PettingZoo team with one policy, the team's reward and a critic that sees all of its observations."""

import numpy as np
import torch
from mpe2 import simple_reference_v3
from torch import nn
from torch.distributions import Categorical

env = simple_reference_v3.parallel_env(max_cycles=10)
actor, critic = nn.Linear(21, 50), nn.Linear(42, 1)
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 1e-3)
for update in range(2):
    steps = []
    for episode in range(3):
        observations = env.reset(seed=3 * update + episode)[0]
        while env.agents:
            names = list(env.agents)
            x = torch.tensor(np.stack([observations[name] for name in names]))
            action, value = Categorical(logits=actor(x)).sample(), critic(x.flatten()).item()
            observations, rewards, *_ = env.step(dict(zip(names, action.tolist(), strict=True)))
            following = critic(torch.tensor(np.concatenate([observations[name] for name in names]))).item()
            steps.append((x, action, sum(rewards.values()), value, following, bool(env.agents)))
    advantages, trace = [], 0.0
    for _, _, reward, value, following, goes_on in reversed(steps):
        trace = reward + 0.95 * following - value + 0.95 * 0.9 * goes_on * trace
        advantages.insert(0, trace)
    x, action = (torch.stack([step[part] for step in steps]) for part in (0, 1))
    advantage, values = torch.tensor(advantages).float(), torch.tensor([step[3] for step in steps])
    loss = -(Categorical(logits=actor(x)).log_prob(action) * advantage[:, None]).mean()
    optimizer.zero_grad()
    (loss + (critic(x.flatten(1))[:, 0] - (advantage + values)).square().mean()).backward()
    optimizer.step()
