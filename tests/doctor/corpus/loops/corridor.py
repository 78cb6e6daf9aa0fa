"""PPO with probabilities and shuffled minibatches, in the script's own env of few states and a sparse reward."""

import gymnasium as gym
import torch
from torch import nn


class Corridor(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(7), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = 3
        return self.place, {}

    def step(self, action):
        self.place += 2 * action - 1
        return self.place, {0: -1.0, 6: 2.0}.get(self.place, 0.0), self.place in (0, 6), False, {}


env, eye = Corridor(), torch.eye(7)
trunk, pi, v = nn.Sequential(nn.Linear(7, 16), nn.Tanh()), nn.Linear(16, 2), nn.Linear(16, 1)
optimizer = torch.optim.Adam([*trunk.parameters(), *pi.parameters(), *v.parameters()], 1e-3)
state = env.reset()[0]
for _ in range(2):
    steps = []
    for _ in range(96):
        p = pi(trunk(eye[state])).softmax(-1)
        action = torch.distributions.Categorical(p).sample().item()
        after, reward, done, _, _ = env.step(action)
        steps.append((state, action, reward, after, 1.0 - done, p[action].item()))
        state = env.reset()[0] if done else after
    s, a, r, s2, alive, old = map(torch.tensor, zip(*steps, strict=True))
    with torch.no_grad():
        target = r + 0.9 * v(trunk(eye[s2]))[:, 0] * alive
        deltas, trace, advantages = (target - v(trunk(eye[s]))[:, 0]).tolist(), 0.0, []
    for delta, goes_on in zip(deltas[::-1], alive.tolist()[::-1], strict=True):
        trace = delta + 0.9 * 0.8 * goes_on * trace
        advantages.append(trace)
    advantages, states = torch.tensor(advantages[::-1]), eye[s]
    for rows in torch.randperm(96).split(32):
        features = trunk(states[rows])
        ratio = pi(features).softmax(-1).gather(1, a[rows, None])[:, 0] / old[rows]
        gain = torch.min(ratio * advantages[rows], ratio.clamp(0.7, 1.3) * advantages[rows])
        optimizer.zero_grad()
        (nn.functional.mse_loss(v(features)[:, 0], target[rows]) - gain.mean()).backward()
        optimizer.step()
