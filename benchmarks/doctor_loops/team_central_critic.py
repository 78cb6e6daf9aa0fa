"""A team with one actor that is told each agent's id, and a critic of the env's state."""

import sys

import numpy as np
import torch
import torch.distributions as D
import torch.nn.functional as F
from mpe2 import simple_spread_v4
from parts import clipped, columns, descend, mlp, standardised, tensor, traced

FAULTS = {"no trace cut": "credit-leak", "agents transposed": "mispaired", "plus sign": "wrong-sign"}
fault = sys.argv[-1]

env = simple_spread_v4.parallel_env(N=3, max_cycles=12)
env.reset(seed=0)
names = env.possible_agents
actor, critic = mlp(env.observation_space(names[0]).shape[0] + 3, 5), mlp(env.state().size, 1)
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 1e-3)
for _ in range(2):
    rows = []
    for _ in range(4):
        obs, _ = env.reset()
        while env.agents:
            x, state = np.hstack([np.stack([obs[name] for name in names]), np.eye(3)]), env.state()
            with torch.no_grad():
                dist = D.Categorical(logits=actor(tensor(x)))
                action = dist.sample()
                value = critic(tensor(state)).item()
            obs, rewards, _, _, _ = env.step({name: int(a) for name, a in zip(names, action, strict=True)})
            rows.append(
                (
                    x,
                    state,
                    action.numpy(),
                    dist.log_prob(action).numpy(),
                    value,
                    np.mean([*rewards.values()]),
                    env.state(),
                    not env.agents,
                )
            )
    x, state, action, old, value, reward, after, ends = columns(rows)
    with torch.no_grad():
        advantage = traced(
            reward + 0.9 * critic(after)[:, 0] - value, 0.9 * 0.95 * (1 - ends * (fault != "no trace cut"))
        )
    weight = standardised(advantage.repeat(3) if fault == "agents transposed" else advantage.repeat_interleave(3))
    for _ in range(3):
        ratio = (D.Categorical(logits=actor(x.flatten(0, 1))).log_prob(action.flatten()) - old.flatten()).exp()
        descend(
            optimizer,
            clipped(ratio, -weight if fault == "plus sign" else weight)
            + F.mse_loss(critic(state)[:, 0], advantage + value),
        )
