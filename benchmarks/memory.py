"""Memory on POPGym, with nothing given but the budget and the seed: the mean return of 500 greedy episodes.

python benchmarks/memory.py [--only WORD ...] [--seeds 0 1 2]
python benchmarks/memory.py --ablate [NAME ...] --steps 1000000 --only Autoencode CountRecallMedium PreviousHard
python benchmarks/memory.py --supervised    # tells what a memory can hold from what rewards can teach it
"""

import argparse
import statistics
import warnings
from functools import partial
from typing import NamedTuple

import gymnasium
import numpy as np
import popgym  # noqa: F401
from measure import cpu_seconds, print_head, print_row, use_one_core

import upswing as up


class Task(NamedTuple):
    steps: int
    published: float | None = None  # The best mean of the POPGym paper's memories, at 15M steps.


TASKS = {
    "CountRecallEasy": Task(5_000_000, 0.509),
    "CountRecallMedium": Task(15_000_000, -0.519),
    "AutoencodeEasy": Task(10_000_000, -0.283),
    "RepeatPreviousHard": Task(1_500_000, 0.191),
    "MineSweeperEasy": Task(5_000_000),
    "RepeatFirstHard": Task(1_500_000),
    # Nothing was tuned on these.
    "RepeatPreviousMedium": Task(1_500_000, 0.789),
    "HigherLowerEasy": Task(5_000_000, 0.529),
    "PositionOnlyPendulumEasy": Task(3_000_000, 0.913),
    "NoisyPositionOnlyPendulumEasy": Task(3_000_000, 0.894),
    "PositionOnlyCartPoleHard": Task(1_500_000, 1.0),
    "AutoencodeMedium": Task(5_000_000),
    "CountRecallHard": Task(5_000_000),
}
SAME_SHAPE = {"hidden": (), "memory_size": 128, "shared": True}
NETWORKS = {
    "lru": up.Network(memory="lru", **SAME_SHAPE),
    "lstm": up.Network(memory="lstm", **SAME_SHAPE),
    "gtrxl": up.Network((), memory=up.GTrXL(heads=4, window=104, qk_norm=True), shared=True),
}


class Ablation(NamedTuple):
    """`zeroed` are weights of the memory that are set to 0 and frozen."""

    settings: dict = {}  # noqa: RUF012
    zeroed: tuple[str, ...] = ()


BRISK = {"lr": 6e-3, "epochs": 2, "optimizer": "adam", "entropy_weight": 0.2, "entropy_schedule": "linear"}
ABLATIONS = {
    "gamma 0.99": Ablation({"objective": up.PPO(gamma=0.99, **BRISK)} | {"network": NETWORKS["lru"]}),
    "usual entropy": Ablation({"objective": up.PPO(entropy_weight=0.03, entropy_schedule="linear")}),
    "usual lr": Ablation({"objective": up.PPO(lr=1e-3)}),
    "SOAP": Ablation({"objective": up.PPO(optimizer="soap")}),
    "rollouts of 128": Ablation({"rollout_steps": 128}),
    "no steering": Ablation(zeroed=("steer.weight",)),
    "no first weights": Ablation(zeroed=("write_first.weight",)),
    "no gate": Ablation(zeroed=("gate.weight", "gate.bias")),
    "lstm": Ablation({"objective": up.PPO(**BRISK), "network": NETWORKS["lstm"]}),
}


def env_id(name):
    return f"popgym-{name}-v0"


def trained(name, steps, seed, settings, zeroed=()):
    """The return and the CPU seconds."""
    trainer = up.Trainer(env_id(name), seed=seed, progress=False, **settings)
    for weight in zeroed:
        trainer.policy.actor.memory.get_parameter(weight).requires_grad_(requires_grad=False).zero_()
    seconds = cpu_seconds(partial(trainer.train, steps))
    return up.evaluate(trainer.agent(), env_id(name), episodes=500, seed=1000).mean, seconds


def right_answer(env):
    if hasattr(env, "counts"):
        return int(env.counts[env.query])
    return int(env.deck.suits_idx[env.deck["system"][-1]]) if env.mode == 0 else 0


def answers(name, episodes):
    env = gymnasium.make(env_id(name))
    for seed in range(episodes):
        observations, actions, ended = [env.reset(seed=seed)[0]], [], False
        while not ended:
            actions.append(right_answer(env.unwrapped))
            obs, _, ended, *_ = env.step(actions[-1])
            observations.append(obs)
        flags, rows = np.arange(len(actions)) == len(actions) - 1, np.array(observations)
        shown = tuple(rows.T) if isinstance(env.observation_space, gymnasium.spaces.Tuple) else rows
        ends = {"terminations": flags, "truncations": np.zeros_like(flags)}
        yield {"observations": shown, "actions": np.array(actions), "rewards": np.zeros(len(actions)), **ends}


def supervised(steps, seed):
    print_head("Task", *NETWORKS)
    objective = up.Cloning(lr=4e-3, epochs=1, minibatches=4, optimizer="soap", value_weight=0.0)
    for name in ("AutoencodeEasy", "CountRecallMedium"):
        settings = {"objective": objective, "data": list(answers(name, 5000)), "rollout_steps": 103, "num_envs": 16}
        print_row(name, *(f"{trained(name, steps, seed, settings | {'network': n})[0]:.3f}" for n in NETWORKS.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[""], help="tasks whose name has one of these in it")
    parser.add_argument("--seeds", nargs="+", type=int, default=[10, 11, 12])
    parser.add_argument("--steps", type=int, help="in place of each task's own")
    parser.add_argument("--ablate", nargs="*", choices=ABLATIONS, help="by default all")
    parser.add_argument("--supervised", action="store_true")
    options = parser.parse_args()
    use_one_core()
    warnings.simplefilter("ignore", up.UpswingWarning)
    if options.supervised:
        supervised(options.steps or 1_000_000, options.seeds[0])
        return

    others = [] if options.ablate is None else options.ablate or [*ABLATIONS]
    print_head("Task", "Steps", "CPU s", "Paper's best", "Default", *others)
    for name, task in TASKS.items():
        if any(word in name for word in options.only):
            steps, kinds = options.steps or task.steps, [Ablation(), *map(ABLATIONS.get, others)]
            runs = [[trained(name, steps, seed, *kind) for seed in options.seeds] for kind in kinds]
            scores = (", ".join(f"{score:.3f}" for score, _ in each) for each in runs)
            seconds = statistics.median(seconds for _, seconds in runs[0])
            print_row(name, f"{steps / 1e6:g}M", f"{seconds:.0f}", task.published or "", *scores)


if __name__ == "__main__":
    main()
