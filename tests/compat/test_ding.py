import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from upswing import UpswingError
from upswing.compat import ding

CASES = json.loads(Path(__file__).with_name("ding-upgo.json").read_text())["cases"]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_values_and_gradients_are_di_engines(case, dtype):
    data = {key: torch.tensor(value, dtype=dtype) for key, value in case.items() if isinstance(value, list | float)}
    logit, action, mask = data["logit"].requires_grad_(), data["action"].long(), data.get("mask")
    rewards, values = data["rewards"], data["bootstrap_values"]
    assert_close(ding.tb_cross_entropy(logit, action, mask), data["tb_cross_entropy"])
    assert_close(ding.upgo_returns(rewards, values), data["upgo_returns"])

    loss = ding.upgo_loss(logit, data["rhos"].requires_grad_(), action, rewards, values.requires_grad_(), mask)
    loss.backward()
    assert_close((loss, logit.grad), (data["upgo_loss"], data["logit_grad"]))
    assert values.grad is None
    assert data["rhos"].grad is None


def test_returns_are_differentiable_in_both_inputs():
    torch.manual_seed(0)
    inputs = [torch.randn(steps, 3, dtype=torch.float64, requires_grad=True) for steps in (4, 5)]
    assert torch.autograd.gradcheck(ding.upgo_returns, inputs)


def test_the_fused_loss_can_be_scaled_and_differentiated_again():
    torch.manual_seed(0)
    logit, rhos, rewards, values = torch.randn(4, 3, 2, 21), torch.rand(4, 3), torch.randn(4, 3), torch.randn(5, 3)
    action, mask, results = torch.randint(21, (4, 3, 2)), torch.rand(4, 3) < 0.7, []
    for dtype in (torch.float32, torch.float64):  # The second is not fused.
        given = logit.to(dtype).clone().requires_grad_()
        loss = 3 * ding.upgo_loss(given, rhos, action, rewards, values, mask)
        loss.backward(retain_graph=True)
        loss.backward(retain_graph=True)
        torch.autograd.grad(loss, given, create_graph=True)[0].square().sum().backward()
        results.append((loss, given.grad))
    assert_close(*results, check_dtype=False, atol=1e-5, rtol=1e-4)


def test_a_mask_over_time_and_batch_is_applied():
    logit, label, mask = torch.randn(2, 3, 4), torch.zeros(2, 3, dtype=torch.long), torch.eye(2, 3)
    assert_close(ding.tb_cross_entropy(logit, label, mask), mask * logit.log_softmax(-1)[..., 0])


@pytest.mark.parametrize("caught", [AssertionError, UpswingError])
@pytest.mark.parametrize("shape", [(2,), (2, 3, 4, 5)])
def test_a_wrong_rank_is_an_assertion_error_too(shape, caught):
    with pytest.raises(caught, match=r"\[T, B, N\]"):
        ding.tb_cross_entropy(torch.zeros(*shape, 6), torch.zeros(shape, dtype=torch.long))
