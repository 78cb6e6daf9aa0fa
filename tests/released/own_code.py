"""The code that the saved runs were trained with, and which a run folder does not keep."""

from dataclasses import dataclass

from torch import nn

import upswing as up


def encoder(space):
    return nn.Sequential(nn.Linear(space.shape[0], 3), nn.Tanh())


@dataclass(frozen=True)
class CalmPPO(up.PPO):
    calm: float = 0.05

    def loss(self, samples):
        return super().loss(samples) + self.calm * samples.outputs.square().mean(-1)


def count_b(prompt, completion):
    return completion.split().count("b")


def length(prompt, completion):
    return len(completion.split())
