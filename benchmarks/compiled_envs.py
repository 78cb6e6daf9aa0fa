"""Unchanged envs, compiled and in Python: how fast they train, and how long compiling or giving up takes.

python benchmarks/compiled_envs.py [ENV ...]
"""

import argparse
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import cpu_seconds, median_seconds, print_head, print_row, use_one_core

import upswing as up
from upswing.base.overrides import pinned

ENVS = "CartPole-v1", "Pendulum-v1", "Taxi-v4", "inventory", "MinAtar/Breakout-v1", "tic-tac-toe", "Hopper-v5"
ENV_COUNT, STEPS = 256, 32


def source(name):
    if name == "inventory":
        return runpy.run_path(str(Path(__file__).parents[1] / "examples" / "inventory.py"))["InventoryEnv"]
    return "pettingzoo.classic.tictactoe.tictactoe:env" if name == "tic-tac-toe" else name


def trainer(name, compile_env, envs=ENV_COUNT):
    settings = pinned(up.PPO(epochs=2)), pinned(up.Network())
    sizes = {"num_envs": envs, "rollout_steps": STEPS, "threads": 1, "vector": "sync"}
    return up.Trainer(source(name), *settings, **sizes, seed=0, compile_env=compile_env, progress=False)


def seconds_to_compile(name):
    """What making a trainer costs beyond one that leaves the env in Python. The first loads all that both need."""
    trainer(name, False, 16).step()
    return cpu_seconds(lambda: trainer(name, "auto", 16)) - cpu_seconds(lambda: trainer(name, False, 16))


def in_a_new_process(name, cache):
    command, environment = [sys.executable, __file__, "--here", name], os.environ | {"NUMBA_CACHE_DIR": cache}
    return float(subprocess.run(command, env=environment, check=True, capture_output=True).stdout.split()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=ENVS)
    parser.add_argument("--here", help=argparse.SUPPRESS)
    given = parser.parse_args()
    use_one_core()
    if given.here:
        print(seconds_to_compile(given.here))
        return
    print_head("Env", "Steps/s in Python", "Compiled", "Ratio", "Compiling, s", "From the cache, s")
    with tempfile.TemporaryDirectory() as cache:
        in_a_new_process("Acrobot-v1", cache)  # Upswing's own kernels are no part of an env's cost.
        for name in given.envs:
            cold, cached = (in_a_new_process(name, cache) for _ in range(2))
            if (compiled := trainer(name, "auto")).env_engine == "python":
                print_row(name, "", "Gives up", "", f"{cold:.2f}", "")
                continue
            slow, fast = median_seconds(trainer(name, False).step, compiled.step, turns=5)
            rates = (f"{ENV_COUNT * STEPS / seconds:,.0f}" for seconds in (slow, fast))
            print_row(name, *rates, f"{slow / fast:.1f}x", f"{cold:.2f}", f"{cached:.2f}")


if __name__ == "__main__":
    main()
