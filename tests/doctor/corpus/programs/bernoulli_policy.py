"""A logistic policy whose loss is reward-weighted binary cross-entropy."""

import numpy as np
import torch
from torch import nn
from torch.autograd import Variable
from torch.distributions import Bernoulli

policy = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
opt = torch.optim.RMSprop(policy.parameters(), 1e-2)
for _ in range(4):
    states = Variable(torch.from_numpy(np.random.randn(10, 4)).float())
    actions = Bernoulli(torch.sigmoid(policy(states))).sample().data.numpy()
    rewards = (actions[:, 0] > 0) * 1.0 + 0.1
    opt.zero_grad()
    for state, action, reward in zip(states, actions, rewards, strict=True):
        dist = Bernoulli(probs=torch.sigmoid(policy(state)))
        loss = -dist.log_prob(Variable(torch.FloatTensor(action))) * reward
        loss.backward()
    opt.step()
