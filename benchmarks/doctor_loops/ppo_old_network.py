"""PPO that scores with a copy of the old network, keeps rollouts env by env, and renews advantages each epoch."""

import copy
import sys

import gymnasium as gym
import torch
import torch.nn.functional as F
from parts import clipped, columns, descend, mlp, standardised, tensor, traced

FAULTS = {
    "copied each step": "constant-ratio",
    "time-major advantages": "mispaired",
    "standardised target": "value-target",
    "no value mask": "credit-leak",
}
fault = sys.argv[-1]

envs = gym.vector.SyncVectorEnv([lambda: gym.make("CartPole-v1")] * 4, autoreset_mode="Disabled")
actor, critic = mlp(4, 2), mlp(4, 1)
frozen = copy.deepcopy(actor)
optimizer, obs = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 1e-3), envs.reset(seed=0)[0]
for _ in range(2):
    frozen.load_state_dict(actor.state_dict())
    rows = []
    for _ in range(36):
        with torch.no_grad():
            action = torch.multinomial(frozen(tensor(obs)).softmax(-1), 1)[:, 0].numpy()
        after, reward, done, _, _ = envs.step(action)
        rows.append((obs, action, reward, after, done))
        obs = envs.reset(options={"reset_mask": done})[0] if done.any() else after
    x, action, reward, after, done = columns(rows)
    for _ in range(4):
        if fault == "copied each step":
            frozen.load_state_dict(actor.state_dict())
        with torch.no_grad():
            value = critic(x)[..., 0]
            advantage = traced(
                reward + 0.99 * critic(after)[..., 0] * (1 - done * (fault != "no value mask")) - value,
                0.99 * 0.95 * (1 - done),
            )
            target = (standardised(advantage) if fault == "standardised target" else advantage) + value
        seen, taken = x.transpose(0, 1).reshape(-1, 4), action.T.reshape(-1, 1).long()
        weight = (advantage if fault == "time-major advantages" else advantage.T).reshape(-1, 1)
        ratio = actor(seen).softmax(-1).gather(1, taken) / (frozen(seen).softmax(-1).gather(1, taken).detach() + 1e-10)
        descend(optimizer, clipped(ratio, standardised(weight)) + F.mse_loss(critic(seen), target.T.reshape(-1, 1)))
