"""Two players take turns with one policy, and each learns from the rewards between its own moves."""

import torch
from mpe2 import simple_reference_v3
from torch.distributions import Categorical

env, actor = simple_reference_v3.env(max_cycles=12), torch.nn.Linear(21, 50)
optimizer = torch.optim.Adam(actor.parameters(), 1e-3)
for episode in range(2):
    env.reset(seed=episode)
    scores, rewards = ({name: [] for name in env.agents} for _ in range(2))
    for name in env.agent_iter():
        observation, reward, terminated, truncated, _ = env.last()
        rewards[name].append(reward)
        if terminated or truncated:
            env.step(None)
            continue
        policy = Categorical(logits=actor(torch.tensor(observation)))
        action = policy.sample()
        scores[name].append(policy.log_prob(action))
        env.step(action.item())
    loss = 0
    for name, own in scores.items():
        gain = 0.0
        for score, reward in reversed([*zip(own, rewards[name][1:], strict=True)]):
            gain = reward + 0.9 * gain
            loss = loss - score * gain
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
