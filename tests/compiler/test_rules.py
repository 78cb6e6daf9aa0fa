"""Each operation against autograd, in values and gradients. Edge values are in `test_edges.py`."""

import math
import os
import random
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.compiler.graphs import Given, assert_agrees, natively
from upswing.compiler.kernels import processor
from upswing.compiler.torch_frontend.scan import scan

X, PICTURES = (3, 5, 19), (2, 4, 9, 11)
RECTIFIERS = "relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus", "hardswish"
SQUASHES = "softsign", "logsigmoid", "hardtanh", "hardsigmoid", "tanhshrink"


def written_in_place(x, y):
    out = torch.zeros(3, 5, 19)
    out[:, 1:3] = x[:, :2]
    out[..., ::2] += y[..., :10]
    out[0].mul_(2).sub_(y[0])
    out[x > 1] = 0.5
    return out


def two_states(x, w, first):
    def step(now, state):
        mixed = torch.tanh(now[0] + state[0] @ w)
        return (mixed * state[1],), (mixed + state[1].cumsum(1) / 9, state[0])

    (y,), last = scan(step, (x,), (first, first.square()))
    return y + last[0] * last[1]


def previous_input(x):
    return scan(lambda now, state: ((now[0] * state[0],), now), (x,), (torch.ones(5, 19),))[0][0]


def choice(x):
    return x.detach().argmax(-1)


