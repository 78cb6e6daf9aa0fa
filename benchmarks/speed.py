"""PPO's steps per second against Stable-Baselines3 and Rejax, with equal settings, on one core.

The contenders take turns, a few updates each, so that a change in the machine's speed falls on all of them. All
are in float32 but the one that says bf16, which is left out on a CPU without the instructions.

    python benchmarks/speed.py [--only mlp lstm pendulum] [--jax-python PATH] [--chart FILE]
"""

import argparse
import functools
import statistics

import numpy as np
import torch
from measure import ask_jax, cpu_seconds, median_seconds, print_head, print_row, use_one_core
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from workloads import PRECISIONS, WORKLOADS, make_trainer

import upswing as up
from upswing.compiler.codegen.lowering import lower
from upswing.compiler.graph.arrays import product
from upswing.compiler.graph.nodes import Leaf
from upswing.compiler.kernels.jit import aligned
from upswing.compiler.program import Program

SMALL = "mlp", "lstm", "pendulum"
TURN, EPISODES = 5, 50


class Ours:
    def __init__(self, work, engine="native", compile_env=True, precision="float32"):
        self.trainer = make_trainer(work, engine=engine, compile_env=compile_env, precision=precision)
        self.update, self.env = self.trainer.step, work.env

    def score(self):
        return up.evaluate(self.trainer.agent(), self.env, episodes=EPISODES).mean


class DenseFirst(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 64)
        self.layer = torch.nn.Linear(space.shape[0], 64)

    def forward(self, obs):
        return self.layer(obs).tanh()


class Given(BaseFeaturesExtractor):
    """The workload's own encoder."""

    def __init__(self, space, encoder):
        module = encoder(space)
        super().__init__(space, module(torch.zeros(1, *space.shape)).shape[1])
        self.module = module

    def forward(self, obs):
        return self.module(obs)


class StableBaselines:
    def __init__(self, work, device="cpu"):
        self.work, self.steps = work, work.envs * work.rollout_steps
        activation = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}[work.network.activation]
        kind, policy, shape = PPO, "MlpPolicy", {"activation_fn": activation, "net_arch": list(work.network.hidden)}
        if encoder := work.network.encoder:
            shape |= {"features_extractor_class": Given, "features_extractor_kwargs": {"encoder": encoder}}
            shape |= {"normalize_images": False}  # The encoder does.
        if work.network.memory:
            kind, policy = RecurrentPPO, "MlpLstmPolicy"
            shape = {"features_extractor_class": DenseFirst, "lstm_hidden_size": 64, "net_arch": []}
            shape |= {"shared_lstm": True, "enable_critic_lstm": False}
        self.model = kind(
            policy,
            make_vec_env(work.env, work.envs, seed=0),
            work.lr,
            n_steps=work.rollout_steps,
            batch_size=self.steps // work.minibatches,
            n_epochs=work.epochs,
            gamma=work.gamma,
            policy_kwargs=shape,
            seed=0,
            device=device,
        )

    def update(self):
        self.model.learn(self.steps, reset_num_timesteps=False)

    def score(self):
        return evaluate_policy(self.model, make_vec_env(self.work.env, 10, seed=0), EPISODES)[0]


def race(work):
    """Each contender's steps per second and final return, the peer first."""
    contenders = {
        "sb3-contrib" if work.network.memory else "Stable-Baselines3": StableBaselines(work),
        "Upswing": Ours(work),
        **{f"Upswing, {precision}": Ours(work, precision=precision) for precision in PRECISIONS[1:]},
        "Upswing, env left in Python": Ours(work, compile_env=False),
        "Upswing, torch engine": Ours(work, "torch"),
    }
    times = {name: [] for name in contenders}
    for _ in range(work.updates // TURN):
        for name, contender in contenders.items():
            times[name] += [cpu_seconds(contender.update) for _ in range(TURN)]
    steps = work.envs * work.rollout_steps
    results = {name: (steps / statistics.median(times[name][TURN:]), each.score()) for name, each in contenders.items()}
    return results, contenders["Upswing, env left in Python"].trainer


def arithmetic_per_step(work, policy):
    """Floating-point operations in the products of learning: forward and two backward, for each epoch."""
    return 2 * 3 * work.epochs * sum(weight.numel() for weight in policy.parameters() if weight.ndim == 2)


def product_peak():
    """The best rate of a float32 matrix product on this core, from NumPy's BLAS or from Upswing's own kernel."""
    rates = []
    for size in (64, 128, 256, 512):
        arrays = {name: aligned(size * size).reshape(size, size) for name in ("a", "b", "out")}
        once = lower({"out": product(Leaf("a", (size, size)), Leaf("b", (size, size)))}, {}).link(arrays).body
        ours, blas = median_seconds(Program(*[once] * 10).run, functools.partial(np.matmul, *arrays.values()))
        rates.append(2 * size**3 / min(ours / 10, blas))
    return max(rates)


def draw(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.75 * len(results)), layout="constrained")
    for axes, (name, rows) in zip(figure.subplots(len(results), squeeze=False)[:, 0], results.items(), strict=True):
        peer, rows = next(iter(rows.values()))[0], dict(sorted(rows.items(), key=lambda row: row[1][0]))
        colours = ["#0072b2" if label.startswith("Upswing") else "#999999" for label in rows]
        bars = axes.barh(list(rows), [speed for speed, _ in rows.values()], color=colours)
        axes.bar_label(bars, [f" {speed:,.0f} ({speed / peer:.3g}x)" for speed, _ in rows.values()])
        axes.set_title(f"{name}: env steps per second on one core", loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xmargin=0.25, frame_on=False)
        axes.tick_params(length=0)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SMALL, default=SMALL)
    parser.add_argument("--jax-python", help="the Python of a virtual environment that has Rejax")
    parser.add_argument("--chart", help="a picture to write")
    options = parser.parse_args()
    use_one_core()

    results, notes, peak = {}, [], 0.0
    print_head("Workload", "Trainer", "Steps/s", "Ratio", "Final return")
    for name in options.only:
        work = WORKLOADS[name]
        results[name], on_python = race(work)
        if name == "mlp" and options.jax_python:
            sizes = work.envs, work.rollout_steps, work.epochs, work.minibatches, work.updates, work.lr
            results[name]["Rejax, its own compiled env"] = tuple(ask_jax(options.jax_python, "rejax", *sizes))
        peer = next(iter(results[name].values()))[0]
        for trainer, (speed, score) in results[name].items():
            print_row(f"`{name}`", trainer, f"{speed:,.0f}", f"{speed / peer:.1f}x", f"{score:.0f}")

        rate = results[name]["Upswing"][0] * arithmetic_per_step(work, on_python.policy)
        peak = max(peak, product_peak())  # a slow spell of the machine must not lower it
        in_env = on_python._state.source.seconds["env"] / on_python.metrics["seconds"]
        notes.append((name, rate, in_env))
    print_head("Workload", "GFLOP/s", "Peak", "Share of peak", "Time in the Python env")
    for name, rate, in_env in notes:
        print_row(f"`{name}`", f"{rate / 1e9:.0f}", f"{peak / 1e9:.0f}", f"{rate / peak:.0%}", f"{in_env:.0%}")
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()
