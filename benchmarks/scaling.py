"""What Ray workers buy, and what they cost. Times here are wall time, since waiting is the point.

python tests/training/isolated.py benchmarks/scaling.py throughput|impala|cluster|costs
"""

import argparse
import os
import statistics
import tempfile
import time
from collections import Counter

import gymnasium
import ray
from ray.cluster_utils import Cluster as LocalNodes

import upswing as up
from upswing.agents.sources.ray.cluster import Cluster
from upswing.runs.folder import RunFolder

WAIT = 0.005


class Waiting(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(WAIT)
        return self.env.step(action)


def slow_cartpole() -> gymnasium.Env:
    return Waiting(gymnasium.make("CartPole-v1"))


def rate(objective: up.PPO | up.IMPALA, steps: int, **options) -> float:
    """Steps a second after the first update, learning included."""
    trainer = up.Trainer(slow_cartpole, objective, seed=0, progress=False, **options)
    trainer.step()
    before, began = trainer.steps, time.perf_counter()
    trainer.train(before + steps)
    seconds = time.perf_counter() - began
    trainer.close()
    return (trainer.steps - before) / seconds


def throughput() -> None:
    for objective in (up.PPO(), up.IMPALA()):
        one, eight = rate(objective, 2048, workers=1), rate(objective, 16_384, workers=8)
        print(f"{type(objective).__name__}: 1 worker {one:,.0f} steps/s, 8 workers {eight:,.0f}: {eight / one:.2f}x")
    plain, parallel = rate(up.PPO(), 2048), rate(up.PPO(), 16_384, vector="async")
    print(f"PPO: one process {plain:,.0f} steps/s, 16 subprocesses {parallel:,.0f}: {parallel / plain:.2f}x")


def learn_cartpole(seed: int, **options) -> up.Trainer:
    with tempfile.TemporaryDirectory() as run:
        trainer = up.Trainer("CartPole-v1", up.IMPALA(), seed=seed, workers=2, run_dir=run, progress=False, **options)
        trainer.train(300_000)
        lines = RunFolder.open(run).metrics()
    reached = next((f"{line['steps']:,}" for line in lines if line.get("return", 0) >= 475), "no")
    score = up.evaluate(trainer.agent(), "CartPole-v1", episodes=100).mean
    lags = [line["policy_lag"] for line in lines]
    print(
        f"seed {seed}: training return 475 at {reached} steps, final evaluation {score:.1f}, "
        f"mean lag {statistics.fmean(lags):.2f}, largest {max(line['policy_lag_max'] for line in lines)}"
    )
    return trainer


def impala() -> None:
    for seed in range(3):
        learn_cartpole(seed).close()


def cluster() -> None:
    nodes = LocalNodes()
    try:
        nodes.add_node(num_cpus=1, include_dashboard=False, node_ip_address="127.0.0.1")
        nodes.add_node(num_cpus=1, node_ip_address="127.0.0.1")
        trainer = learn_cartpole(0, ray_address=nodes.address)
        places = Counter(actor["Address"]["NodeID"] for actor in ray._private.state.actors().values())
        print(f"{len(ray.nodes())} nodes; workers on each: {list(places.values())}")
        trainer.close()
    finally:
        nodes.shutdown()


def costs() -> None:
    """The learner's CPU time for each update, its Ray threads included, split into learning and the rest."""
    for objective in (up.PPO(), up.IMPALA()):
        trainer = up.Trainer("CartPole-v1", objective, seed=0, workers=2, progress=False)
        for _ in range(3):
            trainer.step()
        collect, spent = trainer._state.source.collect, []

        def timed(*arguments, collect=collect, spent=spent):
            began = time.process_time()
            rollout = collect(*arguments)
            spent.append(time.process_time() - began)
            return rollout

        trainer._state.source.collect = timed
        before, began = trainer.steps, time.process_time()
        trainer.train(before + 60_000)
        total, steps = time.process_time() - began, trainer.steps - before
        trainer.close()
        print(
            f"{type(objective).__name__}: learning {1e6 * (total - sum(spent)) / steps:.1f} us a step; "
            f"{1e3 * statistics.fmean(spent) / 2:.2f} ms for each piece of {steps // len(spent) // 2} steps"
        )


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (throughput, impala, cluster, costs)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=jobs, nargs="+")
    chosen = parser.parse_args().what
    if "UPSWING_ISOLATED" not in os.environ:
        parser.error("run it through tests/training/isolated.py, which keeps Ray off the network")
    for what in chosen:
        if what == "cluster":
            cluster()
        else:
            private = Cluster.join(parser, None, 2)  # Held, so that Ray is not started anew for each trainer.
            jobs[what]()
            private.leave(parser)
