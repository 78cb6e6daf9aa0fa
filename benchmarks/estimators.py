"""The estimators and the UPGO loss against DI-engine, TorchRL and rlax, on one core, in float32.

    python benchmarks/estimators.py --ding FOLDER [--jax-python PATH]

FOLDER comes from `pip install --no-deps --target FOLDER DI-engine`. Its pins clash with ours, so only the files that
hold its UPGO functions are loaded, unchanged.
"""

import argparse
import importlib
import sys
import tracemalloc
from functools import partial
from pathlib import Path
from types import ModuleType

import torch
from measure import ask_jax, median_seconds, print_head, print_row, use_one_core
from torch.profiler import ProfilerActivity, profile
from torchrl.objectives.value import functional as torchrl

from upswing import returns
from upswing.compat import ding as ours


def load_ding(folder):
    """`ding.rl_utils.upgo`, without the rest of its package. Its wrapper for CUDA operators is off by default."""
    stand_ins = {
        "ding": {"__path__": []},
        "ding.rl_utils": {"__path__": [str(Path(folder, "ding", "rl_utils"))]},
        "ding.hpc_rl": {"hpc_wrapper": lambda **_: lambda function: function},
        "ding.torch_utils": {"to_tensor": torch.as_tensor},
    }
    for name, members in stand_ins.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(members)
    return importlib.import_module("ding.rl_utils.upgo")


def ms(seconds):
    return f"{seconds * 1e3:.3g}"


def compare_returns(theirs, steps, batch):
    rewards, values = torch.randn(steps, batch), torch.randn(steps + 1, batch)
    torch.testing.assert_close(
        ours.upgo_returns(rewards, values), theirs.upgo_returns(rewards, values), atol=1e-4, rtol=0
    )
    mine, peer, addition = median_seconds(
        lambda: ours.upgo_returns(rewards, values),
        lambda: theirs.upgo_returns(rewards, values),
        lambda: rewards + values[1:],
    )
    note = f"{mine / addition:.1f}x an addition of its inputs"
    print_row("`upgo_returns`", f"{steps}x{batch}", ms(mine), ms(peer), f"{peer / mine:.1f}x", note)


def compare_loss(theirs, steps, batch, actions):
    logits, action = torch.randn(steps, batch, actions, requires_grad=True), torch.randint(actions, (steps, batch))
    rhos, rewards, values = torch.rand(steps, batch), torch.randn(steps, batch), torch.randn(steps + 1, batch)

    def gradient(module):
        return torch.autograd.grad(module.upgo_loss(logits, rhos, action, rewards, values), logits)[0]

    torch.testing.assert_close(gradient(ours), gradient(theirs))
    mine, peer = median_seconds(lambda: gradient(ours), lambda: gradient(theirs))
    # NumPy reports to tracemalloc, and torch to its profiler. The sum is at least the peak.
    tracemalloc.start()
    gradient(ours)
    allocated = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as events:
        gradient(ours)
    allocated += sum(max(event.self_cpu_memory_usage, 0) for event in events.events())
    note = f"allocates {allocated / logits.nbytes:.2f} times the logits, gradient included"
    print_row(
        "`upgo_loss`, with backward", f"{steps}x{batch}x{actions}", ms(mine), ms(peer), f"{peer / mine:.1f}x", note
    )


def compare_estimators(steps, batch, jax_python):
    reward, value, next_value, log_pi, log_mu = torch.randn(5, steps, batch)
    terminated, truncated = torch.rand(2, steps, batch) < 0.01
    given = reward, value, next_value, terminated, truncated
    # TorchRL gets its own preferred layout, [B, T, 1].
    parts = value, next_value, reward, terminated | truncated, terminated
    theirs, logs = ([part.T[..., None].contiguous() for part in group] for group in (parts, (log_pi, log_mu)))
    ways = torchrl.generalized_advantage_estimate, torchrl.vec_generalized_advantage_estimate
    torch.testing.assert_close(
        returns.gae(*given, gamma=0.99, lam=0.95), ways[0](0.99, 0.95, *theirs)[0][..., 0].T, atol=1e-4, rtol=0
    )
    rlax = ask_jax(jax_python, "rlax", steps, batch) if jax_python else {}
    gae, *their_gaes = median_seconds(
        lambda: returns.gae(*given, gamma=0.99, lam=0.95), *(partial(way, 0.99, 0.95, *theirs) for way in ways)
    )
    rows = {
        "gae": (gae, min(their_gaes)),
        "vtrace": median_seconds(
            lambda: returns.vtrace(*given, log_pi - log_mu, gamma=0.99),
            lambda: torchrl.vtrace_advantage_estimate(0.99, *logs, *theirs),
        ),
    }
    for name, times in rows.items():
        print_row(f"`{name}`", f"{steps}x{batch}", *map(ms, times), ms(rlax[name]) if rlax else "not run")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ding", required=True)
    parser.add_argument("--jax-python", help="the Python of a virtual environment that has rlax")
    options = parser.parse_args()
    use_one_core()
    torch.manual_seed(0)
    theirs = load_ding(options.ding)

    print_head("Function", "Size", "Upswing, ms", "DI-engine, ms", "Ratio", "")
    for size in ((64, 32), (1024, 1024)):
        compare_returns(theirs, *size)
    for size in ((64, 32, 16), (256, 256, 256)):
        compare_loss(theirs, *size)
    print_head("Estimator", "Size", "Upswing, ms", "TorchRL, ms", "rlax, ms")
    for size in ((64, 32), (256, 256), (1024, 1024)):
        compare_estimators(*size, options.jax_python)


if __name__ == "__main__":
    main()
