"""Teams on one core: CommNet on the built-in tasks with their presets, and on mpe2's particle envs, unmodified,
messages and a central critic, each beside the same team without.

python benchmarks/teams.py [--only Levers Easy Medium Hard spread reference] [--seeds 0 1 2] [--charts FOLDER]
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from measure import cpu_seconds, print_head, print_row, use_one_core

import upswing as up
from upswing.training.presets import preset_for

TASKS = {
    "Levers": "upswing/Levers-v0",
    "Easy": "upswing/TrafficJunctionEasy-v0",
    "Medium": "upswing/TrafficJunctionMedium-v0",
    "Hard": "upswing/TrafficJunctionHard-v0",
}
# Each one's env, its steps, and the two networks that it compares.
PARTICLES = {
    "spread": (
        "mpe2.simple_spread_v4:parallel_env",
        60_000,
        {"central critic": up.Network(central_critic=True), "own critic": up.Network()},
    ),
    "reference": (
        "mpe2.simple_reference_v3:parallel_env",
        300_000,
        {"CommNet": up.Network(comm=up.CommNet()), "independent": up.Network()},
    ),
}
PARTICLE_PPO = up.PPO(lr=2e-3, gamma=0.9, lam=0.8, epochs=6, entropy_weight=0.01, team_reward=1)


def describe(result):
    if "failure" in result.info:
        return f"{result.info['failure']:.2%} fail, {result.info['delivered']:.1f} cars through"
    return f"{result.mean:.3f}"


def train(trainer, steps):
    """The CPU seconds, and each update's metrics."""
    curve = []
    return cpu_seconds(lambda: trainer.train(steps, callback=curve.append)), curve


def compare_task(name, seeds):
    """The team that cannot talk is trained with seed 0 alone."""
    env, preset = TASKS[name], preset_for(TASKS[name])
    for comm, seed in [(preset.comm, seed) for seed in seeds] + [(None, 0)] * (0 in seeds):
        trainer = up.Trainer(env, network=up.Network(comm=comm), seed=seed, progress=False)
        seconds, _ = train(trainer, preset.steps)
        played = describe(up.evaluate(trainer.agent(), env, episodes=4000))
        muted = describe(up.evaluate(trainer.agent(), env, episodes=4000, mute=True)) if comm else ""
        print_row(name, "CommNet" if comm else "independent", seed, f"{preset.steps:,}", round(seconds), played, muted)


def compare_particles(name, seeds, charts):
    env, steps, networks = PARTICLES[name]
    figure = Figure(figsize=(6.5, 3.4), layout="constrained")
    axes = figure.subplots()
    for label, network in networks.items():
        returns = []
        for seed in seeds:
            trainer = up.Trainer(env, PARTICLE_PPO, network, rollout_steps=50, seed=seed, progress=False)
            seconds, curve = train(trainer, steps)
            returns.append([metrics["return"] for metrics in curve])
            played = up.evaluate(trainer.agent(), env, episodes=200)
            fit = np.mean([metrics["explained_variance"] for metrics in curve[-10:]])
            result = f"{played.mean:.1f}, with {fit:.0%} of the variance explained"
            print_row(name, label, seed, f"{steps:,}", round(seconds), result, "")
        at = [metrics["steps"] for metrics in curve]
        axes.plot(at, np.mean(returns, 0), label=label)
        axes.fill_between(at, np.min(returns, 0), np.max(returns, 0), alpha=0.2)
    axes.set(xlabel="env steps", ylabel="return, last 100 episodes", title=f"mpe2 simple_{name}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    if charts:
        figure.savefig(charts / f"simple-{name}.png", dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*TASKS, *PARTICLES], default=[*TASKS, *PARTICLES])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--charts", type=Path, help="draw the particle envs' learning curves in this folder")
    options = parser.parse_args()
    use_one_core()
    warnings.simplefilter("ignore", up.UpswingWarning)

    print_head("Task", "Team", "Seed", "Steps", "CPU s", "Result", "Muted")
    for name in options.only:
        if name in TASKS:
            compare_task(name, options.seeds)
        else:
            compare_particles(name, options.seeds, options.charts)


if __name__ == "__main__":
    main()
