"""Groups of episodes from one start, each against the mean of the others, with a clip and a pull to a reference."""

import copy
import sys

import gymnasium as gym
import torch
import torch.distributions as D
from parts import clipped, columns, descend, mlp, tensor

FAULTS = {"baseline first": "wrong-sign", "clip alone": "broken-clip", "own baseline": "zero-advantage"}
fault = sys.argv[-1]

env, actor = gym.make("CartPole-v1"), mlp(4, 2)
reference, optimizer = copy.deepcopy(actor).requires_grad_(False), torch.optim.Adam(actor.parameters(), 3e-3)
for update in range(3):
    rows, totals = [], []
    for member in range(6):
        obs, done = env.reset(seed=update)[0], False
        totals.append(0.0)
        while not done:
            with torch.no_grad():
                dist = D.Categorical(logits=actor(tensor(obs)))
                action = dist.sample()
            rows.append((obs, action.item(), dist.log_prob(action).item(), member))
            obs, reward, done, _, _ = env.step(action.item())
            totals[-1] += reward
    (x, action, old, member), totals = columns(rows), tensor(totals)
    baseline = totals.clone() if fault == "own baseline" else (totals.sum() - totals) / 5
    advantage = (baseline - totals if fault == "baseline first" else totals - baseline)[member.long()]
    for _ in range(3):
        new = D.Categorical(logits=actor(x)).log_prob(action)
        gap, ratio = D.Categorical(logits=reference(x)).log_prob(action) - new, (new - old).exp()
        loss = -(ratio.clamp(0.8, 1.2) * advantage).mean() if fault == "clip alone" else clipped(ratio, advantage)
        descend(optimizer, loss + 0.04 * (gap.exp() - gap - 1).mean())
