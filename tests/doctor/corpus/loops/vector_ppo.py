"""PPO on a vector env that resets on the same step, with each end flag stored beside the next observation."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

T, N, GAMMA, LAMBDA = 40, 3, 0.99, 0.95
envs = gym.make_vec("CartPole-v1", N, vectorization_mode="sync", vector_kwargs={"autoreset_mode": "SameStep"})
actor = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))
critic = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
parameters = [*actor.parameters(), *critic.parameters()]
optimizer = torch.optim.Adam(parameters, 3e-4)
obs = torch.zeros(T, N, 4)
actions, log_probs, rewards, dones, values = (torch.zeros(T, N) for _ in range(5))
now, done = torch.Tensor(envs.reset(seed=0)[0]), torch.zeros(N)
for _ in range(2):
    for t in range(T):
        obs[t], dones[t] = now, done
        with torch.no_grad():
            policy = Categorical(logits=actor(now))
            action = policy.sample()
            actions[t], log_probs[t], values[t] = action, policy.log_prob(action), critic(now).flatten()
        after, reward, terminated, truncated, _ = envs.step(action.numpy())
        rewards[t] = torch.tensor(reward)
        now, done = torch.Tensor(after), torch.Tensor(terminated | truncated)
    with torch.no_grad():
        last, trace, advantages = critic(now).flatten(), 0, torch.zeros(T, N)
        for t in reversed(range(T)):
            alive, following = (1 - done, last) if t == T - 1 else (1 - dones[t + 1], values[t + 1])
            delta = rewards[t] + GAMMA * following * alive - values[t]
            advantages[t] = trace = delta + GAMMA * LAMBDA * alive * trace
        returns = advantages + values
    for _ in range(2):
        for rows in np.split(np.random.permutation(T * N), 3):
            seen = obs.reshape(-1, 4)[rows]
            current = Categorical(logits=actor(seen))
            new = current.log_prob(actions.reshape(-1)[rows])
            ratio = (new - log_probs.reshape(-1)[rows]).exp()
            advantage = advantages.reshape(-1)[rows]
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            policy_loss = torch.max(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2)).mean()
            value_loss = 0.5 * ((critic(seen).view(-1) - returns.reshape(-1)[rows]) ** 2).mean()
            loss = policy_loss - 0.01 * current.entropy().mean() + 0.5 * value_loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
