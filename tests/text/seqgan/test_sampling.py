from collections import Counter

import numpy as np
import pytest
import torch

from upswing.compiler.kernels.tokens import draw
from upswing.text.seqgan import sampling
from upswing.text.seqgan.corpus import lengths_of


def drawn(logits, uniform, *, may_end=True, scale=1.0):
    token = np.empty(len(uniform), np.int64)
    rows = np.broadcast_to(np.float32(logits), (len(uniform), np.shape(logits)[-1])).copy()
    draw(rows, np.full(len(uniform), may_end), scale, np.float64(uniform), token)
    return token


def sampled(model, count, **options):
    return torch.cat(list(sampling.sample_chunks(model, count, np.random.default_rng(0), **options)), dim=1)


def assert_follows(samples, tokens, probabilities):
    """Each sequence's count is within four and a half standard deviations, and no other sequence occurs."""
    counts = Counter(map(tuple, samples.T.tolist()))
    found = torch.tensor([counts.pop(tuple(row), 0) for row in tokens.T.tolist()])
    expected = samples.shape[1] * probabilities
    assert not counts
    assert ((found - expected).abs() <= 4.5 * expected.sqrt() + 1).all()


@pytest.mark.parametrize("choices", [2, 16, 45, 5001])
@pytest.mark.parametrize(("may_end", "scale"), [(True, 1.0), (False, 2.5)])
def test_the_draw_inverts_the_cumulative_softmax(choices, may_end, scale):
    rng = np.random.default_rng(0)
    logits, uniform = 2 * rng.standard_normal((200, choices), np.float32) + 300, rng.random(200)
    token = drawn(logits, uniform, may_end=may_end, scale=scale)
    weights = np.exp(scale * (np.float64(logits) - 300))
    weights[:, 0] *= may_end
    above = (weights.cumsum(1) / weights.sum(1, keepdims=True))[range(200), token]
    below = above - (weights / weights.sum(1, keepdims=True))[range(200), token]
    assert ((below - 1e-5 <= uniform) & (uniform < above + 1e-5)).all()


def test_the_extreme_draws_are_never_impossible_tokens():
    logits = np.full(70, -np.inf)
    logits[[0, 21, 22, 40]] = 5, 0.1, 0.2, 0.3
    assert drawn(logits, [0, 1 - 2**-53, 1.001], may_end=False).tolist() == [21, 40, 40]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "fixed", "temperature"), [("lstm", False, 1.0), ("gru", False, 0.6), ("lstm", True, 1.7)]
)
def test_whole_sequences_follow_the_model(make_model, enumerate_all, cell, fixed, temperature):
    model = make_model(3, 3, cell=cell, fixed=fixed)
    tokens, probabilities = enumerate_all(model, temperature)
    assert probabilities.sum().item() == pytest.approx(1, abs=1e-5)
    torch.testing.assert_close(model.log_probs(tokens, temperature=temperature).sum(0).exp(), probabilities)
    assert_follows(sampled(model, 30_000, temperature=temperature), tokens, probabilities)


@pytest.mark.parametrize("prefix", [[2], [3, 1], [1, 3, 2]])
def test_a_prefix_conditions_the_rest(make_model, enumerate_all, prefix):
    model = make_model(3, 3)
    tokens, probabilities = enumerate_all(model)
    fits = (torch.tensor(prefix) == tokens[: len(prefix)].T).all(1)
    assert_follows(
        sampled(model, 10_000, prefix=prefix),
        tokens[:, fits],
        probabilities[fits] / probabilities[fits].sum(),
    )


def test_top_k_renormalises_over_the_likeliest_allowed_tokens(make_model, enumerate_all):
    model = make_model(6, 1)
    model.output.bias.data[0] = 30  # The barred end must not take up one of the k places.
    tokens, probabilities = enumerate_all(model)
    best, index = probabilities.topk(3)
    assert_follows(sampled(model, 10_000, top_k=3), tokens[:, index], best / best.sum())
    assert (sampled(model, 20, temperature=0) == tokens[0, index[0]]).all()


def test_an_ended_sequence_costs_no_more_steps(make_model):
    model, rows = make_model(3, 40), []
    model.output.bias.data[0] += 2
    model.cell.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    tokens = sampled(model, 100)
    assert sum(rows) == (lengths_of(tokens) + 1).clamp(max=40).sum() < 2000
    assert (tokens != 0).sum() == lengths_of(tokens).sum()
