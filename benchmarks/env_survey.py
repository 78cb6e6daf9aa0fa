"""How many of 30 pure-Python envs from other people's packages compile as they are.

They were chosen for variety, before any had met the compiler. Packages with two envs and then those with one, in the
order of the SHA-256 of their names, each went to the half with fewer envs so far, or on a tie to the development half.
The held-out half measures the compiler only while nothing in it is changed for the sake of those envs.

An env counts as compiled if it trains for 4,096 steps with no obstacle and under 5% of them in Python, and if 4,096
steps of random actions give Python's episodes. Times are the CPU's, from those random steps in a batch of 4.
Compiling is all that they cost beyond their steady rate.

    python benchmarks/env_survey.py --pip ../survey-envs | sh
    PYTHONPATH=../survey-envs python benchmarks/env_survey.py --half development
"""

import argparse
import json
import os
import random
import shlex
import statistics
import subprocess
import sys
from functools import partial
from importlib import import_module
from pkgutil import resolve_name
from unittest.mock import patch

import gymnasium
import numpy as np
from measure import cpu_seconds, print_head, print_row

import upswing as up
from upswing.envs.compiled.batch import CompiledEnvs
from upswing.envs.plain import PlainEnvs
from upswing.envs.rollout import Rollout
from upswing.nn.policy import Policy

ENVS, STEPS, ROLLOUTS, MOST_IN_PYTHON = 4, 256, 4, 0.05
ENTROPY = random.Random()


def by_id(name, **arguments):
    return lambda: gymnasium.make(name, **arguments)


def by_call(name, *arguments, **keywords):
    return lambda: resolve_name(name)(*arguments, **keywords)


def classic(name):
    import_module("gym_classics").register("gymnasium")
    return gymnasium.make(name)


def scalarised(name):
    package = import_module("mo_gymnasium")
    env = package.make(name)
    return package.wrappers.LinearReward(env, weight=np.ones(env.unwrapped.reward_space.shape))


def connect_four():
    package = import_module("connect_four_gymnasium")
    return package.ConnectFourEnv(opponent=import_module("connect_four_gymnasium.players").ChildPlayer())


def job_shop():
    instance = np.array([[[0, 1, 2, 3], [0, 2, 1, 3]], [[11, 3, 3, 12], [5, 16, 7, 4]]], np.int32)
    return import_module("graph_matrix_jsp_env.disjunctive_jsp_env").DisjunctiveGraphJspEnv(jsp_instance=instance)


def pickomino():
    sys.modules["loguru"] = None  # As when it is installed alone. Another package here brings this optional logger.
    return gymnasium.make("pickomino_env:Pickomino-v0")


def quantum_scheduling():
    package = import_module("qgym.envs.scheduling")
    machine = package.MachineProperties(n_qubits=2)
    machine.add_gates({"x": 2, "y": 2, "cnot": 4, "measure": 10})
    machine.add_same_start(["measure"])
    machine.add_not_in_same_cycle([("x", "y")])
    circuits = import_module("qgym.generators").WorkshopCircuitGenerator()
    return package.Scheduling(machine, max_gates=5, circuit_generator=circuits)


def trading():
    prices = import_module("gym_anytrading.datasets").STOCKS_GOOGL.rename(columns=str.lower)
    prices = prices.assign(feature_close=prices.close.pct_change(), feature_open=prices.open / prices.close).dropna()
    return gymnasium.make("gym_trading_env:TradingEnv", df=prices, positions=[-1, 0, 1], trading_fees=1e-4, verbose=0)


