"""Users' cells of many forms, through time and across resets, against autograd."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import upswing as up
from tests import toys
from tests.engines import test_native
from upswing.engines.native.engine import NativeEngine
from upswing.engines.torch.engine import TorchEngine

SIZE = 12


class Cell(nn.Module):
    output_size = SIZE

    def __init__(self, step, state, make_layers):
        super().__init__()
        self.step, self.state, self.layers = step, state, nn.ModuleList(make_layers())

    def initial_state(self):
        return tuple(part.clone() for part in self.state)

    def forward(self, x, state):
        y, *state = self.step(x, *state, *self.layers)
        return y, tuple(state)


def normed_lstm(x, h, c, gates, norm):
    i, f, g, o = norm(gates(torch.cat([x, h], -1))).chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return (h := o.sigmoid() * F.layer_norm(c, (SIZE,)).tanh()), h, c


def stacked_lstm(x, h, c, lstm):
    y, (h, c) = lstm(x[None], (h.transpose(0, 1).contiguous(), c.transpose(0, 1).contiguous()))
    return y[0], h.transpose(0, 1), c.transpose(0, 1)


def window(x, past, heads):
    past = torch.cat([past[:, 1:], x[:, None]], 1)
    return heads(x[:, None], past, past, need_weights=False)[0][:, 0], past


def fast_weights(x, matrix, project):
    query, key, value = project(x).chunk(3, -1)
    matrix = 0.9 * matrix + key.softmax(-1)[:, :, None] * value[:, None]
    return torch.einsum("nk,nkv->nv", query, matrix), matrix


def picture(x, h, convolution):
    h = convolution(torch.cat([x.view(-1, 1, 3, 4), h], 1)).tanh()
    return F.max_pool2d(h, 3, 1, 1).mean(1).flatten(1), h


def counting(x, h, age, table):
    h = (x + h * table(age.clamp(max=3))).tanh()
    return h, h, age + 1


def ring(x, past, place, mix):
    past = past.roll(1, 1).clone()
    past[:, 0] = mix(x + past[:, -1]).tanh()
    return past[torch.arange(len(x)), place % 3], past, (place + 1) % 5


def untouched(x, kept, last):
    return x * kept + last, kept, x.detach()


ZEROS, COUNT = torch.zeros(SIZE), torch.zeros((), dtype=torch.long)
CELLS = {
    normed_lstm: ((ZEROS, ZEROS), lambda: [nn.Linear(2 * SIZE, 4 * SIZE), nn.LayerNorm(4 * SIZE)]),
    stacked_lstm: ((torch.zeros(2, SIZE),) * 2, lambda: [nn.LSTM(SIZE, SIZE, 2)]),
    window: ((torch.zeros(5, SIZE),), lambda: [nn.MultiheadAttention(SIZE, 3, batch_first=True)]),
    fast_weights: ((torch.eye(SIZE),), lambda: [nn.Linear(SIZE, 3 * SIZE)]),
    picture: ((torch.zeros(2, 3, 4),), lambda: [nn.Conv2d(3, 2, 3, padding=1)]),
    counting: ((ZEROS, COUNT), lambda: [nn.Embedding(4, SIZE)]),
    ring: ((torch.zeros(3, SIZE), COUNT), lambda: [nn.Linear(SIZE, SIZE)]),
    untouched: ((torch.linspace(0, 1, SIZE), ZEROS), list),
}


@pytest.mark.slow
@pytest.mark.parametrize("step", CELLS, ids=lambda step: step.__name__)
def test_a_cell_acts_and_learns_as_on_torch(step):
    policy = toys.policy(up.Network((SIZE,), memory=lambda _: Cell(step, *CELLS[step]), shared=True))
    rollout = toys.random_rollout(policy, test_native.STEPS, 5)
    for part in rollout.state:
        part[:] = abs(part)
    pair = NativeEngine(policy), TorchEngine(copy.deepcopy(policy)), rollout
    test_native.assert_gradients_agree(*pair, up.PPO())
    test_native.test_acting_agrees(pair, greedy=False)
