"""What an objective written by a user costs, and optionally the stock one's speed against another checkout's.

python benchmarks/objectives.py [--against OTHER]
"""

import argparse
import dataclasses
import multiprocessing
import statistics
import sys
from unittest.mock import patch

ROUNDS, UPDATES = 15, 8


def serve(source, name, own, pipe):
    """Time a few updates whenever asked. Each side has a process, since they may be different Upswings."""
    sys.path[:0] = [f"{source}/src", f"{source}/benchmarks"] if source else []
    import measure
    import torch
    from workloads import WORKLOADS, make_trainer

    import upswing as up

    @dataclasses.dataclass(frozen=True)
    class Own(up.PPO):
        def loss(self, samples):
            ratio, advantage = (samples.log_prob - samples.old_log_prob).exp(), samples.targets["advantage"]
            surrogate = torch.minimum(ratio * advantage, ratio.clamp(1 - self.clip, 1 + self.clip) * advantage)
            error = (samples.value - samples.targets["return"]).square()
            return self.value_weight * error - surrogate - self.entropy_weight * samples.entropy

    measure.use_one_core()
    work = WORKLOADS[name]
    with patch.object(up, "PPO", Own if own else up.PPO):
        trainer = make_trainer(work)
    while pipe.recv():
        seconds = measure.cpu_seconds(lambda: [trainer.step() for _ in range(UPDATES)])
        pipe.send(UPDATES * work.envs * work.rollout_steps / seconds)


def speeds(name, sides):
    """Each side's steps a second, and the median of its ratio to the first side's. They take turns."""
    context, pipes, rounds = multiprocessing.get_context("spawn"), [], []
    for source, own in sides:
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(source, name, own, theirs)).start()
        theirs.close()  # So that a side's death is an error here, and no endless wait.
        pipes.append(ours)
    for _ in range(1 + ROUNDS):
        rounds.append([pipe.send(True) or pipe.recv() for pipe in pipes])
    for pipe in pipes:
        pipe.send(False)
    return [
        (
            statistics.median(each[side] for each in rounds[1:]),
            statistics.median(each[side] / each[0] for each in rounds[1:]),
        )
        for side in range(len(sides))
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", help="Another checkout, which runs its own form of each workload.")
    against = parser.parse_args().against
    for name in ("mlp", "lstm", "pendulum"):
        stock, own, *other = speeds(name, [(None, False), (None, True), *([(against, False)] if against else [])])
        line = f"{name}: stock {stock[0]:,.0f} steps/s; a user's PPO {own[1]:.0%} of that"
        print(line + "".join(f"; stock is {1 / ratio:.0%} of the other checkout" for _, ratio in other), flush=True)


if __name__ == "__main__":
    main()
