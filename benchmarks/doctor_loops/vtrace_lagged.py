"""V-trace with an actor that lags behind the learner."""

import sys

import gymnasium as gym
import torch
import torch.distributions as D
from parts import columns, descend, mlp, tensor, traced

FAULTS = {"no discount mask": "credit-leak", "plus sign": "wrong-sign"}
fault = sys.argv[-1]

envs, learner, critic = (
    gym.make_vec("CartPole-v1", 4, vectorization_mode="sync", vector_kwargs={"autoreset_mode": "SameStep"}),
    mlp(4, 2),
    mlp(4, 1),
)
actor, optimizer, obs = (
    mlp(4, 2),
    torch.optim.Adam([*learner.parameters(), *critic.parameters()], 3e-3),
    envs.reset(seed=0)[0],
)
for _ in range(5):
    rows = []
    for _ in range(20):
        with torch.no_grad():
            dist = D.Categorical(logits=actor(tensor(obs)))
            action = dist.sample()
        after, reward, done, _, _ = envs.step(action.numpy())
        rows.append((obs, action.numpy(), dist.log_prob(action).numpy(), reward, done))
        obs = after
    actor.load_state_dict(learner.state_dict())
    x, action, old, reward, done = columns(rows)
    discount = 0.99 * (1 - done * (fault != "no discount mask"))
    scores, value = D.Categorical(logits=learner(x)).log_prob(action), critic(x)[..., 0]
    with torch.no_grad():
        rho, last = (scores - old).exp().clamp(max=1), critic(tensor(obs)).T
        target = value + traced(rho * (reward + discount * torch.cat([value[1:], last]) - value), discount * rho)
        advantage = rho * (reward + discount * torch.cat([target[1:], last]) - value)
    descend(optimizer, ((value - target) ** 2 + (1 if fault == "plus sign" else -1) * scores * advantage).mean())