# A function, and the shapes of its arguments.
OPERATIONS = {
    "arithmetic": (lambda x, y: (2 - x) * y / (y.abs() + 1.5) + torch.add(x, y, alpha=3) - 3 / x.exp(), X, (5, 1)),
    "powers": (lambda x, y: x**3 + x.abs() ** 1.5 + 2**y + (y * y + 1).rsqrt() + x.exp() ** y + x.exp() ** -2, X, X),
    "logarithms": (lambda x: x.abs().log() + x.abs().log1p() + x.expm1() + x.abs().log2() + x.abs().log10(), X),
    "waves": (lambda x: x.sin() * x.cos() + x.erf(), X),
    "hyperbolas": (lambda x: x.sinh() + x.cosh() + x.tanh().tan(), X),
    "factors": (lambda x: x.relu().prod(1, keepdim=True) + x.prod(2)[..., None] + x[0, :2, :2].prod(), X),
    "bilinear": (F.bilinear, X, (3, 5, 4), (7, 19, 4), (7,)),
    "softplus with a slope": (lambda x: F.softplus(x, beta=2), X),
    "rounding": (lambda x: x * (x.floor() + x.ceil() + x.round() + x.long() + x.sign()) + x % 0.7 + x.fmod(0.3), X),
    "comparisons": (lambda x, y: x * ((x > y) & ~(x <= 0) | (y >= 1) ^ (x.round() == 1)) + (x != y), X, X),
    "choices": (lambda x, y: x.where(y > 0, y).masked_fill(x > 1, 2) + x.maximum(y) + x.minimum(x) + x.isnan(), X, X),
    "clamps": (lambda x, y: x.clamp(-0.5, 0.7) + x.clamp(min=y) + (x / (y > -1)).nan_to_num(1, 2, 3).detach(), X, X),
    "mixes": (lambda x, y: torch.lerp(x, y, y.sigmoid()) + torch.addcmul(x, x, y, value=2), X, X),
    **{
        name: (lambda x, name=name: getattr(F, name)(x * torch.tensor([1.0, 5, 200])[:, None, None]), X)
        for name in (*RECTIFIERS, *SQUASHES)
    },
    "gelu by tanh": (lambda x: F.gelu(x, approximate="tanh"), X),
    "prelu and glu": (lambda x, a: F.glu(F.prelu(x, a)[..., 1:]), X, (5,)),
    "softmax": (lambda x: x.softmax(1) + x.log_softmax(-1) + x.logsumexp(0), X),
    "sums": (lambda x: x.sum(1, keepdim=True) + x.mean((0, 2))[:, None] + x.sum() + x.cumsum(1) + x.cumsum(2), X),
    "spreads": (lambda x: x.var(1) + x.std(1, unbiased=False) + x.norm(dim=1) + x.norm(1, dim=1), X),
    "extremes": (lambda x: x.amax(1) + x.round().add(x * 1e-12).max(1).values + x.min(1).values + x.argmin(1), X),
    "any and all": (lambda x: x[..., 0] * (x > 2).any(-1) + (x > -2).all(-1) + x.max() + x.argmax(), X),
    "normalize": (lambda x, y: F.normalize(x, dim=1) + F.cosine_similarity(x, y, 0), X, X),
    "losses": (lambda x, y: sum(f(x, y, reduction="none") for f in (F.mse_loss, F.huber_loss, F.smooth_l1_loss)), X, X),
    "cross entropy": (lambda x, y: F.cross_entropy(x, choice(y), reduction="none"), (7, 5), (7, 5)),
    "binary entropy": (lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid(), reduction="none"), X, X),
    "divergence": (lambda x, y: F.kl_div(x.log_softmax(-1), y.detach().softmax(-1), reduction="none"), X, X),
    "distributions": (lambda x, y: torch.distributions.Categorical(logits=x).log_prob(choice(y)), X, X),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (19,), w, b) + F.layer_norm(x, (5, 19)), X, (19,), (19,)),
    "rms norm": (lambda x, w: F.rms_norm(x, (19,), w), X, (19,)),
    "group norm": (lambda x, w, b: F.group_norm(x, 2, w, b), PICTURES, (4,), (4,)),
    "batch norm": (lambda x, w, b: F.batch_norm(x, b.detach(), w.detach().exp(), w, b), PICTURES, (4,), (4,)),
    "linear": (F.linear, (7, 2, 37), (70, 37), (70,)),
    "deep product": (torch.mm, (13, 1030), (1030, 33)),
    "wide product": (lambda x, w: (x @ w).tanh() @ w.T, (70, 300), (300, 260)),
    "products": (lambda x, y, v: x @ y.mT + (x @ v)[..., None] + v @ v, X, X, (19,)),
    "einsum": (lambda x, w: torch.einsum("bai,aoi->boa", x, w), X, (5, 7, 19)),
    "attention": (lambda q, k: F.scaled_dot_product_attention(q, k, k * 2, is_causal=True), PICTURES, PICTURES),
    "masked attention": (lambda q, k: F.scaled_dot_product_attention(q, k, k, q[..., :5] > 0.5), X, X),
    "conv1d": (lambda x, w: F.conv1d(x, w, None, 2, 3, 2), X, (7, 5, 3)),
    "conv2d": (lambda x, w, b: F.conv2d(x, w, b, (2, 1), (1, 2)), PICTURES, (18, 4, 3, 5), (18,)),
    "grouped conv2d": (lambda x, w: F.conv2d(x, w, padding="same", groups=2), PICTURES, (6, 2, 3, 3)),
    "max pools": (lambda x: F.max_pool2d(x + (x.round() - x).detach(), 3, 2, 1, ceil_mode=True), PICTURES),
    "mean pools": (lambda x: F.avg_pool2d(x, 2, 2, 1) + F.avg_pool2d(x, 2, 2, 1, True, False), PICTURES),
    "1-d pools": (lambda x: F.max_pool1d(x, 2) + F.avg_pool1d(x, 2), X),
    "adaptive pools": (lambda x: F.adaptive_avg_pool2d(x, (2, 3)) + F.adaptive_max_pool2d(x, (2, 3)), PICTURES),
    "padding": (lambda x: F.pad(x, (1, -2, 0, 3), value=2) + F.pad(x[..., 1:], (0, 0, 1, 2), "circular"), PICTURES),
    "mirrored padding": (lambda x: F.pad(x, (1, 2), "reflect") + F.pad(x, (2, 1), "replicate"), X),
    "upsampling": (lambda x: F.interpolate(x, scale_factor=2), PICTURES),
    "joins": (lambda x, y: torch.cat([x, y[:, :2], torch.stack(x.unbind(1)[::-1], 1)], 1), X, X),
    "splits": (lambda x: math.prod(x.split([4, 4, 4, 7], -1)[:3]) + x.chunk(5, -1)[1], X),
    "reshapes": (lambda x: x.permute(2, 0, 1).reshape(5, 57).T.flatten()[3:].view(6, 47).exp(), X),
    "repeats": (lambda x: x.repeat(2, 1, 2, 1).flip(1, 3) + x.repeat_interleave(2, 1).roll(2, 2), X),
    "triangles": (lambda x: x.tril(1) + x.diagonal(0, 1, 2)[..., None] + x.unfold(2, 3, 4).sum(-1)[..., :1], X),
    "gather": (lambda x, y: x.gather(2, y.detach().abs().long()[:2, :4]), X, X),
    "indexes": (lambda x, y: x[torch.arange(3), :, choice(y[:, 0]) - 19] + x[:, [0, 2, 2, 1, -1], 3], X, X),
    "index_select": (lambda x, y: x.index_select(2, choice(y).flatten()), X, X),
    "embedding": (lambda w, y: F.embedding(choice(y), w, padding_idx=4), (19, 21), (30, 19)),
    "embedding bag": (lambda w, y: F.embedding_bag(choice(y), w), (19, 21), X),
    "one-hot": (lambda w, y: F.one_hot(choice(y), 19).float().flatten(0, 1) @ w, (19, 21), X),
    "scatter": (
        lambda x, y: x.scatter(2, choice(y)[..., None], y[..., :1]).scatter_add(1, y.detach().abs().long(), y),
        X,
        X,
    ),
    "in place": (written_in_place, X, X),
    "no gradient": (lambda x: x * x.detach() + torch.no_grad()(torch.exp)(x) + x.data, X),
    "a loop": (two_states, X, (19, 19), (5, 19)),
    "a loop with no cycle": (previous_input, X),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_agrees_with_autograd(name):
    torch.manual_seed(0)
    function, *shapes = OPERATIONS[name]
    assert_agrees(Given(lambda *given: function(*(x * given[-1] for x in given[:-1])), *shapes), torch.ones(()))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Calling(nn.Module):
    def __init__(self, module, call):
        super().__init__()
        self.module, self.call = module, call

    def forward(self, x):
        return self.call(self.module, x)


