import numpy as np
import pytest
import torch

from upswing.text.baselines import kl_penalties
from upswing.text.seqgan.corpus import resized
from upswing.text.seqgan.rewards import advantages, generator_loss, token_rewards
from upswing.text.seqgan.sampling import sample


def rewards_of(model, tokens, score, completions):
    return token_rewards(model, tokens, score, completions=completions, rng=np.random.default_rng(0))


def gradient(loss, model):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])


def uneven_score(tokens):
    """It depends on every position and on the length, and is far from zero."""
    return 3 + (tokens * torch.arange(1, len(tokens) + 1)[:, None]).sum(0).float().sin()


@pytest.mark.parametrize(("batch", "length", "completions"), [(2, 3, 2), (3, 3, 3), (2, 3, 0), (5, 4, 3)])
def test_each_row_gets_the_scores_of_its_own_completions(make_model, monkeypatch, batch, length, completions):
    monkeypatch.setattr("upswing.text.seqgan.rewards.CHUNK_ROWS", 7)  # A prefix's completions then straddle chunks.
    model, sizes = make_model(6, length, fixed=True), []
    tokens = sample(model, batch, np.random.default_rng(0))
    tokens[0] = torch.arange(1, batch + 1)

    def first_token(tokens):
        sizes.append(tokens.shape[1])
        return tokens[0]

    assert rewards_of(model, tokens, first_token, completions).tolist() == [tokens[0].tolist()] * length
    assert max(sizes) <= 7
    assert sum(sizes) == batch + batch * (length - 1) * completions


@pytest.mark.parametrize(
    ("length", "fixed", "cell", "score"),
    [(2, True, "lstm", lambda tokens: (tokens[1] == 2).float()), (4, False, "gru", uneven_score)],
)
def test_rewards_match_exact_enumeration(make_model, enumerate_all, length, fixed, cell, score):
    model = make_model(2, length, fixed=fixed, cell=cell)
    tokens, probabilities = enumerate_all(model)
    same_prefix = (tokens[:, :, None] == tokens[:, None, :]).cumprod(0) * probabilities.detach()
    exact = (same_prefix * score(tokens)).sum(-1) / same_prefix.sum(-1) * model.chosen(tokens)
    torch.testing.assert_close(rewards_of(model, tokens, score, 3000).float(), exact, atol=0.05, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("completions", "baseline"), [(0, True), (1, True), (3, True), (2, False)])
def test_the_estimated_gradient_is_the_exact_one(make_model, enumerate_all, completions, baseline):
    model = make_model(2, 3)
    every, probabilities = enumerate_all(model)
    exact = gradient(-probabilities @ (uneven_score(every) - 3), model)

    def score(tokens):
        return uneven_score(tokens) - (0 if baseline else 3)

    tokens = sample(model, 60_000, np.random.default_rng(1))
    chosen, weights = model.chosen(tokens), rewards_of(model, tokens, score, completions)
    if baseline:
        weights = advantages(weights, chosen, completed=completions > 0)
    estimate = gradient(generator_loss(model.log_probs(tokens), weights, chosen), model)
    assert (estimate - exact).norm() < 0.04 * exact.norm()


def test_the_baseline_has_no_bias_even_in_a_batch_of_two(make_model, enumerate_all):
    model = make_model(2, 2)
    every, probabilities = enumerate_all(model)
    exact, mean = gradient(-probabilities @ uneven_score(every), model), 0
    for pair in torch.cartesian_prod(*[torch.arange(every.shape[1])] * 2):
        tokens = every[:, pair]
        chosen = model.chosen(tokens)
        weights = advantages(rewards_of(model, tokens, uneven_score, 0), chosen, completed=False)
        estimate = gradient(generator_loss(model.log_probs(tokens), weights, chosen), model)
        mean = mean + probabilities[pair].prod().detach() * estimate
    torch.testing.assert_close(mean, exact)


def test_the_kl_penalty_has_the_gradient_of_the_exact_kl(make_model, enumerate_all):
    model, reference = make_model(2, 3), make_model(2, 3, seed=1)
    ours, theirs = enumerate_all(model)[1], enumerate_all(reference)[1].detach()
    exact = gradient(ours @ (ours / theirs).log(), model)
    tokens = sample(model, 60_000, np.random.default_rng(1))
    chosen, log_probs = model.chosen(tokens), model.log_probs(tokens)
    costs = kl_penalties((log_probs - reference.log_probs(tokens)).detach(), chosen)
    assert (gradient(generator_loss(log_probs, -costs, chosen), model) - exact).norm() < 0.04 * exact.norm()


@pytest.mark.parametrize("rows", [[[1, 0], [2, 0]], [[1, 0, 0], [2, 1, 2]]])
def test_more_padding_changes_neither_loss_nor_gradient(make_model, rows):
    model, results = make_model(2, 3), []
    for steps in (len(rows[0]), 4, 9):
        tokens = resized(torch.tensor(rows).T, steps)
        chosen = model.chosen(tokens)
        weights = advantages(rewards_of(model, tokens, uneven_score, 2), chosen, completed=True)
        losses = model.loss(tokens), generator_loss(model.log_probs(tokens), weights, chosen)
        results.append([(loss, gradient(loss, model)) for loss in losses])
    torch.testing.assert_close(results[1:], results[:1] * 2)
    assert all(slope.any() for _, slope in results[0])


@pytest.mark.parametrize("completions", [0, 3])
def test_a_constant_reward_gives_no_advantage(make_model, completions):
    model, tokens = make_model(2, 4), torch.tensor([[1, 0, 0, 0], [2, 1, 2, 2]]).T
    rewards = rewards_of(model, tokens, lambda tokens: torch.full(tokens.shape[1:], 7.0), completions)
    assert not advantages(rewards, model.chosen(tokens), completed=completions > 0).any()