DEVELOPMENT = {
    "Buffalo": ("buffalo-gym==0.4.0", by_id("buffalo_gym:Buffalo-v0")),
    "BuffaloTrail": ("buffalo-gym==0.4.0", by_id("buffalo_gym:BuffaloTrail-v0")),
    "PerceptualDecision": ("neurogym==2.3.1", by_call("neurogym:make", "PerceptualDecisionMaking-v0")),
    "DawTwoStep": ("neurogym==2.3.1", by_call("neurogym:make", "DawTwoStep-v0")),
    "JacksCarRental": ("gym-classics==1.0.0", partial(classic, "JacksCarRental-v0")),
    "FourRooms": ("gym-classics==1.0.0", partial(classic, "FourRooms-v0")),
    "OilPump": ("uppaal-gym==1.0.1", by_id("uppaal_gym:OilPump-v0")),
    "CruiseControl": ("uppaal-gym==1.0.1", by_id("uppaal_gym:CruiseControl-v0")),
    "Pickomino": ("pickomino-env==1.4.1", pickomino),
    "Sailboat": ("gym-sailing==0.2.1", by_id("gym_sailing:Sailboat-v0")),
    "QuantumScheduling": ("qgym==0.3.1", quantum_scheduling),
    "Sokoban": (
        "safety-gridworlds-gymnasium==2.0.4",
        by_id("safety_gridworlds_gymnasium:safety_gridworlds/Sokoban-v0"),
    ),
    "Stocks": ("gym-anytrading==2.0.0", by_id("gym_anytrading:stocks-v0")),
    "SlidingPuzzle": ("sliding-puzzles==0.9.3", by_id("sliding_puzzles:SlidingPuzzles-v0", w=3, variation="onehot")),
    "Tetris": ("tetris-gymnasium==0.3.1", by_id("tetris_gymnasium.envs:tetris_gymnasium/Tetris")),
}
HELD_OUT = {
    "Snake": ("envpack==0.0.8", by_id("envpack:envpack/Snake-v0")),
    "Sudoku": ("envpack==0.0.8", by_id("envpack:envpack/Sudoku-v0")),
    "VMPacking": ("or-gymnasium==0.1.0", by_id("or_gymnasium:VMPacking-v0")),
    "Newsvendor": ("or-gymnasium==0.1.0", by_id("or_gymnasium:Newsvendor-v0")),
    "Fishwood": ("mo-gymnasium==1.3.2", partial(scalarised, "fishwood-v0")),
    "WaterReservoir": ("mo-gymnasium==1.3.2", partial(scalarised, "water-reservoir-v0")),
    "2048": ("gymnasium-2048==0.1.2", by_id("gymnasium_2048:gymnasium_2048/TwentyFortyEight-v0")),
    "SimpleGrid": ("gym-simplegrid==1.1.0", by_id("gym_simplegrid:SimpleGrid-8x8-v0")),
    "SearchRace": ("gymnasium-search-race==4.1.1", by_id("gymnasium_search_race:gymnasium_search_race/SearchRace-v3")),
    "SwingUp": ("gymnasium-cartpole-swingup==0.1.8", by_id("gymnasium_cartpole_swingup:CartPoleSwingUp-v0")),
    "Trading": ("gym-trading-env==0.3.5", trading),
    "TrafficControl": ("kaist-or-gym==0.1.15", by_id("kaist_or_gym:kaist-or/TrafficControlEnv-v0")),
    "ToyPricing": ("pricing-gym==0.2.0", by_id("pricing_gym:pricing_gym/ToyPricing-v0")),
    "ConnectFour": ("gymnasium-connect-four==1.3.5", connect_four),
    "JobShop": ("graph-matrix-jsp-env==0.3.2", job_shop),
}
SURVEY = {"development": DEVELOPMENT, "held-out": HELD_OUT}
DEPENDENCIES = (
    "jsp-vis==1.1.0",
    "loguru==0.7.3",
    "natsort==8.4.0",
    "plotly==7.1.0",
    "pydantic-settings==2.16.3",
    "python-dotenv==1.2.4",
)


@patch("numpy.random.bit_generator.randbits", ENTROPY.getrandbits)  # So that generators with no seed repeat too.
def play(make, *, compiled):
    """Random legal actions: what came of them, the seconds of a step and of all else, and the obstacle."""
    np.random.seed(0), random.seed(0), ENTROPY.seed(0)
    rng, record, seconds = np.random.default_rng(0), [], []
    batch = PlainEnvs([make() for _ in range(ENVS)], owned=True)
    batch = CompiledEnvs(batch, announce=False) if compiled else batch
    rollout = Rollout(Policy(batch.interface, up.Network(())), STEPS, ENVS)
    setting_up = cpu_seconds(partial(batch.reset, rollout, 0))
    for _ in range(ROLLOUTS):
        spent = cpu_seconds(partial(batch.begin, rollout)) if compiled else 0
        for t in range(STEPS):
            rollout.action[t] = rng.normal(size=rollout.action[t].shape)
            for column, logits in enumerate(rollout.actions.logit_slices):
                legal = rollout.legal[t][..., logits]
                rollout.action[t][..., column] = (rng.random(legal.shape) * legal).argmax(-1)
            spent += cpu_seconds(partial(batch.step, rollout, t))
        seconds.append(spent + (cpu_seconds(partial(batch.finish, rollout)) if compiled else 0))
        for array in (rollout.obs, rollout.pixels):
            record += [array[: STEPS + 1].copy(), array[STEPS + 1 :][rollout.ended]]
        record += [getattr(rollout, name).copy() for name in ("legal", "reward", "terminated", "truncated")]
        rollout.begin_next()
        if obstacle := compiled and batch.obstacle:
            break
    steady = statistics.median_low(seconds)
    return record, steady / (ENVS * STEPS), setting_up + sum(seconds) - steady * len(seconds), obstacle


