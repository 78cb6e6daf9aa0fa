"""A recurrent policy that is run again over its rollout, on a vector env that resets within the step."""

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import Categorical

T, N = 24, 4
mode = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
envs = gym.make_vec("CartPole-v1", N, vectorization_mode="sync", vector_kwargs=mode)
encoder, lstm, head = nn.Linear(4, 8), nn.LSTM(8, 8), nn.Linear(8, 2)
optimizer = torch.optim.Adam([*encoder.parameters(), *lstm.parameters(), *head.parameters()], 1e-3)


def run(obs, state, starts):
    outputs = []
    for x, start in zip(encoder(obs).tanh(), starts, strict=True):
        keep = (1 - start).view(1, -1, 1)
        output, state = lstm(x[None], (keep * state[0], keep * state[1]))
        outputs.append(output)
    return Categorical(logits=head(torch.cat(outputs))), state


now, start, state = torch.tensor(envs.reset(seed=0)[0]), torch.ones(N), (torch.zeros(1, N, 8),) * 2
for _ in range(2):
    first, steps = state, []
    for _ in range(T):
        with torch.no_grad():
            policy, state = run(now[None], state, start[None])
        action = policy.sample()[0]
        after, reward, done, _, _ = envs.step(action.numpy())
        steps.append((now, start, action, torch.tensor(reward).float(), torch.tensor(done).float()))
        now, start = torch.tensor(after), torch.tensor(done).float()
    obs, starts, actions, rewards, dones = map(torch.stack, zip(*steps, strict=True))
    gains = torch.zeros(T + 1, N)
    for t in reversed(range(T)):
        gains[t] = rewards[t] + 0.9 * (1 - dones[t]) * gains[t + 1]
    optimizer.zero_grad()
    (-run(obs, first, starts)[0].log_prob(actions) * gains[:T]).mean().backward()
    optimizer.step()
