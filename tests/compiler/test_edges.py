"""Every rule against torch on edge values, in each dtype, at sizes 0 and 1, and with each keyword.

The engine gives torch's values, and torch's gradients wherever those are finite, or it refuses.
"""

import inspect
import itertools
import math
import warnings

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.compiler.graphs import Given, natively
from upswing.compiler.torch_frontend.rules import RULES, UnsupportedError

aten, INF, NAN = torch.ops.aten, math.inf, math.nan
ORDINARY = [0.0, -0.0, 1, -1, 2, 3, 4, -4, 0.2, -0.2, 0.5, -0.5, 0.7, 2.5, 6, 20]
EXTREME = [0.0, -0.0, 1, -1, 0.2, -3, 1e-17, -1e-17, 88.5, -100, 2**24, 1e20, -1e20, INF, -INF, NAN]
WHOLE = [0, 1, -1, 2, 3, -3, 4, -4, 5, 7, -7, 8, 50, -50, 999, 1000]
LARGE = [1, -1, 3, 50, 20011, 4097, -4097, 2**24 - 1, 1 - 2**24, 2**23, 2, 5, 7, 9, 11, 13]
SIDE = len(ORDINARY)
ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"  # It may turn a NaN into 0, where torch's plain one does not.


def fixed(x, *shape):
    """Weights that are the same at each call."""
    return torch.arange(math.prod(shape)).reshape(shape).cos().to(x.dtype)


def chosen(x, dim=-1):
    """Indexes along `dim` that depend on the data, and collide."""
    return (x > 0.3).long() * (x.shape[dim] - 1)


def picture(x):
    return x.reshape(2, 2, 8, 8)


def marked(x):
    """It shows what is not finite, but sends no gradient to it: which of a window's NaNs gets one is of no account."""
    return x.nan_to_num(77, 88, 99)


def spread(function):
    return [
        lambda x: function(x),
        lambda x: function(x, 0),
        lambda x: function(x, -1, keepdim=True),
    ]


def spread_over_several(function):
    return [*spread(function), lambda x: function(x, (-1, 0)), lambda x: function(x, ())]


def with_numbers(function, *numbers):
    return [lambda x, y: function(x, y), *(lambda x, number=number: function(x, number) for number in numbers)]


def variance_and_mean(*arguments, **options):
    """Their sum, since torch's running mean makes NaN of an infinity or not, by its place."""
    return torch.add(*torch.var_mean(*arguments, **options))


def attention(x, y, **options):
    return F.scaled_dot_product_attention(picture(x), picture(y), picture(y), **options)


