"""The share of training time that the always-on guards take, on compiled envs, where it is at its largest.

Each guard is timed where it runs. The check on the gradient's norm is left out, since clipping needs that norm anyway.

    python benchmarks/guards.py
"""

import time
from contextlib import ExitStack
from unittest.mock import patch

from measure import print_head, print_row, use_one_core
from workloads import WORKLOADS, make_trainer

from upswing.agents.sources import collector
from upswing.engines.native.engine import NativeEngine
from upswing.training import learner
from upswing.training.guards.stalls import HealthMonitor

GUARDS = [
    (collector, "check_rollout"),
    (NativeEngine, "snapshot"),
    (NativeEngine, "log_probs"),  # PPO asks for them only to measure how far an update moved the policy.
    (learner, "divergence"),
    (HealthMonitor, "see"),
]


def share(work, updates=320):
    step, spent = make_trainer(work).step, []

    def timed(function):
        def wrapper(*arguments, **options):
            began = time.perf_counter()
            result = function(*arguments, **options)
            spent.append(time.perf_counter() - began)
            return result

        return wrapper

    step()
    with ExitStack() as patches:
        for owner, name in GUARDS:
            patches.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
        began = time.perf_counter()
        for _ in range(updates):
            step()
        return sum(spent) / (time.perf_counter() - began)


if __name__ == "__main__":
    use_one_core()
    print_head("Workload", "Time in the guards")
    for name in ("mlp", "lstm", "pendulum"):
        print_row(f"`{name}`", f"{share(WORKLOADS[name]):.1%}")
