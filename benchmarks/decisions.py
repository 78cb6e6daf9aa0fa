"""Limits against exact optima, the pointer against its rule, and rules as starting points. Each gets one core.

python benchmarks/decisions.py [--only limits sets rules] [--seeds 0 1 2] [--seconds 60]
"""

import argparse
import sys
import warnings
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import operations
from measure import print_head, print_row, use_one_core
from scipy.optimize import linprog

import upswing as up

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import dispatch
import inventory


class Tabular(gymnasium.Env):
    """A random decision problem of 12 steps, with costs that rise with the rewards. It shows its state and the time."""

    horizon = 12

    def __init__(self, problem=0, states=6, actions=3, costs=1):
        rng = np.random.default_rng(problem)
        self.moves = rng.dirichlet(np.full(states, 0.3), (states, actions))
        self.rewards = rng.random((states, actions))
        self.costs = 0.3 * self.rewards**2 + 0.2 * rng.random((costs, states, actions))  # Each is a chance.
        self.observation_space = gymnasium.spaces.MultiDiscrete([states, self.horizon + 1])
        self.action_space = gymnasium.spaces.Discrete(actions)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.t = 0
        return np.array([0, 0]), {}

    def step(self, action):
        reward = self.rewards[self.state, action]
        cost = self.np_random.random(len(self.costs)) < self.costs[:, self.state, action]
        self.state, self.t = self.np_random.choice(len(self.moves), p=self.moves[self.state, action]), self.t + 1
        return np.array([self.state, self.t]), float(reward), self.t == self.horizon, False, {"cost": cost}

    def optimum(self, gains, limits=None):
        """The most of `gains [S, A]` within the `limits`, and its costs: a linear program in the visits."""
        states, actions = self.rewards.shape
        leaves, arrives = np.repeat(np.eye(states), actions, 1), self.moves.reshape(-1, states).T
        flow = np.kron(np.eye(self.horizon), leaves) - np.kron(np.eye(self.horizon, k=-1), arrives)
        costs = np.tile(self.costs.reshape(len(self.costs), -1), self.horizon)
        bounds = () if limits is None else (costs, limits)
        best = linprog(-np.tile(gains.ravel(), self.horizon), *bounds, A_eq=flow, b_eq=np.eye(len(flow))[0])
        return -best.fun, costs @ best.x

    def limits(self):
        """Halfway from the costs of the most careful policy to those of the most rewarded."""
        return np.round((self.optimum(-self.costs.sum(0))[1] + self.optimum(self.rewards)[1]) / 2, 2)


def trained(env, seed, budget, network=None, **options):
    trainer = up.Trainer(env, network=network, seed=seed, progress=False, **options)
    trainer.train(**budget)
    return trainer.agent()


def limits(options):
    print_head("Problem", "Limits", "Optimum", "Return", "Costs", "Draws")
    for problem, count in enumerate((1, 1, 2, 2), options.first_problem):
        env = partial(Tabular, problem, costs=count)
        most = {f"cost/{k}": limit for k, limit in enumerate(env().limits().tolist())}
        agents = [trained(env, seed, {"total_steps": 1_000_000}, limits=most) for seed in options.seeds]
        played = [up.evaluate(agent, env, episodes=20_000, seed=1) for agent in agents]
        print_row(
            problem,
            " and ".join(map(str, most.values())),
            f"{env().optimum(env().rewards, list(most.values()))[0]:.2f}",
            ", ".join(f"{each.mean:.2f}" for each in played),
            ", ".join(" and ".join(f"{each.info_sum[name]:.2f}" for name in most) for each in played),
            sum(agent.draws for agent in agents),
        )


def sets(options):
    envs, budget = (dispatch.Dispatch, partial(dispatch.Dispatch, 20, 24)), {"seconds": options.seconds}
    print_head("Policy", "4 to 12 machines", "20 to 24, never seen")
    print_row("Earliest finish", *(scores([dispatch.earliest_finish], env) for env in envs))
    pointer = up.Network(entities=up.Entities("machines", pointer=True))
    agents = [trained(envs[0], seed, budget, pointer) for seed in options.seeds]
    print_row("Pointer", *(scores(agents, env) for env in envs))
    print_row("Default network", scores([trained(envs[0], seed, budget) for seed in options.seeds], envs[0]), "")


def rules(options):
    tasks = [(inventory.InventoryEnv, inventory.base_stock)]
    tasks += [(env, env.rule) for env in (operations.Storage, operations.Routing, operations.Perishables)]
    print_head("Problem", "Rule", "From it, one update", "From it, 300k steps", "From nothing, 300k steps")
    for env, rule in tasks:
        runs = ((1, rule), (300_000, rule), (300_000, None))
        agents = (
            [trained(env, seed, {"total_steps": n}, init_from=start) for seed in options.seeds] for n, start in runs
        )
        print_row(env.__name__, scores([rule], env), *(scores(each, env) for each in agents))


def scores(agents, env):
    return ", ".join(f"{up.evaluate(agent, env, episodes=300, seed=1).mean:,.1f}" for agent in agents)


def main():
    parts = {part.__name__: part for part in (limits, sets, rules)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--first-problem", type=int, default=10, help="the recipe was developed on 0 to 3")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    use_one_core()
    for name in options.only:
        parts[name](options)


if __name__ == "__main__":
    main()
