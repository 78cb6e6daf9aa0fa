"""SAC with a learnt temperature."""

import random

import gymnasium as gym
import torch
import torch.distributions as D
import torch.nn.functional as F
from parts import columns, descend, mlp, tensor

FAULTS = {}


env, actor, q, replay, log_alpha = (
    gym.make("Pendulum-v1", max_episode_steps=40),
    mlp(3, 2),
    mlp(4, 1),
    [],
    torch.zeros(1, requires_grad=True),
)
obs = env.reset(seed=0)[0]
optimizers = [torch.optim.Adam(weights, 1e-3) for weights in (q.parameters(), actor.parameters(), [log_alpha])]


def draw(x):
    mean, log_std = actor(x).chunk(2, -1)
    dist = D.Normal(mean, log_std.exp())
    u = dist.rsample()
    return u.tanh(), dist.log_prob(u) - (1 - u.tanh() ** 2 + 1e-6).log()


for step in range(120):
    action = draw(tensor(obs))[0].detach().numpy()
    after, reward, _, truncated, _ = env.step(2 * action)
    replay.append((obs, action, [reward], after))
    obs = env.reset()[0] if truncated else after
    if step > 40 and step % 4 == 0:
        x, action, reward, after = columns(random.sample(replay, 32))
        alpha = log_alpha.exp().item()
        with torch.no_grad():
            following, score = draw(after)
            target = reward + 0.99 * (q(torch.cat([after, following], 1)) - alpha * score)
        descend(optimizers[0], F.mse_loss(q(torch.cat([x, action], 1)), target))
        action, score = draw(x)
        descend(optimizers[1], (alpha * score - q(torch.cat([x, action], 1))).mean())
        descend(optimizers[2], -(log_alpha * (score.detach() - 1)).mean())
