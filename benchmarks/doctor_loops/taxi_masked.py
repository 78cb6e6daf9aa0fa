"""A2C on Taxi with one-hot states, legal actions only, and lambda-returns in their own recursion."""

import sys

import gymnasium as gym
import torch
import torch.distributions as D
import torch.nn.functional as F
from parts import columns, descend, mlp, tensor

FAULTS = {"truncation ends": "truncation-as-end", "advantage as target": "value-target", "random acts": "wrong-action"}
fault = sys.argv[-1]

env = gym.make(next(name for name in gym.registry if name.startswith("Taxi")), max_episode_steps=30)
actor, critic = mlp(500, 6), mlp(500, 1)
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 1e-3)
state, info = env.reset(seed=0)


def encode(state):
    return F.one_hot(torch.as_tensor(state).long(), 500).float()


for _ in range(3):
    rows = []
    for _ in range(80):
        legal = info["action_mask"]
        action = D.Categorical(logits=actor(encode(state)).masked_fill(tensor(legal) == 0, -1e8)).sample().item()
        after, reward, terminated, truncated, info = env.step(
            env.action_space.sample(legal) if fault == "random acts" else action
        )
        rows.append(
            (
                state,
                legal,
                action,
                reward,
                after,
                terminated or (truncated and fault == "truncation ends"),
                terminated or truncated,
            )
        )
        state, info = env.reset() if terminated or truncated else (after, info)
    x, legal, action, reward, after, stops, ends = columns(rows)
    value, following = critic(encode(x))[:, 0], critic(encode(after))[:, 0].detach() * (1 - stops)
    returns = reward + 0.95 * following
    for t in reversed(range(79)):
        if not ends[t]:
            returns[t] = reward[t] + 0.95 * (0.3 * following[t] + 0.7 * returns[t + 1])
    advantage = returns - value.detach()
    scores = D.Categorical(logits=actor(encode(x)).masked_fill(legal == 0, -1e8)).log_prob(action)
    descend(
        optimizer,
        F.mse_loss(value, advantage if fault == "advantage as target" else returns) - (scores * advantage).mean(),
    )
