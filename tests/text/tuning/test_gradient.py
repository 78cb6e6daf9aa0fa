"""The sampler against plain transformers, and the objective against every completion that a tiny model can write."""

import itertools

import numpy as np
import pytest
import torch

from upswing.lm.codec import Codec
from upswing.text import Tuning
from upswing.text.tuning import weights
from upswing.text.tuning.objective import ClippedLoss, advantages, token_weights
from upswing.text.tuning.sampler import Completions, PretrainedHead, Sampler

PROMPTS = [[1, 4, 2, 2, 3], [3], [2, 1]]


def plain_log_probs(model, prompt, tokens, temperature=1.0):
    logits = model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(tokens)), tokens]


def plain_table(model, completions, temperature):
    columns = zip(completions.owner, completions.tokens.T, strict=True)
    table = [plain_log_probs(model, completions.prompts[owner], row.tolist(), temperature) for owner, row in columns]
    return torch.stack(table, 1) * completions.valid


def gradient(model):
    flat = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])
    model.zero_grad()
    return flat


def completions_of(rows, prompt, length):
    tokens = torch.tensor([[*row, *[0] * (length - len(row))] for row in rows]).T
    valid = torch.arange(length)[:, None] < torch.tensor(list(map(len, rows)))
    truncated = torch.tensor([row[-1] != 0 for row in rows])
    return Completions([prompt], torch.zeros(len(rows), dtype=torch.int64), tokens, valid, 0.0 * valid, truncated)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2", "bloom", "opt", "mamba"])
def test_any_architecture_writes_scores_and_learns_as_in_plain_transformers(make_lm, tokenizer, kind, monkeypatch):
    monkeypatch.setattr(PretrainedHead, "min_chunk_rows", 5)
    monkeypatch.setattr(PretrainedHead, "chunk_logits", 1)
    model = make_lm(kind)
    sampler = Sampler(model, Codec(tokenizer))
    completions = sampler.generate(PROMPTS, 4, 6, 0.7, np.random.default_rng(0))
    assert completions.truncated.any() and not completions.truncated.all()
    expected = plain_table(model, completions, 0.7)
    torch.testing.assert_close(completions.log_prob, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(sampler.log_prob(completions, 0.7, at_once=20), expected, atol=1e-4, rtol=0)

    wanted = torch.arange(12) % 5 > 0
    weight = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0)) * wanted
    sampler.backward(completions, wanted, lambda places, log_prob: weight[places] @ log_prob, 0.7, at_once=30)
    found = gradient(model)
    (weight * expected).sum().backward()
    torch.testing.assert_close(found, gradient(model), atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_prompt_is_read_once_and_a_finished_row_no_more(make_lm, tokenizer, kind):
    model, read = make_lm(kind), []
    sampler = Sampler(model, Codec(tokenizer))
    sampler.generate(PROMPTS, 4, 6, 1.0, np.random.default_rng(0))  # The first time, it also tries its decoder.
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: read.append(inputs[0].numel()))
    completions = sampler.generate(PROMPTS, 4, 6, 1.0, np.random.default_rng(0))
    assert read == [3 * 5, *completions.valid[1:].sum(1).tolist()]
    assert all(0 not in ids for ids in completions.ids())


