"""One update for each step, with two optimizers and the textbook's discount on the actor's step."""

import sys

import gymnasium as gym
import torch
import torch.distributions as D
from parts import descend, mlp, tensor

FAULTS = {"terminal bootstraps": "credit-leak", "reset dropped": "stale-observation", "delta negated": "wrong-sign"}
fault = sys.argv[-1]

env, actor, critic = gym.make("CartPole-v1"), mlp(4, 2), mlp(4, 1)
obs, _ = env.reset(seed=0)
actor_optimizer, critic_optimizer = (
    torch.optim.Adam(actor.parameters(), 1e-4),
    torch.optim.Adam(critic.parameters(), 1e-3),
)
for _ in range(170):
    dist = D.Categorical(logits=actor(tensor(obs)))
    action = dist.sample()
    after, reward, done, _, _ = env.step(action.item())
    with torch.no_grad():
        target = reward + 0.99 * critic(tensor(after)) * (not done or fault == "terminal bootstraps")
    delta = target - critic(tensor(obs))
    descend(critic_optimizer, delta.pow(2).sum())
    descend(actor_optimizer, (dist.log_prob(action) * delta.detach() * (1 if fault == "delta negated" else -1)).sum())
    obs = after
    if done:
        fresh, _ = env.reset()
        obs = obs if fault == "reset dropped" else fresh
