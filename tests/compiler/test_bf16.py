"""Products in bf16, against torch's float32 on operands that were rounded beforehand.

A CPU without the instructions emulates them. So do the narrower ones that `test_rules.py` runs these tests for.
"""

import numpy as np
import pytest
import torch
from torch import nn

from tests.compiler.graphs import natively
from upswing.compiler.codegen.lowering import lower
from upswing.compiler.graph.nodes import Leaf, apply


def rounded(x):
    return x + (x.bfloat16().float() - x).detach()


class Between(nn.Module):
    """`layer`, hidden. What comes to it from either side is one multiplication, so no rounding can be tipped."""

    def __init__(self, layer, shape):
        super().__init__()
        self.layer, self.gain = layer, nn.Parameter(torch.randn(shape[1:]) / 100)
        self.head = nn.Linear(layer(torch.zeros(shape))[0].numel(), 1)

    def forward(self, x):
        return self.head(self.layer(x.float() * self.gain).flatten(1))

    def twin(self, x):
        y = torch.func.functional_call(self.layer, {"weight": rounded(self.layer.weight)}, rounded(x * self.gain))
        y.register_hook(rounded)
        return self.head(y.flatten(1))


def errors(module, forward, x):
    """Of the native result and gradients in bf16, each as a share of its largest entry."""
    module.zero_grad()
    expected = forward(x)
    expected.backward(slopes := torch.randn(expected.shape))
    result, gradients = natively(module, [x], slopes, bf16=True)
    pairs = [(result, expected.detach()), *((gradients[name], each.grad) for name, each in module.named_parameters())]
    return [np.abs(ours - theirs.numpy()).max() / theirs.abs().max().item() for ours, theirs in pairs]


LAYERS = {
    "whole vectors": (lambda: nn.Linear(64, 32, bias=False), (12, 64)),
    "ragged, with odd rows and outputs": (lambda: nn.Linear(38, 21, bias=False), (7, 38)),
    "one row": (lambda: nn.Linear(34, 18, bias=False), (1, 34)),
    "a sequence": (lambda: nn.Linear(32, 20, bias=False), (3, 6, 32)),
    "patches that overlap": (lambda: nn.Conv2d(4, 16, 3, padding=1, bias=False), (2, 4, 6, 5)),
    "odd channels and a stride": (lambda: nn.Conv2d(3, 18, 4, 2, bias=False), (3, 3, 11, 10)),
    "gaps and groups": (lambda: nn.Conv1d(24, 32, 3, 3, dilation=2, groups=2, bias=False), (2, 24, 17)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_hidden_layer_rounds_the_operands_of_its_three_products(name):
    make, shape = LAYERS[name]
    module, x = Between(make(), shape), torch.randint(256, shape, dtype=torch.uint8)
    assert max(errors(module, module.twin, x)) < 2e-5
    assert max(errors(module, module, x)) > 5e-4


KEPT = {
    "raw inputs": lambda: (Between(nn.Linear(64, 32), (4, 64)), 1000 + torch.randn(4, 64)),
    "whole numbers": lambda: (Between(nn.Linear(64, 32), (4, 64)), torch.randint(1000, 2000, (4, 64))),
    "few inputs": lambda: (Between(nn.Linear(30, 32), (4, 30)), torch.randint(256, (4, 30), dtype=torch.uint8)),
    "few outputs": lambda: (Between(nn.Linear(64, 15), (4, 64)), torch.randint(256, (4, 64), dtype=torch.uint8)),
    "the last layer": lambda: (nn.Sequential(nn.Linear(5, 64), nn.Tanh(), nn.Linear(64, 40)), torch.randn(4, 5)),
}


@pytest.mark.parametrize("name", KEPT)
def test_other_layers_stay_in_float32(name):
    module, x = KEPT[name]()
    assert max(errors(module, module, x)) < 2e-5


def test_rounding_is_torchs_on_ties_and_at_the_ends():
    ties = [1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8, 1 + 2**-8 + 2**-23, 2 - 2**-9]
    x = np.array([*ties, 0, 2**-126, 3.39e38, 3.4e38, np.inf, -np.inf, np.nan, 0], np.float32)
    x.view(np.uint32)[-1] = 0x7FFFFFFF  # Rounding up would carry this NaN into the sign.
    a, b = Leaf("a", x.shape), Leaf("b", x.shape)
    pairs = apply("bf16_pair", a, 0), apply("bf16_pair", 0, a)
    ways = [apply("bf16_multiply", a, b), *(apply("bf16_dot", pair, apply("bf16_pair", b, b)) for pair in pairs)]
    found = {k: np.zeros_like(x) for k in range(len(ways))}
    lower(dict(enumerate(ways)), {}).link({"a": x, "b": np.ones_like(x), **found}).body.run()
    for each in found.values():
        np.testing.assert_array_equal(each, torch.from_numpy(x).bfloat16().float())