# The rules whose results are torch's to the last bit, each with functions of one or two matrices that call it.
EXACT = {
    **{name: [lambda x, name=name: getattr(x, name)()] for name in ("abs", "neg", "relu", "sign", "reciprocal")},
    **{name: [lambda x, name=name: getattr(x, name)()] for name in ("floor", "ceil", "trunc", "round", "clone")},
    **{name: [lambda x, name=name: getattr(x, name)()] for name in ("isnan", "isinf", "logical_not")},
    **{name: with_numbers(getattr(torch, name), 0.2, 3) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    **{name: with_numbers(getattr(torch, name), 0.2, -3) for name in ("fmod", "remainder")},
    **{name: with_numbers(getattr(torch, name)) for name in ("logical_and", "logical_or", "logical_xor")},
    **{name: with_numbers(getattr(torch, name)) for name in ("maximum", "minimum")},
    **{name: with_numbers(getattr(torch, name), 0.5) for name in ("clamp_min", "clamp_max")},
    **{
        name: [lambda x, y, name=name: getattr(torch, name)(x > 0, y > 0)]
        for name in ("bitwise_and", "bitwise_or", "bitwise_xor")
    },
    "bitwise_not": [lambda x: ~(x > 0)],
    "add": [*with_numbers(torch.add, 3), lambda x, y: x.add(y, alpha=-2), lambda x: (x * 10 + -6).floor()],
    "sub": [*with_numbers(torch.sub, 0.2), lambda x, y: x.sub(y, alpha=2)],
    "rsub": [lambda x: 3 - x, lambda x: torch.rsub(x, 3, alpha=2)],
    "mul": [*with_numbers(torch.mul, 0, 0.2), lambda x: x * 20011 % 50, lambda x: 1 / (x * -1)],
    "div": [
        *with_numbers(torch.div, 0.2),
        *with_numbers(lambda x, y: x.div(y, rounding_mode="floor"), 0.2, -3),
        *with_numbers(lambda x, y: x.div(y, rounding_mode="trunc"), 0.2, -3),
    ],
    "floor_divide": with_numbers(lambda x, y: (x // y).detach(), 0.2, -3),
    "where": [lambda x, y: x.where(y > 0, y), lambda x: x.where(x > 0, 2)],
    "masked_fill": [lambda x, y: x.masked_fill(y > 0, 2.7)],
    "fill": [lambda x: x.clone().fill_(-2.7), lambda x, y: x.clone().fill_(y.flatten()[-1].to(x.dtype))],
    "zero": [lambda x: x.clone().zero_()],
    "copy": [lambda x, y: (x > 0).long().copy_(y), lambda x, y: (x > 0).copy_(y[:1], non_blocking=True)],
    "_to_copy": [
        *(lambda x, dtype=dtype: x.to(dtype, copy=True) for dtype in (torch.float32, torch.int32, torch.bool)),
        lambda x: 1 / x.to(torch.int64, copy=True),
    ],
    "clamp": [
        lambda x: x.clamp(-0.5, 2),
        lambda x: x.clamp(3, 1),
        lambda x, y: x.clamp(y),
        lambda x, y: x.clamp(max=y),
        lambda x, y: marked(x.clamp(y, y.flip(-1))),
        lambda x, y: marked(x.clamp(y, y + 0)),
    ],
    "hardtanh": [lambda x: F.hardtanh(x), lambda x: F.hardtanh(x, 0, 2.5)],
    "leaky_relu": [lambda x: F.leaky_relu(x), lambda x: F.leaky_relu(x, -2)],
    "nan_to_num": [lambda x: x.nan_to_num(), lambda x: x.nan_to_num(1, 2, 3), lambda x: x.nan_to_num(0, 0, 0)],
    **{name: spread_over_several(getattr(torch, name)) for name in ("amax", "amin", "any", "all")},
    **{name: spread(getattr(torch, name)) for name in ("max", "argmax", "argmin")},
    "min": [*spread(torch.min), lambda x: 1 / x.abs().min(0).values],
    "cat": [lambda x, y: torch.cat([x, y[:0], y]), lambda x, y: torch.cat([x, y > 0], -1)],
    "stack": [lambda x, y: torch.stack([x, y]), lambda x, y: torch.stack([x, y], -1)],
    "flip": [lambda x: x.flip(-1), lambda x: x.flip(0, 1)],
    "repeat": [lambda x: x.repeat(2, 1, 3)],
    "constant_pad_nd": [lambda x: F.pad(x, (1, 0)), lambda x: F.pad(x, (2, -1, 0, 1), value=-2.7)],
    "gather": [lambda x, y: x.gather(-1, chosen(y)), lambda x, y: x.gather(0, chosen(y, 0)[:3, :2])],
    "index_select": [
        lambda x, y: x.index_select(-1, chosen(y)[0].int()),
        lambda x: x.index_select(1, torch.tensor(x.shape[1] // 2)),
        lambda x, y: x.index_select(0, chosen(y, 0).max()),
    ],
    "index": [
        lambda x, y: x[chosen(y, 0) - x.shape[0]],
        lambda x, y: x[torch.arange(x.shape[0]), -chosen(y)[:, 0]],
        lambda x, y: x[:1][torch.arange(1), chosen(y)[0]],
        lambda x, y: x[:, None][chosen(y, 0), :, chosen(y)[0]],
    ],
    "embedding": [lambda x, y: F.embedding(chosen(y, 0), x), lambda x, y: F.embedding(chosen(y, 0), x, padding_idx=-1)],
    "scatter": [
        lambda x, y: x.scatter(-1, chosen(y), 2.7),
        lambda x, y: x.scatter(0, chosen(y, 0)[:1], y.detach()),
        lambda x, y: torch.zeros_like(x).scatter(1, chosen(y)[:, :1], y[:, :1]),
    ],
    "max_pool2d_with_indices": [
        lambda x: marked(F.max_pool2d(picture(x), 2)),
        lambda x: marked(F.max_pool2d(picture(x), (3, 2), 2, 1, (1, 2), ceil_mode=True)),
    ],
    "adaptive_max_pool2d": [lambda x: marked(F.adaptive_max_pool2d(picture(x), (3, 2)))],
}
# The same for those that round in their own way.
ROUNDED = {
    **{name: [lambda x, name=name: getattr(x, name)()] for name in ("exp", "expm1", "log", "log1p", "log2", "log10")},
    **{name: [lambda x, name=name: getattr(x, name)()] for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: [lambda x, name=name: getattr(x, name)()] for name in ("sqrt", "rsqrt", "sigmoid", "erf")},
    "hardsigmoid": [lambda x: F.hardsigmoid(x)],
    "hardswish": [lambda x: F.hardswish(x)],
    "hardshrink": [lambda x: F.hardshrink(x), lambda x: F.hardshrink(x, 2)],
    "_prelu_kernel": [lambda x, y: F.prelu(x, y[0])],
    "xlogy": [*with_numbers(torch.xlogy, 0, 2), lambda x: torch.xlogy(x, x), lambda x: torch.xlogy(0, x)],
    "huber_loss": [
        lambda x, y: F.huber_loss(x, y),
        lambda x, y: F.huber_loss(x, y, reduction="none", delta=2.0),
    ],
    "smooth_l1_loss": [
        lambda x, y: F.smooth_l1_loss(x, y, reduction="sum", beta=0.5),
        lambda x, y: F.smooth_l1_loss(x, y, reduction="none"),
    ],
    "_euclidean_dist": [
        lambda x, y: torch.cdist(x.round(), x.round() + (y > 9), compute_mode="use_mm_for_euclid_dist")
    ],
    "silu": [lambda x: F.silu(x)],
    "mish": [lambda x: F.mish(x)],
    "log_sigmoid_forward": [lambda x: F.logsigmoid(x)],
    "softplus": [lambda x: F.softplus(x), lambda x: F.softplus(x, 2, 1)],
    "elu": [lambda x: F.elu(x), lambda x: aten.elu(x, 2, 3, 0.5)],
    "celu": [lambda x: F.celu(x), lambda x: F.celu(x, 2), lambda x: F.celu(x, -2)],
    "gelu": [lambda x: F.gelu(x[:, ::2]), lambda x: F.gelu(x, approximate="tanh")],
    "pow": [
        *with_numbers(torch.pow, 0, 1, 2, 3, 4, 0.5, -1, -2, 1.5),
        lambda x: x.clamp(min=-9) ** -0.5,  # At -inf torch's value is NaN, and its slope that of 0.
        lambda x: 2.0**x,
        lambda x: 0.0**x,
    ],
    "lerp": [lambda x, y: x.lerp(y, 0.2), lambda x, y: x.lerp(y, 1), lambda x, y: x.lerp(y, (y > 0) * 0.9)],
    "addcmul": [lambda x, y: x.addcmul(x, y), lambda x, y: x.addcmul(x, y, value=-2)],
    "addcdiv": [lambda x, y: x.addcdiv(x, y), lambda x, y: x.addcdiv(x, y, value=-2)],
    "sum": [
        *spread_over_several(torch.sum),
        *(lambda x, dtype=dtype: x.detach().sum(1, dtype=dtype) for dtype in (torch.long, torch.bool)),
    ],
    "mean": [*spread_over_several(torch.mean), lambda x: x.mean(1, dtype=torch.float32)],
    "prod": [*spread(torch.prod)[1:], lambda x: x[:2, :2].prod(), lambda x: x.prod(1, dtype=torch.float32)],
    "cumsum": [lambda x: x.cumsum(0), lambda x: x.detach().cumsum(-1, dtype=torch.long)],
    **{
        name: [*spread(function), lambda x, function=function: function(x, 1, correction=0.5)]
        for name, function in {"var": torch.var, "std": torch.std, "var_mean": variance_and_mean}.items()
    },
    "linalg_vector_norm": [
        *spread(lambda x, *dim, **options: torch.linalg.vector_norm(x, 2, *dim, **options)),
        *(lambda x, order=order: torch.linalg.vector_norm(x, order, 1) for order in (1, INF)),
    ],
    "logsumexp": [lambda x: x.logsumexp(0), lambda x: x.logsumexp((0, -1), keepdim=True)],
    "_softmax": [lambda x: x.softmax(0), lambda x: x.softmax(-1, dtype=torch.float32)],
    "_log_softmax": [lambda x: x.log_softmax(0), lambda x: x.log_softmax(-1)],
    "_safe_softmax": [lambda x: aten._safe_softmax(x, -1), lambda x: aten._safe_softmax(x, 0, torch.float32)],
    "mm": [lambda x, y: x.T @ y],
    "bmm": [lambda x, y: x[:, None] @ y[:, :, None]],
    "mv": [lambda x, y: x @ y[0]],
    "dot": [lambda x, y: x[-1] @ y[0]],
    "addmm": [lambda x, y: torch.addmm(x[:, :1], x, y.T), lambda x, y: torch.addmm(x[:, :1], y, y.T, beta=0, alpha=2)],
    "baddbmm": [lambda x, y: torch.baddbmm(x[:, :1, None], x[:, None], y[:, :, None], beta=2, alpha=-1)],
    "scatter_add": [
        lambda x, y: x.scatter_add(-1, chosen(y), y),
        lambda x, y: x.scatter_add(0, chosen(y, 0)[:2], y.detach()),
    ],
    "native_layer_norm": [lambda x: F.layer_norm(x, x.shape[1:]), lambda x, y: F.layer_norm(x, x.shape, y, y, 0.5)],
    "native_group_norm": [lambda x, y: F.group_norm(picture(x), 2, y[0, 2:4], y[0, :2], 0.5)],
    "convolution": [
        lambda x: F.conv2d(picture(x), fixed(x, 3, 2, 1, 1)),
        lambda x, y: F.conv2d(picture(x), fixed(x, 4, 1, 2, 3), y[0, :4], (2, 1), (1, 0), (1, 2), 2),
    ],
    "avg_pool2d": [
        lambda x: F.avg_pool2d(picture(x), 2),
        lambda x: F.avg_pool2d(picture(x), 3, 2, 1, True, False),
        lambda x: F.avg_pool2d(picture(x), (3, 2), 2, 1, True, divisor_override=5),
    ],
    "_adaptive_avg_pool2d": [lambda x: F.adaptive_avg_pool2d(picture(x), (3, 2))],
    ATTENTION: [
        lambda x, y: attention(x, y, is_causal=True),
        lambda x, y: attention(x, y, attn_mask=picture(x) > 1, scale=0.1),
    ],
}
CASES = EXACT | ROUNDED

# What each rule refuses, and a word of its reason.
REFUSED = {
    "smooth_l1_loss": [(lambda x: aten.smooth_l1_loss(x, x, 0, 0.0), "beta=0")],
    "round": [(lambda x: x.round(decimals=1), "decimals=")],
    "scatter": [
        (lambda x: x.scatter(1, chosen(x), 2, reduce="add"), "reduce="),
        (lambda x: x.scatter(1, chosen(x), x), "collide"),
    ],
    "gather": [(lambda x: x.gather(1, chosen(x), sparse_grad=True), "sparse_grad=")],
    "embedding": [
        (lambda x: F.embedding(chosen(x), x, scale_grad_by_freq=True), "rescaled"),
        (lambda x: F.embedding(chosen(x), x, sparse=True), "sparse"),
    ],
    "_to_copy": [
        *((lambda x, name=name: x.to(getattr(torch, name)), name) for name in ("float64", "float16", "bfloat16")),
        *((lambda x, name=name: x.to(getattr(torch, name)), name) for name in ("uint8", "int8", "int16")),
        (lambda x: x.to("meta"), "device"),
    ],
    "lt": [(lambda x: x < torch.full((SIDE,), 0.2, dtype=torch.float64), "float64")],
    "sum": [(lambda x: x.sum(dtype=torch.float64), "float64")],
    "mul": [(lambda x: (x > 0).long() * 2**23 * 3, "16,777,216"), (lambda x: x.long() * 2**25, "16,777,216")],
    "pow": [(lambda x: 2 ** x.long(), "whole numbers")],
    "bitwise_and": [(lambda x: x.long() & 3, "whole numbers")],
    "linalg_vector_norm": [(lambda x: x.norm(3), "order 3")],
    "convolution": [(lambda x: F.conv_transpose2d(picture(x), fixed(x, 2, 2, 1, 1)), "transposed")],
    ATTENTION: [(lambda x: attention(x, x, dropout_p=0.5), "random")],
}


def pairs(values, dtype):
    """Two matrices, whose entries meet in every pair of `values`."""
    row = torch.tensor(values, dtype=torch.float64).to(dtype)
    places = torch.arange(SIDE)
    return row[(places[:, None] + places) % SIDE], row.expand(SIDE, SIDE).clone()


def sprinkled(seed):
    """Few enough extremes that some rows and columns have none, or one alone, or nothing else."""
    rng = np.random.default_rng(seed)
    x, y = rng.choice(np.float32(ORDINARY), (2, SIDE, SIDE))
    x[rng.integers(8, size=12), rng.integers(8, size=12)] = [NAN, INF, -INF] * 4
    x[-1, : SIDE if seed % 2 else 0] = -INF
    return torch.from_numpy(x), torch.from_numpy(y)


FLOATS = pairs(ORDINARY, torch.float32)
DRAWS = {
    "ordinary": FLOATS,
    "extreme": pairs(EXTREME, torch.float32),
    **{f"sprinkled {seed}": sprinkled(seed) for seed in range(2)},
    "int64": (pairs(WHOLE, torch.int64)[0], pairs([each or 9 for each in WHOLE], torch.int64)[1]),
    "large int64": pairs(LARGE, torch.int64),
    "int32 and float32": (pairs(WHOLE, torch.int32)[0], FLOATS[1]),
    "bool": tuple(each > 0 for each in FLOATS),
    "one entry": tuple(each[3:4, 5:6].clone() for each in FLOATS),
    "no entry": tuple(each[:, :0].clone() for each in FLOATS),
    "no axis": tuple(each[3, 5].clone() for each in FLOATS),
}
MUST_RUN = "ordinary", "extreme", "sprinkled 0", "sprinkled 1"
# Where sums of such numbers overflow or cancel, the result is that of one order of adding, and none is the right one.
ORDERED = {
    *("sum", "mean", "prod", "cumsum", "var", "std", "var_mean", "mm", "bmm", "mv", "dot", "addmm", "baddbmm"),
    *("scatter_add", "native_layer_norm", "native_group_norm", "convolution", "avg_pool2d"),
    *("_adaptive_avg_pool2d", "_euclidean_dist"),
}
# Of 0 and -0, torch's extremes give either, by their place in a vector. What is placed among zeros is added to them.
EITHER_ZERO = {
    *("maximum", "minimum", "clamp", "clamp_min", "clamp_max", "max", "min", "amax", "amin"),
    *("max_pool2d_with_indices", "adaptive_max_pool2d", "constant_pad_nd", "scatter"),
}


def as_module(function, operands):
    """Its floats are weights, so that they have gradients. Also gives its other operands."""

    def call(*given):
        weights, others = iter(given[: len(floats)]), iter(given[len(floats) :])
        results = function(*(next(weights if each.is_floating_point() else others) for each in operands))
        if isinstance(results, torch.Tensor):
            return results
        return torch.cat([each.flatten().float() for each in results])

    floats = [each for each in operands if each.is_floating_point()]
    module = Given(call)
    module.inputs.extend(each.clone() for each in floats)
    return module, [each for each in operands if not each.is_floating_point()]


def differences(name, function, operands):
    """None if torch itself raises."""
    module, others = as_module(function, operands)
    try:
        expected = module(*others)
    except (RuntimeError, IndexError, ValueError, AssertionError):
        return None
    slopes = torch.rand(expected.shape, generator=torch.Generator().manual_seed(0)) + 0.5
    if expected.requires_grad:
        expected.backward(slopes)
    result, gradients = natively(module, others, slopes, torch.clone)
    is_exact = name in EXACT or not expected.is_floating_point()
    found = {"result": unlike(result, expected.detach().float().numpy(), 0 if is_exact else 1e-5)}
    if is_exact and not (name in EITHER_ZERO and expected.is_floating_point()):
        signs = (np.copysign(each == 0, each) for each in (result, expected.detach().float().numpy()))
        found["sign of 0"] = unlike(*signs, 0)
    for key, weight in module.named_parameters():
        wanted = np.zeros(weight.shape, np.float32) if weight.grad is None else weight.grad.numpy()
        found[key] = unlike(np.where(np.isfinite(wanted), gradients[key], wanted), wanted, 1e-4)
    return {key: each for key, each in found.items() if each}


def unlike(ours, theirs, tolerance):
    wrong = ~np.isclose(ours, theirs, tolerance, tolerance * 10, equal_nan=True)
    return [(np.argwhere(wrong)[0].tolist(), ours[wrong][0], theirs[wrong][0], wrong.sum())] if wrong.any() else []


def operands_of(function, draw):
    count = sum(each.default is each.empty for each in inspect.signature(function).parameters.values())
    return DRAWS[draw][:count]


def test_every_rule_has_cases():
    assert set(CASES) == set(RULES)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_rule_gives_what_torch_gives_or_refuses(name, monkeypatch):
    rule, calls, wrong = RULES[name], [], {}
    signature = inspect.signature(rule)

    def noted(*arguments, **options):
        calls.append(signature.bind(*arguments, **options).arguments)
        return rule(*arguments, **options)

    monkeypatch.setitem(RULES, name, noted)
    warnings.simplefilter("ignore")  # torch's own, such as on the variance of one entry.
    for (number, function), draw in itertools.product(enumerate(CASES[name]), DRAWS):
        if (name in ORDERED and draw == "extreme") or (name == ATTENTION and draw in MUST_RUN[1:]):
            continue
        try:
            found = differences(name, function, operands_of(function, draw))
        except UnsupportedError as error:
            found = error.what if draw in MUST_RUN and "whole numbers" not in error.what else None
        if found or (found is None and draw == "ordinary"):
            wrong[number, draw] = found
    for function, reason in REFUSED.get(name, ()):
        with pytest.raises(UnsupportedError, match=reason):
            natively(*as_module(function, FLOATS[:1]), torch.ones(()))
    assert not wrong, "\n".join(f"{key}: {each}" for key, each in wrong.items())

    assert calls
    for keyword in signature.parameters.values():
        if keyword.default is not keyword.empty and (name, keyword.name) != (ATTENTION, "dropout"):
            assert any(call.get(keyword.name, keyword.default) != keyword.default for call in calls), keyword


# These have no rule, and are recorded in torch's own parts or in a substitute's.
COMPOSED = {
    **{
        name: lambda x, name=name: getattr(torch, name)(x)
        for name in ("frac", "logit", "isposinf", "nansum", "count_nonzero", "tril", "trace", "diff")
    },
    **{name: lambda x, name=name: getattr(F, name)(x) for name in ("softshrink", "softsign", "glu", "normalize")},
    **{name: with_numbers(getattr(torch, name))[0] for name in ("logaddexp", "isclose", "ldexp", "dist")},
    "threshold": lambda x: F.threshold(x, 0.5, 2),
    "bucketize": lambda x: torch.bucketize(x, torch.tensor([-1, 0, 0.2, 3]), right=True),
    "cosine_similarity": lambda x, y: F.cosine_similarity(x, y),
    "binary_cross_entropy": lambda x, y: F.binary_cross_entropy_with_logits(x, y, reduction="none"),
    "cross_entropy": lambda x, y: F.cross_entropy(x, chosen(y)[:, 3], reduction="none", label_smoothing=0.1),
    "embedding_bag": lambda x, y: F.embedding_bag(chosen(y, 0), x),
    "bits": lambda x: x.abs().log2().floor(),
    "digits": lambda x: (x * 50).abs().log10().floor(),
    "a mean of ones": lambda x: (x < 99).float().repeat(1, 3)[:, :41].mean(1) == 1,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPOSED)
def test_an_operation_in_parts_gives_what_torch_gives(name):
    for draw in MUST_RUN:
        assert differences(name, COMPOSED[name], operands_of(COMPOSED[name], draw)) == {}, draw


def test_an_operation_that_is_unlike_its_parts_is_refused():
    with pytest.raises(UnsupportedError, match="the operation sinc"):
        differences("sinc", torch.sinc, FLOATS[:1])


LOOKUPS = {
    "embedding": lambda x, at: F.embedding(at, x),
    "gather": lambda x, at: x.gather(0, at[:, None]),
    "index": lambda x, at: x[at],
    "index_select": lambda x, at: x.index_select(0, at),
    "scatter": lambda x, at: x.scatter(0, at[:, None], 1),
    "scatter_add": lambda x, at: x.scatter_add(0, at[:, None], x[:2, :1]),
    "one_hot": lambda x, at: F.one_hot(at, 4) * x[0, 0],
}


@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.parametrize("index", [4, -5, -1, 1000])
def test_an_index_is_out_of_range_where_it_is_in_torch(name, index):
    module, at = Given(LOOKUPS[name], (4, 3)), torch.tensor([1, index])
    slopes = torch.ones(module(at * 0).shape)
    try:
        expected = module(at)
    except (IndexError, RuntimeError):
        with pytest.raises(IndexError, match="out of range"):
            natively(module, [at], slopes)
    else:
        np.testing.assert_array_equal(natively(module, [at], slopes)[0], expected.detach())
