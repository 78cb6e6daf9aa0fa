"""What the recipe learns with nothing given but the budget, beside rules of thumb, a release and Stable-Baselines3.

python benchmarks/suite.py [--half development|held-out] [--only WORD ...] [--seeds 0 1 2]
python benchmarks/suite.py --half held-out --peers --release FOLDER    # FOLDER is a checkout of the release
python benchmarks/suite.py --ablate [NAME ...] --share 0.2

Each run has a process and a core of its own. The peers get the CPU time that the recipe took on that seed. All play the
same episodes afterwards, with their most likely actions. Results are kept in --results, and are not measured twice.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gymnasium
import operations
from measure import cpu_seconds, print_head, print_row

import upswing as up

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import inventory

FIRST_EPISODE = 10_000


class Task(NamedTuple):
    """With no `steps`, its budget is a minute."""

    env: object
    steps: int | None
    episodes: int = 100
    rule: object = None
    memory: str | None = None

    @property
    def name(self):
        return self.env.rpartition("/")[2].rpartition(":")[2] if isinstance(self.env, str) else self.env.__name__

    def make(self):
        return gymnasium.make(self.env) if isinstance(self.env, str) else self.env()


class BlindCartPole(gymnasium.ObservationWrapper):
    """Without its velocities, so that it needs a memory."""

    id, kept = "CartPole-v1", slice(0, 3, 2)

    def __init__(self):
        super().__init__(gymnasium.make(self.id))
        space = self.env.observation_space
        self.observation_space = gymnasium.spaces.Box(space.low[self.kept], space.high[self.kept])

    def observation(self, obs):
        return obs[self.kept]


class BlindPendulum(BlindCartPole):
    id, kept = "Pendulum-v1", slice(0, 2)


def problem(env, episodes=300):
    return Task(env, None, episodes, env.rule)


HALVES = {
    "development": [
        Task(inventory.InventoryEnv, None, 300, inventory.base_stock),
        problem(operations.Storage),
        problem(operations.Maintenance),
        problem(operations.Pricing, 3000),
        Task("Pendulum-v1", 200_000),
        Task("Acrobot-v1", 200_000),
        Task("MountainCarContinuous-v0", 200_000, 20),
        Task("Taxi-v4", 1_000_000, 500),
        Task("Swimmer-v5", 1_000_000, 10),
        Task("Hopper-v5", 1_000_000, 20),
        Task("HalfCheetah-v5", 1_000_000, 20),
        Task("Ant-v5", 1_000_000, 20),
        Task(BlindCartPole, 300_000, 50, memory="lstm"),
    ],
    "held-out": [
        problem(operations.Routing),
        problem(operations.Perishables),
        problem(operations.Autoscaling),
        Task("CartPole-v1", 200_000, 50),
        Task("MountainCar-v0", 3_000_000),
        Task("FrozenLake8x8-v1", 3_000_000, 500),
        Task("CliffWalking-v1", 200_000, 1),
        Task("LunarLander-v3", 1_000_000),
        Task("InvertedDoublePendulum-v5", 300_000, 20),
        Task("Reacher-v5", 1_000_000),
        Task("Walker2d-v5", 1_000_000, 20),
        Task(BlindPendulum, 1_000_000, memory="lstm"),
    ],
}
TASKS = {task.name: task for half in HALVES.values() for task in half}
LONGEST_EPISODE = 1000

# Each takes one mechanism away: the settings of the objective, and those of the network.
ABLATIONS = {
    "Adam": ({"optimizer": "adam"}, {}),
    "no centring": ({"center_values": False}, {}),
    "gamma 0.99": ({"gamma": 0.99}, {}),
    "lam 0.95": ({"lam": 0.95, "critic_lam": 0.95}, {}),
    "white noise": ({"noise_correlation": 0.0}, {}),
    "no floor": ({"min_std": None}, {}),
    "no bounds": ({"bounds_weight": 0.0}, {}),
    "no entropy": ({"entropy_weight": 0.0}, {}),
    "plain critic": ({"critic_lr_factor": 1.0}, {"critic_hidden": None, "critic_activation": None}),
    "no sparse bonus": ({"sparse_bonus": 0.0}, {}),
    "one lam": ({"critic_lam": None}, {}),
    "narrow actor": ({}, {"hidden": (64, 64), "critic_hidden": (128, 128), "critic_activation": "relu"}),
    "hard clip": ({}, {"soft_clip": False}),
}


def score(task, act):
    """The mean return of `act(obs, info, is_first)`."""
    env, total = task.make(), 0.0
    for seed in range(FIRST_EPISODE, FIRST_EPISODE + task.episodes):
        obs, info = env.reset(seed=seed)
        for t in range(LONGEST_EPISODE):
            obs, reward, terminated, truncated, info = env.step(act(obs, info, t == 0))
            total += float(reward)
            if terminated or truncated:
                break
    return total / task.episodes


def acting(agent):
    def act(obs, info, is_first):
        if is_first:
            agent.reset()
        return agent.act(obs, info=info)

    return act


def trainer_for(task, seed, objective=None, network=None):
    network = (network or {}) | ({"memory": task.memory} if task.memory else {})
    configs = up.PPO(**objective) if objective else None, up.Network(**network) if network else None
    return up.Trainer(task.env, *configs, seed=seed, vector="sync", progress=False)


def run(name, who, seed, share=1.0, seconds=None):
    """One contender's result on one seed. `seconds` is a peer's CPU time."""
    task, steps = TASKS[name], 0
    if who == "rule":
        act = lambda obs, *_: task.rule(obs)  # noqa: E731
    elif who == "Stable-Baselines3":
        import zoo

        act, steps = zoo.train(name, task.make, seconds, seed, memory=task.memory is not None)
    else:
        if who == "release":  # It has no budget of time, so a trial finds its pace, and the trial is not counted.
            trial = trainer_for(task, seed)
            trial.step()
            began, first = time.process_time(), trial.steps
            while (took := time.process_time() - began) < seconds / 10:
                trial.step()
            budget = {"total_steps": int((trial.steps - first) / took * seconds)}
        else:
            budget = {"total_steps": int(share * task.steps)} if task.steps else {"seconds": share * 60}
        trainer = trainer_for(task, seed, *ABLATIONS.get(who, ()))
        seconds = cpu_seconds(partial(trainer.train, **budget))
        act, steps = acting(trainer.agent()), trainer.steps
    return {"score": score(task, act), "steps": steps, "seconds": seconds}


class Results:
    def __init__(self, options):
        self.options, self.path = options, options.results
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        self.known = {tuple(row["key"]): row for row in map(json.loads, lines)}

    def of(self, name, who, seed):
        key = (name, who, 0, 1.0) if who == "rule" else (name, who, seed, self.options.share)
        if key not in self.known:
            seconds = self.of(name, "recipe", seed)["seconds"] if who in ("release", "Stable-Baselines3") else None
            variables = os.environ | {"OMP_NUM_THREADS": "1"}
            if who == "release":
                variables["PYTHONPATH"] = str(self.options.release / "src")
            command = [sys.executable, __file__, "--run", json.dumps([*key, seconds])]
            done = subprocess.run(command, env=variables, check=True, stdout=subprocess.PIPE, text=True)
            self.known[key] = row = {"key": key, **json.loads(done.stdout.splitlines()[-1])}
            with self.path.open("a") as file:
                print(json.dumps(row), file=file)
        return self.known[key]


def shown(number):
    return f"{number:,.0f}" if abs(number) >= 1000 else f"{number:.4g}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--half", choices=HALVES, default="development")
    parser.add_argument("--only", nargs="+", default=[""], help="tasks whose name has one of these in it")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--share", type=float, default=1.0, help="of each task's budget")
    parser.add_argument("--ablate", nargs="*", choices=ABLATIONS, help="by default all")
    parser.add_argument("--peers", action="store_true", help="also run Stable-Baselines3")
    parser.add_argument("--release", type=Path)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--results", type=Path, default=Path("runs/suite.jsonl"))
    parser.add_argument("--run", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.run:
        print(json.dumps(run(*options.run)))
        return

    options.results.parent.mkdir(parents=True, exist_ok=True)
    results, seeds = Results(options), options.seeds
    tasks = [task for task in HALVES[options.half] if any(word in task.name for word in options.only)]
    others = [] if options.ablate is None else options.ablate or [*ABLATIONS]
    others += ["release"] * bool(options.release) + ["Stable-Baselines3"] * options.peers
    with ThreadPoolExecutor(options.jobs) as pool:
        for whos in (["recipe"], others):
            jobs = [(task.name, who, seed) for seed in seeds for task in tasks for who in whos]
            list(pool.map(lambda job: results.of(*job), jobs))

    print_head("Task", "Steps", "CPU s", "Rule", "Recipe", *others)
    for task in tasks:
        rows = {who: [results.of(task.name, who, seed) for seed in seeds] for who in ("recipe", *others)}
        steps, seconds = (statistics.median(row[key] for row in rows["recipe"]) for key in ("steps", "seconds"))
        rule = shown(results.of(task.name, "rule", 0)["score"]) if task.rule else ""
        scores = (" / ".join(shown(row["score"]) for row in each) for each in rows.values())
        print_row(task.name, f"{steps / 1e6:.2g}M", f"{seconds:.0f}", rule, *scores)


if __name__ == "__main__":
    main()
