import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from upswing import UpswingError
from upswing.compat import ding

CASES = json.loads(Path(__file__).with_name("ding-upgo.json").read_text())["cases"]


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


def test_a_mask_over_time_and_batch_is_applied():
    logit, label, mask = torch.randn(2, 3, 4), torch.zeros(2, 3, dtype=torch.long), torch.eye(2, 3)
    assert_close(ding.tb_cross_entropy(logit, label, mask), mask * logit.log_softmax(-1)[..., 0])


@pytest.mark.parametrize("caught", [AssertionError, UpswingError])
@pytest.mark.parametrize("shape", [(2,), (2, 3, 4, 5)])
def test_a_wrong_rank_is_an_assertion_error_too(shape, caught):
    with pytest.raises(caught, match=r"\[T, B, N\]"):
        ding.tb_cross_entropy(torch.zeros(*shape, 6), torch.zeros(shape, dtype=torch.long))
