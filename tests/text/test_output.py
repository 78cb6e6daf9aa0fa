import pytest
import torch

from upswing.text import output


def plain(hidden, weight, bias, target, may_end):
    barred = ~may_end[:, None] & (torch.arange(len(bias)) == 0)
    logits = (hidden @ weight.T + bias).masked_fill(barred, -torch.inf)
    return logits.log_softmax(-1).gather(1, target[:, None])[:, 0]


@pytest.mark.parametrize(("choices", "spread"), [(2, 1), (16, 1), (37, 1), (1001, 1), (37, 60)])
def test_values_and_gradients_equal_log_softmax(monkeypatch, choices, spread):
    monkeypatch.setattr(output, "CHUNK_LOGITS", 1)  # 75 rows are then two whole chunks and a part.
    torch.manual_seed(0)
    layer = [
        tensor.requires_grad_()
        for tensor in (spread * torch.randn(75, 5), torch.randn(choices, 5), torch.randn(choices))
    ]
    target = torch.randint(choices, (75,))
    may_end, upstream = (torch.rand(75) < 0.5) | (target == 0), torch.randn(75)
    expected = plain(*layer, target, may_end)

    fused = output.output_log_prob(*layer, target, may_end)
    torch.testing.assert_close(fused, expected, atol=1e-4, rtol=1e-5)
    for loss, plain_loss in (
        (fused @ upstream, expected @ upstream),
        (3 * output.output_nll(*layer, target, may_end), -3 * expected.sum()),
    ):
        torch.testing.assert_close(loss, plain_loss, atol=1e-4, rtol=1e-4)
        gradients = torch.autograd.grad(plain_loss, layer, retain_graph=True)
        torch.testing.assert_close(torch.autograd.grad(loss, layer), gradients, atol=1e-4 * spread, rtol=1e-4)


def test_a_barred_end_has_no_probability():
    arguments = torch.ones(1, 2), torch.ones(3, 2), torch.ones(3), torch.tensor([0]), torch.tensor([False])
    assert output.output_log_prob(*arguments).item() == -torch.inf
