import numpy as np
import pytest
import torch

from upswing.text import head
from upswing.text.head import Head


def plain(layer, hidden, target, may_end, temperature=1.0):
    barred = ~may_end[:, None] & (torch.arange(layer.out_features) == 0)
    logits = (layer(hidden) / temperature).masked_fill(barred, -torch.inf)
    return logits.log_softmax(-1).gather(1, target[:, None])[:, 0]


@pytest.mark.parametrize(("choices", "spread"), [(2, 1), (16, 1), (37, 1), (1001, 1), (37, 60)])
def test_values_and_gradients_equal_log_softmax(monkeypatch, choices, spread):
    monkeypatch.setattr(Head, "chunk_logits", 1)  # 75 rows are then two whole chunks and a part.
    torch.manual_seed(0)
    hidden, layer = (spread * torch.randn(75, 5)).requires_grad_(), torch.nn.Linear(5, choices)
    inputs = [hidden, *map(torch.nn.init.normal_, layer.parameters())]
    target = torch.randint(choices, (75,))
    may_end, upstream = (torch.rand(75) < 0.5) | (target == 0), torch.randn(75)

    fused, expected = Head(layer).log_prob(hidden, target, 1.5, may_end), plain(layer, hidden, target, may_end, 1.5)
    torch.testing.assert_close(fused, expected, atol=1e-4, rtol=1e-5)
    for loss, plain_loss in (
        (fused @ upstream, expected @ upstream),
        (3 * Head(layer).nll(hidden, target, may_end), -3 * plain(layer, hidden, target, may_end).sum()),
    ):
        torch.testing.assert_close(loss, plain_loss, atol=1e-4, rtol=1e-4)
        gradients = torch.autograd.grad(plain_loss, inputs)
        torch.testing.assert_close(torch.autograd.grad(loss, inputs), gradients, atol=1e-4 * spread, rtol=1e-4)


def test_a_barred_end_has_no_probability():
    log_prob = Head(None).log_prob(torch.ones(1, 3), torch.tensor([0]), may_end=torch.tensor([False]))
    assert log_prob.item() == -torch.inf


def test_the_softmax_of_other_devices_agrees_with_the_kernel(monkeypatch):
    rng = torch.Generator().manual_seed(0)
    logits, upstream = 3 * torch.randn(9, 37, generator=rng), torch.randn(9, generator=rng)
    may_end, uniform = torch.arange(9) % 2 == 0, np.linspace(0.001, 0.99, 9)

    def results():
        token, gradient, d_bias = head.draw(logits.clone(), uniform, 0.7, may_end), logits.clone(), torch.zeros(37)
        return token, head.pick(gradient, token, may_end, upstream=upstream, d_bias=d_bias), gradient, d_bias

    kernels = results()
    monkeypatch.setattr(head, "is_plain_memory", lambda _: False)
    torch.testing.assert_close(results(), kernels)
