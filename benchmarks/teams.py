"""Teams on one core: messages, or a central critic, beside the same team without.

python benchmarks/teams.py [--only Levers Easy Medium Hard Blind spread reference speaker] [--seeds 10 11 12]
python benchmarks/teams.py --only Blind --ablate --steps 2000000
"""

import argparse
import warnings
from typing import NamedTuple

from measure import cpu_seconds, print_head, print_row, use_one_core

import upswing as up
from upswing.training.presets import preset_for

TALKING = {"messages": {"network": up.Network(comm=up.CommNet())}}
CENTRAL = {"central critic": {"network": up.Network(central_critic=True)}}
SHORT_SIGHTED = {
    "objective": up.PPO(lr=2e-3, gamma=0.9, lam=0.8, epochs=6, entropy_weight=0.01, team_reward=1),
    "rollout_steps": 50,
}
ABLATIONS = {
    "the paper's mean": {"network": up.Network(comm=up.CommNet(attention=False))},
    "no bypass": {"network": up.Network(comm=up.CommNet(bypass=False))},
    "Adam": {"objective": up.PPO(optimizer="adam"), **TALKING["messages"]},
    "no uniform_weight": {"objective": up.PPO(uniform_weight=0.0), **TALKING["messages"]},
}


class Task(NamedTuple):
    """Without `steps`, it has its preset's."""

    env: str
    teams: dict = TALKING
    steps: int | None = None
    env_kwargs: dict | None = None
    settings: dict | None = None


TASKS = {
    "Levers": Task("upswing/Levers-v0"),
    "Easy": Task("upswing/TrafficJunctionEasy-v0"),
    "Medium": Task("upswing/TrafficJunctionMedium-v0"),
    "Hard": Task("upswing/TrafficJunctionHard-v0"),
    "Blind": Task("upswing/TrafficJunctionHard-v0", env_kwargs={"vision": 0}),
    "spread": Task("mpe2.simple_spread_v4:parallel_env", CENTRAL | TALKING, 200_000),
    "reference": Task("mpe2.simple_reference_v3:parallel_env", TALKING, 300_000, settings=SHORT_SIGHTED),
    "speaker": Task("mpe2.simple_speaker_listener_v4:parallel_env", CENTRAL | TALKING, 200_000),
}


def describe(result):
    if "failure" in result.info:
        return f"{result.info['failure']:.2%} fail, {result.info['delivered']:.1f} cars through"
    return f"{result.mean:.3f}"


def run(task, settings, steps, seed):
    """The CPU seconds, and the results of greedy episodes."""
    trainer = up.Trainer(
        task.env, env_kwargs=task.env_kwargs, seed=seed, progress=False, **settings, **task.settings or {}
    )
    seconds = cpu_seconds(lambda: trainer.train(steps))
    how = {"episodes": 500 if task.steps else 4000, "env_kwargs": task.env_kwargs}
    played = describe(up.evaluate(trainer.agent(), task.env, **how))
    muted = describe(up.evaluate(trainer.agent(), task.env, **how, mute=True)) if trainer.recipe.network.comm else ""
    return round(seconds), played, muted


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=TASKS, default=[*TASKS])
    parser.add_argument("--seeds", nargs="+", type=int, default=[10, 11, 12])
    parser.add_argument("--steps", type=int, help="in place of each task's own")
    parser.add_argument("--ablate", action="store_true", help="take each part of the messages away in turn")
    options = parser.parse_args()
    use_one_core()
    warnings.simplefilter("ignore", up.UpswingWarning)

    print_head("Task", "Team", "Seed", "Steps", "CPU s", "Result", "Muted")
    for name in options.only:
        task = TASKS[name]
        steps = options.steps or task.steps or preset_for(task.env).steps
        teams = TALKING | ABLATIONS if options.ablate else {"plain": {}} | task.teams
        for seed in options.seeds:
            for label, settings in teams.items():
                print_row(name, label, seed, f"{steps:,}", *run(task, settings, steps, seed))


if __name__ == "__main__":
    main()
