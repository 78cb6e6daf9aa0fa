"""TD3 as a class, which freezes the critic while the actor learns."""

import copy

import torch
from torch import nn


class TD3:
    def __init__(self):
        self.actor = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 1), nn.Tanh())
        self.critic = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
        self.actor[2].weight.data.uniform_(-3e-3, 3e-3)
        self.old_actor, self.old_critic = copy.deepcopy(self.actor), copy.deepcopy(self.critic)
        self.actor_opt = torch.optim.Adam(self.actor.parameters())
        self.critic_opt = torch.optim.Adam(self.critic.parameters())

    def update(self, step, s, a, r, s2):
        a2 = (self.old_actor(s2) + (0.2 * torch.randn_like(a)).clamp(-0.5, 0.5)).clamp(-1, 1)
        y = r + 0.99 * self.old_critic(torch.cat([s2, a2], 1)).min(1, keepdim=True)[0].detach()
        self.critic_opt.zero_grad()
        (self.critic(torch.cat([s, a], 1)) - y).pow(2).mean().backward()
        self.critic_opt.step()
        if step % 2:
            self.critic.requires_grad_(False)
            actor_loss = -self.critic(torch.cat([s, self.actor(s)], 1))[:, 0].mean()
            self.actor_opt.zero_grad()
            actor_loss.backward()
            self.actor_opt.step()
            self.critic.requires_grad_(True)
            with torch.no_grad():
                torch._foreach_lerp_(list(self.old_actor.parameters()), list(self.actor.parameters()), 0.01)
                torch._foreach_lerp_(list(self.old_critic.parameters()), list(self.critic.parameters()), 0.01)


agent = TD3()
for step in range(8):
    agent.update(step, torch.randn(16, 3), torch.rand(16, 1), torch.randn(16, 1), torch.randn(16, 3))
