"""PPO in one file, with preallocated storage and minibatches."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical


def layer(inputs, outputs, gain=2**0.5):
    made = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(made.weight, gain)
    nn.init.constant_(made.bias, 0.0)
    return made


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic = nn.Sequential(layer(4, 16), nn.Tanh(), layer(16, 1, 1.0))
        self.actor = nn.Sequential(layer(4, 16), nn.Tanh(), layer(16, 2, 0.01))

    def run(self, x, action=None):
        dist = Categorical(logits=self.actor(x))
        if action is None:
            action = dist.sample()
        return action, dist.log_prob(action), dist.entropy(), self.critic(x)


T, N = 16, 4
envs = gym.make_vec("CartPole-v1", N, vectorization_mode="sync", vector_kwargs={"autoreset_mode": "SameStep"})
agent = Agent()
opt = torch.optim.Adam(agent.parameters(), lr=2.5e-4, eps=1e-5)
obs = torch.zeros(T, N, 4)
actions, logps, rewards, dones, values = (torch.zeros(T, N) for _ in range(5))
now = torch.Tensor(envs.reset(seed=0)[0])
for iteration in range(3):
    opt.param_groups[0]["lr"] = (1 - iteration / 3) * 2.5e-4
    for t in range(T):
        obs[t] = now
        with torch.no_grad():
            action, logp, _, value = agent.run(now)
        actions[t], logps[t], values[t] = action, logp, value.flatten()
        after, reward, term, trunc, _ = envs.step(action.cpu().numpy())
        rewards[t], dones[t] = torch.tensor(reward).view(-1), torch.Tensor(term | trunc)
        now = torch.Tensor(after)
    with torch.no_grad():
        following, trace, advantages = agent.critic(now).reshape(1, -1), 0, torch.zeros_like(rewards)
        for t in reversed(range(T)):
            delta = rewards[t] + 0.99 * following * (1 - dones[t]) - values[t]
            advantages[t] = trace = delta + 0.99 * 0.95 * (1 - dones[t]) * trace
            following = values[t]
        returns = (advantages + values).reshape(-1)
    for _ in range(2):
        for rows in np.split(np.random.permutation(T * N), 2):
            _, new_logp, entropy, new_value = agent.run(obs.reshape(-1, 4)[rows], actions.long().view(-1)[rows])
            log_ratio = new_logp - logps.reshape(-1)[rows]
            ratio = log_ratio.exp()
            with torch.no_grad():
                kl = ((ratio - 1) - log_ratio).mean().item()
            adv = advantages.reshape(-1)[rows]
            adv = (adv - adv.mean()) / (adv.std() + 1e-8)
            pg_loss = torch.max(-adv * ratio, -adv * torch.clamp(ratio, 0.8, 1.2)).mean()
            v_loss = 0.5 * ((new_value.view(-1) - returns[rows]) ** 2).mean()
            loss = pg_loss - 0.01 * entropy.mean() + v_loss * 0.5
            opt.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            opt.step()
