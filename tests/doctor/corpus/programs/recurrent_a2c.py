"""A2C with an LSTM cell, whose state is carried over rollouts and reset at episode ends."""

import gymnasium as gym
import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.pi, self.v = nn.LSTMCell(4, 16), nn.Linear(16, 2), nn.Linear(16, 1)
        self.cell.bias_ih.data.fill_(0)

    def forward(self, x, state):
        h, c = self.cell(x, state)
        return self.pi(h), self.v(h), (h, c)


env, net = gym.make("CartPole-v1"), Net()
opt = torch.optim.Adam(net.parameters())
obs, state = env.reset(seed=0)[0], (torch.zeros(1, 16), torch.zeros(1, 16))
for _ in range(4):
    state = tuple(part.detach() for part in state)
    steps = []
    for _ in range(6):
        logits, value, state = net(torch.from_numpy(obs)[None], state)
        prob, log_prob = F.softmax(logits, dim=-1), F.log_softmax(logits, dim=-1)
        action = prob.multinomial(num_samples=1).detach()
        obs, reward, done, _, _ = env.step(action.item())
        steps.append((log_prob.gather(1, action), value, reward, 1 - done, -(log_prob * prob).sum(1)))
        if done:
            obs, state = env.reset()[0], tuple(part * 0 for part in state)
    gain = net(torch.from_numpy(obs)[None], state)[1].detach()
    policy_loss = value_loss = 0
    for score, value, reward, alive, entropy in reversed(steps):
        gain = reward + 0.99 * alive * gain
        advantage = gain - value
        value_loss = value_loss + 0.5 * advantage.pow(2)
        policy_loss = policy_loss - score * advantage.detach() - 0.01 * entropy
    opt.zero_grad()
    (policy_loss + 0.5 * value_loss).backward()
    opt.step()
