import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical
from torch.testing import assert_close

from upswing import UpswingError, losses, returns
from upswing.losses.scoring import plain_scores, weighted_log_prob

T, B, S, N = 5, 3, 2, 7


def sample(sub_actions=False):
    torch.manual_seed(0)
    shape = (T, B, S) if sub_actions else (T, B)
    numbers = dict(zip(("advantage", "reward", "value", "next_value"), torch.randn(4, T, B), strict=True))
    flags = dict(zip(("terminated", "truncated"), torch.rand(2, T, B) < 0.2, strict=True))
    old = -2.0 * (S if sub_actions else 1) + 0.5 * torch.randn(T, B)
    return {"logits": torch.randn(*shape, N), "action": torch.randint(N, shape), "old_log_prob": old} | numbers | flags


STEPS = ("reward", "value", "next_value", "terminated", "truncated")
LOSSES = {
    "reinforce": (losses.reinforce_loss, ("advantage",), {}),
    "awr": (losses.awr_loss, ("advantage",), {"beta": 0.4}),
    "ppo": (losses.ppo_loss, ("advantage", "old_log_prob"), {}),
    "upgo": (losses.upgo_loss, (*STEPS, "old_log_prob"), {"gamma": 0.9}),
    "vtrace": (lambda **given: losses.vtrace_loss(**given).policy, (*STEPS, "old_log_prob"), {"gamma": 0.9}),
}
every_loss = pytest.mark.parametrize("name", LOSSES)


def run(name, data, **more):
    function, names, options = LOSSES[name]
    logits = data["logits"].clone().requires_grad_()
    loss = function(logits=logits, action=data["action"], **{key: data[key] for key in names}, **options, **more)
    return loss, torch.autograd.grad(loss, logits)[0]


def by_hand(name, data):
    logits = data["logits"].clone().requires_grad_()
    log_prob = Categorical(logits=logits).log_prob(data["action"]).reshape(T, B, -1).sum(-1)
    ratio, advantage, steps = (log_prob - data["old_log_prob"]).exp(), data["advantage"], [data[key] for key in STEPS]
    fixed = ratio.detach()
    terms = {
        "reinforce": advantage * log_prob,
        "awr": ((advantage - advantage.mean()) / advantage.std(correction=0) / 0.4).exp().clamp(max=20) * log_prob,
        "ppo": torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage),
        "upgo": fixed.clamp(max=1) * (returns.upgo(*steps, gamma=0.9) - data["value"]) * log_prob,
        "vtrace": returns.vtrace(*steps, fixed.log(), gamma=0.9)[1] * log_prob,
    }
    loss = -terms[name].mean()
    return loss, torch.autograd.grad(loss, logits)[0]


@every_loss
@pytest.mark.parametrize("sub_actions", [False, True])
def test_value_and_gradient(name, sub_actions):
    assert_close(run(name, sample(sub_actions)), by_hand(name, sample(sub_actions)))


@every_loss
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("sub_actions", [False, True])
def test_junk_in_invalid_slots_equals_leaving_them_out(name, sub_actions, dtype):
    data = {key: part.to(dtype) if part.is_floating_point() else part for key, part in sample(sub_actions).items()}
    loss, gradient = run(name, {key: part[:3] for key, part in data.items()})
    for part in data.values():
        part[3:] = math.nan if part.is_floating_point() else -100
    masked_loss, masked_gradient = run(name, data, valid=(torch.arange(T) < 3)[:, None].expand(T, B))
    assert_close((masked_loss, masked_gradient[:3]), (loss, gradient))
    assert not masked_gradient[3:].any()


def test_a_mask_on_sub_actions_drops_only_those():
    data = sample(sub_actions=True)
    first_only = data | {"logits": data["logits"][:, :, 0], "action": data["action"][:, :, 0]}
    valid = (torch.arange(S) == 0).expand(T, B, S)
    assert_close(run("reinforce", data, valid=valid)[0], run("reinforce", first_only)[0])


@given(st.integers(1, 70), st.sampled_from([0.01, 1.0, 300.0]))
def test_the_fused_pass_agrees_with_its_twin(choices, scale):
    torch.manual_seed(choices)
    logits, action = scale * torch.randn(choices, 6, 3).permute(2, 1, 0), torch.randint(choices, (3, 6))
    logits = logits.masked_fill(torch.rand(logits.shape) < 0.2, -math.inf).scatter(-1, action[..., None], 0.5)
    slopes, results = tuple(torch.randn(2, 3, 6)), []
    for function in (losses.log_prob_and_entropy, plain_scores):
        given = logits.clone().requires_grad_()
        scores = function(given, action)
        results.append((*scores, *torch.autograd.grad(scores, given, slopes)))
    assert_close(*results, atol=1e-5, rtol=1e-4)


