"""The lever game with a teacher: five agents learn to pull the lever of their id's rank among the five.

It uses `Communication` alone, as a layer in an ordinary torch model. Pass `--mute` for the control.
"""

import argparse

import torch
from torch import nn

from upswing import CommNet
from upswing.nn import Communication

POOL, LEVERS, WIDTH = 500, 5, 64


def draw_ids(games):
    return torch.rand(games, POOL).topk(LEVERS).indices


def score(pulls):
    """The authors' score: 1 when every lever is pulled, and 0.59 by chance."""
    distinct = nn.functional.one_hot(pulls, LEVERS).amax(1).sum(1)
    return ((distinct - 1) / (LEVERS - 1)).mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=12_000)
    parser.add_argument("--mute", action="store_true")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)

    talk = Communication(WIDTH, config=CommNet(hops=2, layers=2, nonlinearity="relu", share_hops=False))
    talk.muted = options.mute
    model = nn.Sequential(nn.Embedding(POOL, WIDTH), talk, nn.Linear(WIDTH, LEVERS))
    nn.init.normal_(model[0].weight, std=0.1)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=options.updates, pct_start=0.1)
    for _ in range(options.updates):
        ids = draw_ids(64)
        rank = ids.argsort(1).argsort(1)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(ids).flatten(0, 1), rank.flatten()).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        print(f"score over 10,000 games: {score(model(draw_ids(10_000)).argmax(-1)):.4f}")


if __name__ == "__main__":
    main()