def are_equal(ours, theirs):
    pairs = zip(ours, theirs, strict=True)
    return all(a.shape == b.shape and np.allclose(a, b, 2e-5, 2e-5, equal_nan=True) for a, b in pairs)


def train(make, rollouts, **options):
    """The share of the steps that Python played, and the obstacle."""
    trainer = up.Trainer(make, seed=0, num_envs=ENVS, rollout_steps=STEPS, threads=1, progress=False, **options)
    share = statistics.mean(trainer.step().get("python_steps", 1) for _ in range(rollouts))
    return share, getattr(trainer._batch, "obstacle", None)


def examine(make, python_only):
    """The cells of an env's row."""
    make().reset()  # Imports take time, and some draw random numbers.
    theirs, python, python_setup, _ = play(make, compiled=False)
    if python_only:
        train(make, 1, compile_env=False)
        repeats = are_equal(play(make, compiled=False)[0], theirs)
        return ["trains", "100%", "", "yes" if repeats else "no", f"{python * 1e6:.1f}", "", ""]
    ours, compiled, setup, obstacle = play(make, compiled=True)
    compiling = f"{max(setup - python_setup, 0):.2f}"
    share, obstacle = (1, obstacle) if obstacle else train(make, ROLLOUTS)
    if obstacle:
        return ["python", f"{share:.1%}", compiling, "", f"{python * 1e6:.1f}", "", " ".join(obstacle.split())]
    equal = are_equal(ours, theirs)
    result = "differs" if not equal else "compiled" if share < MOST_IN_PYTHON else "python"
    return [
        result,
        f"{share:.1%}",
        compiling,
        "yes" if equal else "no",
        f"{python * 1e6:.1f}",
        f"{compiled * 1e6:.1f}",
        "",
    ]


def examine_apart(half, name, python_only, seconds):
    command = [sys.executable, __file__, "--half", half, "--here", name, *["--python-only"] * python_only]
    variables = os.environ | {"OMP_NUM_THREADS": "1", "MPLBACKEND": "agg", "SDL_VIDEODRIVER": "dummy"}
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=seconds, env=variables)
    except subprocess.TimeoutExpired:
        return ["failed", *[""] * 5, f"no result in {seconds} s"]
    if done.returncode:
        return ["failed", *[""] * 5, f"exit {done.returncode}: {' '.join(done.stderr.splitlines()[-2:])}"]
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pip", metavar="FOLDER", help="print the command that installs the envs there")
    parser.add_argument("--half", choices=SURVEY, default="development")
    parser.add_argument("--only", metavar="NAME", nargs="+", help="these envs of that half")
    parser.add_argument("--here", metavar="NAME", help="one env in this process, with its warnings and tracebacks")
    parser.add_argument("--python-only", action="store_true", help="do not compile: compare Python with itself")
    parser.add_argument("--seconds", type=int, default=300, help="the time limit of each env")
    args = parser.parse_args()
    if args.pip:
        pins = sorted({pin for pin, _ in (DEVELOPMENT | HELD_OUT).values()})
        print(
            shlex.join(
                [sys.executable, "-m", "pip", "install", "--no-deps", "--target", args.pip, *pins, *DEPENDENCIES]
            )
        )
        return
    half = SURVEY[args.half]
    names = [args.here] if args.here else args.only or list(half)
    if not half.keys() >= set(names):
        parser.error(f"the {args.half} half has {', '.join(half)}")
    if args.here:
        print(json.dumps(examine(half[args.here][1], args.python_only)))
        return
    print_head("Env", "Result", "In Python", "Compiling, s", "Equal", "Python, µs", "Compiled, µs", "Obstacle")
    wanted, count = "trains" if args.python_only else "compiled", 0
    for name in names:
        cells = examine_apart(args.half, name, args.python_only, args.seconds)
        print_row(name, *cells)
        count += cells[0] == wanted
    print(f"\n{wanted.capitalize()}: {count} of {len(names)} ({count / len(names):.0%})")


if __name__ == "__main__":
    main()