def test_second_derivatives_and_function_transforms_work():
    logits, action = torch.randn(4, 3, requires_grad=True), torch.tensor([0, 2, 1, 1])
    ours, plain = (lambda x, f=f: f(x, action)[0].sum() for f in (losses.log_prob_and_entropy, plain_scores))
    assert_close(torch.autograd.functional.hessian(ours, logits), torch.autograd.functional.hessian(plain, logits))
    assert_close(torch.func.grad(ours)(logits), torch.func.grad(plain)(logits))


def test_the_only_legal_action_is_certain():
    mask = torch.tensor([[0, 1, 0]])
    log_prob, entropy = losses.log_prob_and_entropy(torch.randn(1, 3), torch.tensor([1]), action_mask=mask)
    assert (log_prob.item(), entropy.item()) == (0, 0)


@pytest.mark.parametrize(("mask", "message"), [([0.0, -math.inf], "negative"), ([0, 0], r"action\[0\] is one that")])
def test_a_mask_that_does_not_fit_the_action_is_named(mask, message):
    with pytest.raises(UpswingError, match=message):
        losses.log_prob(torch.zeros(1, 2), torch.tensor([1]), action_mask=torch.tensor([mask]))


@pytest.mark.parametrize(
    ("advantage", "message"), [(torch.zeros(T), r"has shape \[5\]"), (torch.zeros(T, B).numpy(), "ndarray")]
)
def test_an_advantage_of_the_wrong_form_is_named(advantage, message):
    with pytest.raises(UpswingError, match=message):
        run("reinforce", sample() | {"advantage": advantage})


def test_a_huge_log_ratio_stays_finite():
    data = sample() | {"advantage": -torch.ones(T, B), "old_log_prob": torch.full((T, B), -100.0)}
    assert all(part.isfinite().all() for part in run("ppo", data))


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("advantage", [[-200.0, -201.0], [200.0, 0.0]])
def test_awr_weights_survive_extreme_advantages(advantage, standardize):
    weight = losses.awr_weights(torch.tensor(advantage), beta=0.05, standardize=standardize)
    assert 1 <= weight[0] <= 20.001
    assert 0 <= weight[1] <= 1
    assert losses.effective_sample_share(weight) < 0.56


def test_equal_advantages_give_equal_weights():
    assert losses.awr_weights(torch.full((65,), 0.1), beta=0.05).tolist() == [1] * 65


def test_the_vtrace_value_loss_trains_the_value_towards_a_fixed_target():
    data = sample()
    del data["advantage"]
    value, logits = data["value"].requires_grad_(), data["logits"].requires_grad_()
    log_ratio = losses.log_prob(logits, data["action"]) - data["old_log_prob"]
    target = returns.vtrace(*(data[key] for key in STEPS), log_ratio, gamma=0.9)[0]
    losses.vtrace_loss(**data, gamma=0.9).value.backward()
    assert_close(value.grad, (value - target) / (T * B))


@every_loss
def test_shapes_that_would_broadcast_are_refused(name):
    data = {key: part if key in ("logits", "action") else part[..., None] for key, part in sample().items()}
    with pytest.raises(UpswingError, match=r"has shape \[5, 3, 1\].*\[5, 3\]"):
        run(name, data)


def test_logits_without_a_graph_are_named_unless_none_is_wanted():
    data = sample()
    arguments = data["logits"], data["action"], data["advantage"]
    with pytest.raises(UpswingError, match="no graph"):
        losses.reinforce_loss(*arguments)
    expected = by_hand("reinforce", data)[0]
    with torch.no_grad():
        assert_close(losses.reinforce_loss(*arguments), expected)


@pytest.mark.parametrize("action", [-1, 3])
def test_an_action_out_of_range_is_named(action):
    with pytest.raises(UpswingError, match=rf"action\[1\] is {action}"):
        losses.log_prob(torch.zeros(2, 3), torch.tensor([0, action]))


@pytest.mark.parametrize("choices", [1, 2, 8, 19, 24, 25, 70])
@pytest.mark.parametrize("rows", [3, 32, 77])
def test_the_fused_sum_equals_the_plain_one_at_any_width(rows, choices):
    generator = torch.Generator().manual_seed(0)
    logits = 1000 + 5 * torch.randn(rows, choices, generator=generator)
    logits[0, 1:] = -torch.inf
    action, weight = torch.randint(choices, (rows,), generator=generator), torch.randn(rows, generator=generator)
    action[0] = 0
    logits.requires_grad_()
    fused = weighted_log_prob(logits, action, weight.numpy())
    plain = plain_scores(logits, action)[0] @ weight
    assert_close(fused, plain, atol=1e-4, rtol=1e-5)
    assert_close(*(torch.autograd.grad(each, logits) for each in (fused, plain)))
