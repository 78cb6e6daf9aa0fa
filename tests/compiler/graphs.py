"""Runs any torch code through the native engine's recording, and compares it with autograd."""

import numpy as np
import torch

from upswing.compiler.graph.nodes import Leaf
from upswing.compiler.torch_frontend.passes import Pass, Work
from upswing.compiler.torch_frontend.watch import Watch
from upswing.compiler.torch_frontend.weights import Weights


class Given(torch.nn.Module):
    """`function` of weights of these shapes."""

    def __init__(self, function, *shapes):
        super().__init__()
        self.function, self.inputs = function, torch.nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, *others):
        return self.function(*self.inputs, *others)


def natively(module, inputs, slopes, example=torch.zeros_like, *, bf16=False):
    """`module(*inputs)`, and the gradients of its product with `slopes`. It is recorded on each input's `example`."""

    leaves = [Leaf(k, tuple(each.shape), each.numpy().dtype.str[1:]) for k, each in enumerate(inputs)]

    def describe(recording):
        result = recording.result(module(*map(recording.given, map(example, inputs), leaves)))
        return Work({"result": result}, {}, result, Leaf("slopes", result.shape))

    weights, result = Weights(module, bf16=bf16), np.full(slopes.shape, np.nan, np.float32)
    work = Pass(weights, describe, Watch(module))
    gradients = dict(zip(weights.named, weights.parts(np.zeros_like(weights.row)), strict=True))
    sums = np.zeros(len(work.sums), np.float32)
    linked = work.link(
        {"result": result, "slopes": slopes.numpy(), **{k: each.numpy() for k, each in enumerate(inputs)}}
        | {("gradient", name): part for name, part in gradients.items()}
        | {name: sums[k, ...] for k, name in enumerate(work.sums)}
    )
    linked.arena[:] = np.nan  # Nothing may be read before it is written.
    for program in linked[:4]:
        program.run()
    work.check(sums)
    return result, gradients


def assert_agrees(module, *inputs):
    expected = module.eval()(*(each.clone() for each in inputs)).float()
    slopes = torch.randn(expected.shape)
    if expected.requires_grad:
        expected.backward(slopes)
    result, gradients = natively(module, inputs, slopes)
    pairs = {"result": (result, expected.detach())}
    for name, weight in module.named_parameters():
        pairs[name] = gradients[name], torch.zeros_like(weight) if weight.grad is None else weight.grad
    for name, (ours, theirs) in pairs.items():
        scale = theirs.nan_to_num(0, 0, 0).abs().max().clamp(min=1).item()
        np.testing.assert_allclose(ours, theirs, atol=3e-5 * scale, rtol=2e-4, err_msg=name)
