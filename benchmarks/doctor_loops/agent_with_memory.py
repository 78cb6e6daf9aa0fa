"""An agent object with a memory of lists, float64 advantages from a double loop, and two networks' optimizers."""

import sys

import gymnasium as gym
import numpy as np
import torch
import torch.distributions as D
from parts import clipped, mlp, tensor
from torch import nn

FAULTS = {
    "inner sum runs on": "credit-leak",
    "probabilities divided wrongly": "missing-log",
    "batch of other rows": "mispaired",
    "reward only": "value-target",
}
fault = sys.argv[-1]


class Agent:
    def __init__(self):
        self.actor, self.critic, self.memory = nn.Sequential(mlp(4, 2), nn.Softmax(-1)), mlp(4, 1), []
        self.optimizers = [torch.optim.Adam(net.parameters(), 3e-4) for net in (self.actor, self.critic)]

    def choose(self, obs):
        x = tensor([obs])
        dist = D.Categorical(self.actor(x))
        action = dist.sample()
        return action.item(), dist.log_prob(action).squeeze().item(), self.critic(x).squeeze().item()

    def learn(self, last):
        x, action, old, value, reward, done = map(np.array, zip(*self.memory, strict=True))
        count = len(reward)
        following, advantage = np.append(value[1:], self.critic(tensor(last)).item()), np.zeros(count)
        for t in range(count):
            for k in range(t, count):
                advantage[t] += (0.99 * 0.95) ** (k - t) * (reward[k] + 0.99 * following[k] * (1 - done[k]) - value[k])
                if done[k] and fault != "inner sum runs on":
                    break
        for number, rows in enumerate(np.random.permutation(count).reshape(-1, 8)):
            new, before = D.Categorical(self.actor(tensor(x[rows]))).log_prob(tensor(action[rows])), tensor(old[rows])
            ratio = new / before if fault == "probabilities divided wrongly" else new.exp() / before.exp()
            weight = torch.tensor(
                advantage[8 * number : 8 * number + 8] if fault == "batch of other rows" else advantage[rows]
            )
            target = torch.tensor(reward[rows] if fault == "reward only" else advantage[rows] + value[rows])
            loss = clipped(ratio, weight) + 0.5 * ((target - self.critic(tensor(x[rows])).squeeze()) ** 2).mean()
            for optimizer in self.optimizers:
                optimizer.zero_grad()
            loss.backward()
            for optimizer in self.optimizers:
                optimizer.step()
        self.memory.clear()


env, agent = gym.make("CartPole-v1"), Agent()
for episode in range(8):
    obs, done = env.reset(seed=episode)[0], False
    while not done:
        action, log_prob, value = agent.choose(obs)
        after, reward, done, _, _ = env.step(action)
        agent.memory.append((obs, action, log_prob, value, reward, done))
        obs = after
        if len(agent.memory) == 40:
            agent.learn(obs)
