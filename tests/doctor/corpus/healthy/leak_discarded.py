"""The policy loss reaches the critic, whose own `zero_grad` throws that gradient away."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

policy, critic = nn.Linear(4, 3), nn.Linear(4, 1)
policy_optimizer, critic_optimizer = (torch.optim.Adam(model.parameters()) for model in (policy, critic))
for _ in range(3):
    states, returns = torch.randn(8, 4), torch.randn(8)
    choice = Categorical(logits=policy(states))
    policy_optimizer.zero_grad()
    (-choice.log_prob(choice.sample()) * (returns - critic(states)[:, 0])).mean().backward()
    policy_optimizer.step()
    critic_optimizer.zero_grad()
    F.mse_loss(critic(states)[:, 0], returns).backward()
    critic_optimizer.step()
