"""An A3C-style worker with an LSTM cell, a loss that is summed step by step, and GAE."""

import sys

import gymnasium as gym
import torch
import torch.nn.functional as F
from parts import descend, tensor
from torch import nn

FAULTS = {
    "cell kept": "state-survives-reset",
    "bootstrap at the end": "credit-leak",
    "entropy added": "entropy-sign",
    "oldest first": "time-reversed",
}
fault = sys.argv[-1]

env, net = (
    gym.make("CartPole-v1"),
    nn.ModuleList([nn.Linear(4, 16), nn.LSTMCell(16, 16), nn.Linear(16, 2), nn.Linear(16, 1)]),
)
optimizer = torch.optim.Adam(net.parameters(), 1e-3)


def forward(obs, state):
    h, c = net[1](F.elu(net[0](tensor(obs)[None])), state)
    return net[2](h), net[3](h), (h, c)


obs, done, h, c = env.reset(seed=0)[0], True, torch.zeros(1, 16), torch.zeros(1, 16)
for _ in range(14):
    h, c = (
        (torch.zeros(1, 16), c.detach() if fault == "cell kept" else torch.zeros(1, 16))
        if done
        else (h.detach(), c.detach())
    )
    steps = []
    for _ in range(15):
        logits, value, (h, c) = forward(obs, (h, c))
        p, log_p = logits.softmax(-1), logits.log_softmax(-1)
        action = p.multinomial(1).detach()
        after, reward, done, _, _ = env.step(action.item())
        steps.append((log_p.gather(1, action), value, max(min(reward, 1), -1), -(log_p * p).sum(1)))
        obs = env.reset()[0] if done else after
        if done:
            break
    gain = following = (
        torch.zeros(1, 1) if done and fault != "bootstrap at the end" else forward(after, (h, c))[1].detach()
    )
    loss, trace = 0, torch.zeros(1, 1)
    for score, value, reward, entropy in steps if fault == "oldest first" else reversed(steps):
        gain, trace, following = (
            0.99 * gain + reward,
            0.99 * 0.9 * trace + reward + 0.99 * following - value.detach(),
            value.detach(),
        )
        loss = (
            loss
            + 0.25 * (gain - value).pow(2)
            - score * trace
            + (0.01 if fault == "entropy added" else -0.01) * entropy
        )
    descend(optimizer, loss)
