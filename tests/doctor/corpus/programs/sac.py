"""Soft actor-critic with twin critics and a learnt temperature."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 16), nn.ReLU(), nn.Linear(16, outputs))


actor, q1, q2 = mlp(3, 2), mlp(4, 1), mlp(4, 1)
t1, t2 = copy.deepcopy(q1), copy.deepcopy(q2)
log_alpha = torch.zeros(1, requires_grad=True)
q_opt = torch.optim.Adam([*q1.parameters(), *q2.parameters()], 1e-3)
pi_opt, alpha_opt = torch.optim.Adam(actor.parameters(), 1e-3), torch.optim.Adam([log_alpha], 1e-3)


def draw(state):
    mean, log_std = actor(state).chunk(2, dim=-1)
    normal = Normal(mean, log_std.clamp(-5, 2).exp())
    raw = normal.rsample()
    action = torch.tanh(raw)
    logp = normal.log_prob(raw)
    logp -= torch.log(1 - action.pow(2) + 1e-6)
    return action, logp.sum(1, keepdim=True)


def lesser(first, second, state, action):
    both = torch.cat([state, action], 1)
    return torch.min(first(both), second(both))


for step in range(8):
    s, a, r, s2 = torch.randn(16, 3), torch.rand(16, 1), -torch.rand(16, 1), torch.randn(16, 3)
    alpha = log_alpha.exp().item()
    with torch.no_grad():
        a2, logp2 = draw(s2)
        y = r + 0.99 * (lesser(t1, t2, s2, a2) - alpha * logp2)
    q_loss = F.mse_loss(q1(torch.cat([s, a], 1)), y) + F.mse_loss(q2(torch.cat([s, a], 1)), y)
    q_opt.zero_grad()
    q_loss.backward()
    q_opt.step()
    if step % 2:
        pi, logp = draw(s)
        pi_loss = (alpha * logp - lesser(q1, q2, s, pi)).mean()
        pi_opt.zero_grad()
        pi_loss.backward()
        pi_opt.step()
        alpha_opt.zero_grad()
        (-log_alpha * (logp - 1).detach()).mean().backward()
        alpha_opt.step()
    for source, sink in ((q1, t1), (q2, t2)):
        for p, tp in zip(source.parameters(), sink.parameters(), strict=True):
            tp.data.copy_(0.005 * p.data + 0.995 * tp.data)
