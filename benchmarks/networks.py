"""Other networks on one core: users' modules and memories against stock ones, and CNNs against Stable-Baselines3.

The two sides of a row take turns. Memory is the peak of a process of its own, above what its imports took.
Stable-Baselines3 is always in float32.

    python benchmarks/networks.py [--only "own trunk" board ...]
"""

import argparse
import multiprocessing
import resource
import statistics

from measure import cpu_seconds, print_head, print_row, use_one_core
from speed import StableBaselines
from torch import nn
from workloads import PRECISIONS, WORKLOADS, make_trainer, with_network


class OwnTrunk(nn.Sequential):
    """The stock dense layers, as a user would write them."""

    def __init__(self, space):
        super().__init__(nn.Linear(space.shape[0], 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())


class OwnCell(nn.Module):
    """The same for the stock GRU."""

    output_size = 64

    def __init__(self, input_size):
        super().__init__()
        self.cell = nn.GRUCell(input_size, 64)

    def initial_state(self):
        return (self.cell.bias_hh.new_zeros(64),)

    def forward(self, x, state):
        output = self.cell(x, state[0])
        return output, (output,)


WORKLOADS |= {
    "own trunk": with_network("mlp", hidden=(), encoder=OwnTrunk),
    "own cell": with_network("lstm", memory=OwnCell),
    **{memory: with_network("lstm", memory=memory) for memory in ("gru", "mingru", "lru", "gtrxl")},
}

PEER = "Stable-Baselines3"
AGAINST = {
    "own trunk": "mlp",
    "own cell": "gru",
    "gtrxl": "lstm",
    "mingru": "gru",
    "lru": "lstm",
    "board": PEER,
    "atari": PEER,
}
LEAST_TURNS, SECONDS = 3, 4


def updater(name, side, precision):
    """One update of the workload `name`, or of what it is measured against."""
    if side == PEER:
        return StableBaselines(WORKLOADS[name]).update
    return make_trainer(WORKLOADS[side], engine="auto", precision=precision).step


def serve(name, side, precision, pipe):
    use_one_core()
    before, update = peak_megabytes(), updater(name, side, precision)
    while pipe.recv():
        pipe.send((cpu_seconds(update), peak_megabytes() - before))


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def race(name, precision):
    """Both sides' seconds for each update after the first, and their memory."""
    context, pipes = multiprocessing.get_context("fork"), []
    for side in (name, AGAINST[name]):
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(name, side, precision, theirs)).start()
        theirs.close()  # So that a side's death is an error here, and no endless wait.
        pipes.append(ours)
    turns = []
    while len(turns) <= LEAST_TURNS or sum(seconds for turn in turns[1:] for seconds, _ in turn) < SECONDS:
        turns.append([pipe.send(True) or pipe.recv() for pipe in pipes])
    for pipe in pipes:
        pipe.send(False)
    return [[seconds for seconds, _ in turn] for turn in turns[1:]], [memory for _, memory in turns[-1]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=AGAINST, default=list(AGAINST))
    names = parser.parse_args().only
    print_head("Workload", "Precision", "Steps/s", "MB", "Against", "Steps/s", "MB", "Ratio")
    rows = [(name, each) for name in names for each in (PRECISIONS if AGAINST[name] == PEER else PRECISIONS[:1])]
    for name, precision in rows:
        (times, memory), work = race(name, precision), WORKLOADS[name]
        ours, theirs = (work.envs * work.rollout_steps / statistics.median(each) for each in zip(*times, strict=True))
        ratio = statistics.median(other / own for own, other in times)
        figures = [f"{figure:,.0f}" for figure in (ours, memory[0], theirs, memory[1])]
        print_row(f"`{name}`", precision, *figures[:2], AGAINST[name], *figures[2:], f"{ratio:.2f}x")


if __name__ == "__main__":
    main()
