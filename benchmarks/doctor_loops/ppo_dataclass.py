"""PPO with a list of dataclasses, minibatches drawn by `random`, and a KL stop."""

import random
import sys
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch
import torch.distributions as D
import torch.nn.functional as F
from parts import clipped, descend, mlp, standardised, tensor

FAULTS = {"mask of next": "misplaced-cut", "sorted advantages": "mispaired", "old refreshed": "constant-ratio"}
fault = sys.argv[-1]


@dataclass
class Step:
    obs: np.ndarray
    action: int
    log_prob: float
    value: float
    reward: float
    done: bool
    advantage: float = 0.0


env, actor, critic = gym.make("CartPole-v1"), mlp(4, 2), mlp(4, 1)
optimizer = torch.optim.AdamW([*actor.parameters(), *critic.parameters()], 1e-3)
obs, _ = env.reset(seed=1)
for _ in range(2):
    steps = []
    for _ in range(150):
        x = torch.from_numpy(obs).unsqueeze(0)
        dist = D.Categorical(probs=actor(x).softmax(1))
        action = dist.sample()
        after, reward, done, _, _ = env.step(action.item())
        steps.append(Step(obs, action.item(), dist.log_prob(action).item(), critic(x).item(), reward, done))
        obs = env.reset()[0] if done else after
    following, trace, ended_next = critic(torch.from_numpy(obs)).item(), 0.0, False
    for step in reversed(steps):
        alive = not (ended_next if fault == "mask of next" else step.done)
        trace = step.reward + 0.995 * following * alive - step.value + 0.995 * 0.9 * alive * trace
        step.advantage, following, ended_next = trace, step.value, step.done
    for _ in range(2):
        random.shuffle(steps)
        for start in range(0, 150, 50):
            batch = steps[start : start + 50]
            x = tensor([s.obs for s in batch])
            advantage = tensor([s.advantage for s in batch])
            target = advantage + tensor([s.value for s in batch])
            advantage = standardised(advantage.sort().values if fault == "sorted advantages" else advantage)
            new = D.Categorical(probs=actor(x).softmax(1)).log_prob(tensor([s.action for s in batch]))
            old = new.detach() if fault == "old refreshed" else tensor([s.log_prob for s in batch])
            descend(optimizer, clipped((new - old).exp(), advantage) + F.huber_loss(critic(x).flatten(), target))
