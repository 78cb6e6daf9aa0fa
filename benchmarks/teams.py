"""CommNet on the built-in team tasks with their presets, each beside a team that cannot talk, on one core.

python benchmarks/teams.py [--only Levers Easy Medium Hard] [--reference-chart FILE]
"""

import argparse
import dataclasses
import warnings

from measure import cpu_seconds, print_head, print_row, use_one_core

import upswing as up
from upswing.training.presets import preset_for

TASKS = {
    "Levers": ("upswing/Levers-v0", 3),
    "Easy": ("upswing/TrafficJunctionEasy-v0", 1),
    "Medium": ("upswing/TrafficJunctionMedium-v0", 1),
    "Hard": ("upswing/TrafficJunctionHard-v0", 1),
}
REFERENCE, REFERENCE_STEPS = "mpe2.simple_reference_v3:parallel_env", 300_000


def describe(result):
    if "failure" in result.info:
        return f"{result.info['failure']:.2%} fail, {result.info['delivered']:.1f} cars through"
    return f"{result.mean:.3f}"


def compare(name):
    env, seeds = TASKS[name]
    preset = preset_for(env)
    for comm, seed in [*((preset.comm, seed) for seed in range(seeds)), (None, 0)]:
        trainer = up.Trainer(env, network=dataclasses.replace(preset.network, comm=comm), seed=seed, progress=False)
        seconds = cpu_seconds(lambda trainer=trainer: trainer.train(preset.steps))
        played, *muted = (
            describe(up.evaluate(trainer.agent(), env, episodes=2000, mute=mute))
            for mute in (False, True)[: 1 + bool(comm)]
        )
        print_row(
            name,
            "CommNet" if comm else "independent",
            seed,
            f"{preset.steps:,}",
            f"{seconds:.0f}",
            played,
            *muted or [""],
        )


def draw_reference(path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.5, 3.4), layout="constrained")
    axes = figure.subplots()
    for label, comm in (("CommNet", up.CommNet()), ("independent", None)):
        objective = up.PPO(lr=2e-3, gamma=0.9, lam=0.8, epochs=6, entropy_weight=0.01, team_reward=1)
        trainer, curve = (
            up.Trainer(REFERENCE, objective, up.Network(comm=comm), rollout_steps=50, seed=0, progress=False),
            [],
        )
        seconds = cpu_seconds(
            lambda trainer=trainer, curve=curve: trainer.train(REFERENCE_STEPS, callback=curve.append)
        )
        axes.plot(*([metrics[name] for metrics in curve] for name in ("steps", "return")), label=label)
        played = describe(up.evaluate(trainer.agent(), REFERENCE, episodes=200))
        print_row("simple_reference", label, 0, f"{REFERENCE_STEPS:,}", f"{seconds:.0f}", played, "")
    axes.set(xlabel="env steps", ylabel="return, last 100 episodes", title="mpe2 simple_reference")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=TASKS, default=list(TASKS))
    parser.add_argument("--reference-chart", help="also train on mpe2's simple_reference, and draw its curves here")
    options = parser.parse_args()
    use_one_core()
    warnings.simplefilter("ignore", up.UpswingWarning)

    print_head("Task", "Team", "Seed", "Steps", "CPU s", "Result", "Muted")
    for name in options.only:
        compare(name)
    if options.reference_chart:
        draw_reference(options.reference_chart)


if __name__ == "__main__":
    main()
