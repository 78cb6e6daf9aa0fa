"""How much slower and larger a script of about a minute is under the doctor: CPU time and peak memory of its process.

    python benchmarks/doctor_overhead.py [--seconds 60] [--throughout]

Each loop has an MLP with two layers of 64, and is first timed briefly to find how many iterations take that long.
"""

import argparse
import os
import subprocess
import sys
import time

import gymnasium as gym
import torch
from measure import print_head, print_row, use_one_core
from torch import nn
from torch.distributions import Categorical

SAME_STEP = {"autoreset_mode": "SameStep"}


def mlp(outputs):
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def regression(iterations):
    model = mlp(1)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(200 * iterations):
        inputs = torch.randn(32, 4)
        descend(optimizer, nn.functional.mse_loss(model(inputs), inputs[:, :1]))


def reinforce(iterations):
    """One observation at a time: the most operations for the least arithmetic."""
    env, policy = gym.make("CartPole-v1"), mlp(2)
    optimizer = torch.optim.Adam(policy.parameters())
    steps = 0
    while steps < 1000 * iterations:
        observation, scores, done = env.reset(seed=steps)[0], [], False
        while not done:
            choice = Categorical(logits=policy(torch.from_numpy(observation)))
            action = choice.sample()
            scores.append(choice.log_prob(action))
            observation, _, terminated, truncated, _ = env.step(action.item())
            steps, done = steps + 1, terminated or truncated
        descend(optimizer, -(torch.stack(scores) * torch.arange(len(scores), 0, -1)).mean())


def ppo(iterations):
    """Four envs, GAE in torch and shuffled minibatches, so that every check of the env is made."""
    envs, actor, critic = (
        gym.make_vec("CartPole-v1", 4, vectorization_mode="sync", vector_kwargs=SAME_STEP),
        mlp(2),
        mlp(1),
    )
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 3e-4)
    now = torch.tensor(envs.reset(seed=0)[0])
    for _ in range(iterations):
        steps, advantages, trace = [], torch.zeros(128, 4), 0
        with torch.no_grad():
            for _ in range(128):
                choice = Categorical(logits=actor(now))
                action = choice.sample()
                after, reward, ended = map(torch.tensor, envs.step(action.numpy())[:3])
                steps.append((now, action, choice.log_prob(action), critic(now)[:, 0], reward.float(), ~ended))
                now = after
            seen, action, old, value, reward, alive = map(torch.stack, zip(*steps, strict=True))
            following = torch.cat([value[1:], critic(now).T])
            for t in reversed(range(128)):
                advantages[t] = trace = reward[t] - value[t] + 0.99 * alive[t] * (following[t] + 0.95 * trace)
        batch = [part.flatten(0, 1) for part in (seen, action, old, advantages, advantages + value)]
        for rows in (rows for _ in range(4) for rows in torch.randperm(512).split(128)):
            seen, action, old, advantage, target = (part[rows] for part in batch)
            ratio = (Categorical(logits=actor(seen)).log_prob(action) - old).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            descend(optimizer, ((critic(seen)[:, 0] - target).square() - gain).mean())


LOOPS = {"ppo": ppo, "reinforce": reinforce, "regression": regression}


def usage(*command):
    """CPU seconds and peak memory."""
    _, _, used = os.wait4(subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL).pid, 0)
    return used.ru_utime + used.ru_stime, used.ru_maxrss


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("loops", nargs="*", default=LOOPS)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--throughout", action="store_true")
    parser.add_argument("--iterations", type=int, help="Only run the loop, for so many.")
    flags = parser.parse_args()
    use_one_core()
    torch.manual_seed(0)
    if flags.iterations:
        return LOOPS[flags.loops[0]](flags.iterations)

    print_head("Loop", "Plain, CPU seconds", "Time watched / plain", "Memory watched / plain")
    for name in flags.loops:
        LOOPS[name](1)
        began = time.process_time()
        LOOPS[name](10)
        script = [__file__, name, f"--iterations={round(10 * flags.seconds / (time.process_time() - began))}"]
        plain, watched = usage(*script), usage("-m", "upswing", "doctor", *["--throughout"] * flags.throughout, *script)
        print_row(
            name, f"{plain[0]:.0f}", *(f"{with_ / without:.2f}" for with_, without in zip(watched, plain, strict=True))
        )
    return None


if __name__ == "__main__":
    main()
