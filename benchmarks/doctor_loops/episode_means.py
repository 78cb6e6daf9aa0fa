"""REINFORCE that standardises each episode on its own, plays greedily in between, and sees its last action."""

import sys

import gymnasium as gym
import torch
import torch.distributions as D
from parts import descend, mlp, standardised, tensor

FAULTS = {
    "appended": "time-reversed",
    "no minus": "wrong-sign",
    "exponential": "missing-log",
    "greedy scored": "wrong-action",
}
fault = sys.argv[-1]

env, judge, actor = gym.make("CartPole-v1"), gym.make("CartPole-v1"), mlp(5, 2)
optimizer = torch.optim.Adam(actor.parameters(), 3e-3)
env.reset(seed=0)
judge.reset(seed=1)
for _ in range(3):
    losses = []
    for _ in range(3):
        obs, action, scores, gains, done = env.reset()[0], 0, [], [], False
        while not done:
            log_p = actor(tensor([*obs, action])).log_softmax(0)
            action = D.Categorical(logits=log_p).sample().item()
            scores.append(log_p[log_p.argmax() if fault == "greedy scored" else action])
            obs, _, done, _, _ = env.step(action)
        total = 0.0
        for _ in scores:
            total = 1 + 0.98 * total
            gains.insert(len(gains) if fault == "appended" else 0, total)
        terms = torch.stack(scores).exp() if fault == "exponential" else torch.stack(scores)
        losses.append((terms * standardised(tensor(gains))).mean() * (1 if fault == "no minus" else -1))
    descend(optimizer, torch.stack(losses).mean())
    obs, action, done = judge.reset()[0], 0, False
    while not done:
        with torch.no_grad():
            action = actor(tensor([*obs, action])).argmax().item()
        obs, _, done, _, _ = judge.step(action)