def test_tokens_are_drawn_with_the_probability_that_scores_them(make_lm, tokenizer):
    model = make_lm()
    tokens = Sampler(model, Codec(tokenizer)).generate([[1, 2]], 20_000, 1, 0.5, np.random.default_rng(0)).tokens[0]
    expected = (model(torch.tensor([[1, 2]])).logits[0, -1] / 0.5).softmax(-1)
    torch.testing.assert_close(tokens.bincount() / len(tokens), expected, atol=0.012, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "is_exact"),
    [
        ({"kl_weight": 0}, True),
        ({"kl_weight": 0.7, "temperature": 0.6}, True),
        ({"kl_weight": 0, "average": "sequence"}, False),
        ({"kl_weight": 0, "baseline": "group"}, False),
    ],
)
def test_the_expected_gradient_is_that_of_reward_less_kl(make_lm, tokenizer, options, is_exact):
    config, prompt = Tuning(group_size=2, max_new_tokens=2, kl_everywhere=True, **options), [1, 3]
    model, start = make_lm(), make_lm(seed=1)
    rows = [(0,), *itertools.product(range(1, 7), range(7))]
    every = completions_of(rows, prompt, 2)
    reward = torch.randn(len(rows), generator=torch.Generator().manual_seed(0)).double() + 5
    log_prob, anchor = (plain_table(each, every, config.temperature) for each in (model, start))
    probability, log_ratio = log_prob.sum(0).exp(), log_prob - anchor.detach()
    assert probability.sum().item() == pytest.approx(1)
    (-(probability * (reward - config.kl_weight * log_ratio.sum(0))).sum() / 2).backward()
    exact = gradient(model)

    # Every pair is one group. Each row's weights, averaged over its partners, give the expectation in one pass.
    pairs = torch.cartesian_prod(*[torch.arange(len(rows))] * 2)
    order, chance = pairs.flatten(), probability.detach()[pairs].prod(1).repeat_interleave(2)
    batch = completions_of([rows[row] for row in order], prompt, 2)
    weight = token_weights(batch, reward[None, order], log_ratio.detach()[:, order], config) * chance * len(pairs)
    loss = ClippedLoss(torch.zeros_like(anchor).index_add_(1, order, weight), config.clip)
    Sampler(model, Codec(tokenizer)).backward(every, every.valid[0], loss, config.temperature, at_once=40)
    assert ((gradient(model) - exact).norm() < 1e-3 * exact.norm()) == is_exact


def test_baselines():
    rewards, counted = torch.tensor([[1.0, 2, 6], [0.1, 0.1, 0.1]]), torch.ones(2, 3, dtype=torch.bool)
    assert advantages(rewards, counted, Tuning()).tolist() == [[-3, -1.5, 4.5], [0, 0, 0]]
    assert advantages(rewards, counted, Tuning(baseline="group")).tolist() == [[-2, -1, 3], [0, 0, 0]]
    scaled = advantages(rewards, counted, Tuning(baseline="group", scale_advantages=True))
    torch.testing.assert_close(scaled, torch.tensor([[-2.0, -1, 3], [0, 0, 0]]) / 7**0.5)


def test_a_cut_off_completion_can_be_left_out_of_its_group():
    batch, rewards = completions_of([(0,), (1, 2), (3, 0)], [1], 2), torch.tensor([1.0, 100, 4])
    weight = token_weights(batch, rewards[None], None, Tuning(group_size=3, max_new_tokens=2, skip_truncated=True))
    assert (6 * weight).tolist() == [[-3, 0, 3], [0, 0, 3]]


def test_later_passes_have_the_gradient_of_the_clipped_ratio():
    weight, old = torch.tensor([[1.0, 1, -2, -2, 3]]), torch.full((5,), -1.0)
    loss, places = ClippedLoss(weight, 0.2), (torch.zeros(5, dtype=torch.int64), torch.arange(5))
    loss(places, old.clone().requires_grad_())
    new = (old + torch.tensor([0.5, -0.5, 0.5, -0.5, 0.1])).requires_grad_()
    ratio = (new - old).exp()
    plain = -torch.minimum(ratio * weight, ratio.clamp(0.8, 1.2) * weight).sum()
    torch.testing.assert_close(torch.autograd.grad(loss(places, new), new), torch.autograd.grad(plain, new))
    assert loss.clipped == 2


def test_the_optimizer_is_adam_and_keeps_steps_that_bf16_would_round_away(monkeypatch):
    monkeypatch.setattr(weights, "PIECE", 5)
    torch.manual_seed(0)
    ours, plain = torch.nn.Linear(3, 4), torch.nn.Linear(3, 4)
    plain.load_state_dict(ours.state_dict())
    masters, adam = weights.MasterAdam(ours, Tuning(lr=1e-5)), torch.optim.Adam(plain.parameters(), 1e-5)
    weights.cast(ours, torch.bfloat16)
    for _ in range(5):
        for low, high in zip(ours.parameters(), plain.parameters(), strict=True):
            low.grad = torch.randn_like(low)
            high.grad = low.grad.float()
        assert masters.step() == pytest.approx(float(torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)))
        adam.step()
    torch.testing.assert_close(masters.masters(), dict(plain.state_dict()), atol=1e-7, rtol=0)