def trained_batch_norm(width):
    norm = nn.BatchNorm1d(width)
    norm(torch.randn(9, width) * 3 + 1)
    return norm


def random_layer(rng, length, width):
    """For `[N, length, width]`."""
    out, kernel, shared = rng.choice([2, 6, 16, 22, 40, 66]), rng.randint(1, min(3, length)), nn.Linear(width, width)
    across = lambda module: Calling(module, lambda module, x: module(x.mT).mT)  # noqa: E731
    as_picture = lambda module, x: module(x.unflatten(2, (2, -1)).transpose(1, 2)).permute(0, 2, 3, 1).flatten(2)  # noqa: E731
    return rng.choice(
        [
            lambda: nn.Linear(width, out, bias=rng.random() < 0.7),
            lambda: nn.Linear(width, out).requires_grad_(False),
            lambda: nn.utils.parametrizations.weight_norm(nn.Linear(width, out)),
            lambda: Residual(shared, nn.Tanh(), shared),
            lambda: rng.choice([nn.ReLU(), nn.GELU(), nn.SiLU(), nn.ELU(), nn.Softmax(1), nn.Dropout()]),
            lambda: rng.choice([nn.LayerNorm, nn.RMSNorm])(width, eps=0.01),
            lambda: across(trained_batch_norm(width)),
            lambda: across(nn.Conv1d(width, out, kernel, rng.randint(1, 2), rng.randint(0, 1))),
            lambda: across(rng.choice([nn.MaxPool1d, nn.AvgPool1d])(kernel)),
            lambda: Calling(nn.Conv2d(2, rng.choice([2, 4]), 3, rng.randint(1, 2), 1), as_picture),
            lambda: Calling(
                rng.choice([nn.LSTM, nn.GRU, nn.RNN])(width, out),
                lambda rnn, x: rnn(x[:, :3].transpose(0, 1))[0].transpose(0, 1),
            ),
            lambda: Calling(nn.GRUCell(width, width), lambda cell, x: x * cell(x[:, 0], x[:, -1])[:, None]),
            lambda: Calling(nn.MultiheadAttention(width, 2, batch_first=True), lambda heads, x: heads(x, x, x)[0]),
            lambda: nn.TransformerEncoderLayer(width, 2, out, layer_norm_eps=0.01, batch_first=True),
            lambda: Calling(shared, lambda dense, x: torch.cat([dense(x), x.amax(1, keepdim=True) - x], rng.side)),
            lambda: Calling(None, lambda _, x: x.mT.reshape(x.shape)),
        ]
    )()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_MODULES", "8"))))
def test_a_random_module_agrees_with_autograd(seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    rng.side, x = rng.choice([1, 2]), torch.randn(rng.choice([1, 3, 17]), rng.randint(1, 7), rng.choice([4, 18, 32]))
    module = nn.Sequential()
    for _ in range(rng.randint(2, 5)):
        module.append(random_layer(rng, *module.eval()(x).shape[1:]))
    assert_agrees(module, x)


def test_an_index_out_of_range_raises_as_it_does_in_torch():
    with pytest.raises(IndexError, match=r"out of range \(test_rules.py, line \d+\)"):
        natively(
            Given(lambda table, index: F.embedding(index, table), (4, 3)), [torch.tensor([1, 4])], torch.ones(2, 3)
        )


# The tiles of the widest are planned here even without AVX-512, and LLVM then halves their vectors.
WIDTHS = {
    4: {"NUMBA_CPU_NAME": "nehalem", "NUMBA_CPU_FEATURES": "+sse4.2"},
    8: {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"},
    16: {},
}
AT_WIDTH = """
import sys, pytest
from upswing.compiler.kernels import processor
if {width} == 16:
    processor.WIDTH, processor.REGISTERS = 16, 32
assert processor.WIDTH == {width}
sys.exit(pytest.main())
"""


@pytest.mark.slow
@pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs x86 with AVX2")
@pytest.mark.parametrize("width", [width for width in WIDTHS if width != processor.WIDTH])
def test_other_vector_widths_give_the_same_results(width):
    """Arm's are 128 bits wide. The other tests run at this machine's own width."""
    chosen = "agrees_with_autograd or good_to_rounding or transpose or test_bf16"
    arguments = "-q", "-o", "addopts=", "-k", chosen, __file__, "tests/compiler/test_kernels.py"
    arguments += ("tests/compiler/test_bf16.py",)
    command = [sys.executable, "-c", AT_WIDTH.format(width=width), *arguments]
    done = subprocess.run(command, env=os.environ | WIDTHS[width], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
