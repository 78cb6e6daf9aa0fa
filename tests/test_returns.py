"""Each estimator against its paper's sum, written forward in time and with no recursion on arrays."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from upswing import UpswingError, returns

GAMMA, LAM = 0.9, 0.7
ESTIMATORS = {
    "gae": lambda *steps: returns.gae(*steps[:5], gamma=GAMMA, lam=LAM),
    "lambda": lambda *steps: returns.lambda_returns(*steps[:5], gamma=GAMMA, lam=LAM),
    "upgo": lambda *steps: returns.upgo(*steps[:5], gamma=GAMMA),
    "vtrace target": lambda *steps: returns.vtrace(*steps, gamma=GAMMA, lam=LAM, rho_max=1.3, c_max=0.8)[0],
    "vtrace advantage": lambda *steps: returns.vtrace(*steps, gamma=GAMMA, lam=LAM, rho_max=1.3, c_max=0.8)[1],
}
every_estimator = pytest.mark.parametrize("name", ESTIMATORS)
seeds = st.integers(0, 2**32)


def trajectory(seed, shape=(17, 19)):
    """reward, value, next_value, terminated, truncated, log_ratio. Some steps have both flags."""
    rng = np.random.default_rng(seed)
    reward, value, final_value, log_ratio = rng.normal(size=(4, *shape))
    terminated, truncated = rng.random((2, *shape)) < 0.15
    next_value = np.where(terminated | truncated, final_value, np.roll(value, -1, 0))
    return [reward, value, next_value, terminated, truncated, log_ratio]


def by_the_paper(name, t, reward, value, next_value, terminated, truncated, log_ratio):
    end = next(k for k in range(t, len(reward)) if terminated[k] or truncated[k] or k == len(reward) - 1)
    after = np.where(terminated, 0, next_value)
    error = reward + GAMMA * after - value

    def n_step(last):
        return sum(GAMMA ** (k - t) * reward[k] for k in range(t, last + 1)) + GAMMA ** (last + 1 - t) * after[last]

    def target(s):
        rho, c = np.minimum(1.3, np.exp(log_ratio)), LAM * np.minimum(0.8, np.exp(log_ratio))
        return value[s] + sum(GAMMA ** (k - s) * np.prod(c[s:k]) * rho[k] * error[k] for k in range(s, end + 1))

    if name == "gae":
        return sum((GAMMA * LAM) ** (k - t) * error[k] for k in range(t, end + 1))
    if name == "lambda":
        return (1 - LAM) * sum(LAM ** (k - t) * n_step(k) for k in range(t, end)) + LAM ** (end - t) * n_step(end)
    if name == "upgo":
        return n_step(next(k for k in range(t, end + 1) if k == end or error[k + 1] < 0))
    if name == "vtrace target":
        return target(t)
    q = after[t] if t == end else (1 - LAM) * after[t] + LAM * target(t + 1)
    return min(1.3, np.exp(log_ratio[t])) * (reward[t] + GAMMA * q - value[t])


@every_estimator
def test_equals_the_papers_sum(name):
    steps = trajectory(0)
    expected = [[by_the_paper(name, t, *(part[:, b] for part in steps)) for b in range(19)] for t in range(17)]
    assert_allclose(ESTIMATORS[name](*steps), expected, atol=1e-12)


@every_estimator
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_compiled_scan_and_plain_torch_agree_on_strided_tensors_and_change_nothing(name, dtype):
    arrays = trajectory(1, (5, 7, 6))
    steps = [torch.tensor(part.T.copy()).to(dtype).permute(2, 1, 0)[..., ::2] for part in arrays]
    before = [part.clone() for part in steps]
    compiled = ESTIMATORS[name](*steps)
    plain = ESTIMATORS[name](steps[0].clone().requires_grad_(), *steps[1:])
    assert compiled.dtype == plain.dtype == dtype
    assert plain.requires_grad
    assert_allclose(compiled, ESTIMATORS[name](*arrays)[..., ::2], atol=1e-5)
    assert_allclose(compiled, plain.detach(), atol=1e-5)
    assert all(map(torch.equal, steps, before))


@every_estimator
def test_gradients_are_right(name):
    reward, value, next_value, *ends, log_ratio = map(torch.tensor, trajectory(2, (5, 2)))
    inputs = [part.requires_grad_() for part in (reward, value, next_value, log_ratio)]
    assert torch.autograd.gradcheck(lambda *given: ESTIMATORS[name](*given[:3], *ends, given[3]), inputs)


@pytest.mark.slow
@every_estimator
def test_under_torch_compile_and_on_another_device(name):
    steps = [torch.tensor(part) for part in trajectory(3, (4, 3))]
    compiled = torch.compile(ESTIMATORS[name], backend="eager", fullgraph=True)
    assert_allclose(compiled(*steps), ESTIMATORS[name](*steps), atol=1e-12)
    assert ESTIMATORS[name](*(part.to("meta") for part in steps)).shape == (4, 3)


@every_estimator
@given(seeds, st.integers(1, 6), st.integers(1, 6), st.sampled_from([3, 4]))
def test_joined_episodes_equal_separate_ones(name, seed, first, second, flag):
    episodes = trajectory(seed, (first,)), trajectory(seed + 1, (second,))
    episodes[0][flag][-1] = True
    joined = ESTIMATORS[name](*map(np.concatenate, zip(*episodes, strict=True)))
    assert_allclose(joined, np.concatenate([ESTIMATORS[name](*episode) for episode in episodes]), atol=1e-12)


@given(seeds, st.floats(0, 1), st.floats(0, 1))
def test_vtrace_on_policy_is_the_lambda_return(seed, gamma, lam):
    *steps, log_ratio = trajectory(seed)
    target, advantage = returns.vtrace(*steps, 0 * log_ratio, gamma=gamma, lam=lam)
    assert_allclose(target, returns.lambda_returns(*steps, gamma=gamma, lam=lam), atol=1e-12)
    assert_allclose(advantage, returns.gae(*steps, gamma=gamma, lam=lam), atol=1e-12)


@every_estimator
@given(seeds, st.sampled_from([np.nan, np.inf, 1e30]))
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_junk_after_an_end_changes_nothing(name, seed, junk):
    steps = trajectory(seed)
    steps[4][8] = True
    clean = ESTIMATORS[name](*steps)
    steps[2][steps[3]] = junk
    for part in (0, 1, 2, 5):
        steps[part][9:] = junk
    assert_allclose(ESTIMATORS[name](*steps)[:9], clean[:9], atol=1e-12)


def test_truncation_keeps_the_bootstrap_and_termination_drops_it():
    one, terminated = np.ones((1, 3)), np.array([[False, True, True]])
    steps = one, 0 * one, 10 * one, terminated, np.array([[True, False, True]])
    assert_allclose(returns.lambda_returns(*steps, gamma=0.9, lam=0.5), [[10, 1, 1]])
    assert_allclose(returns.upgo(*steps, gamma=0.9), [[10, 1, 1]])
    assert_allclose(returns.vtrace(*steps, 0 * one, gamma=0.9)[0], [[10, 1, 1]])


def test_no_advantage_leaks_from_the_next_episode():
    value, never = np.array([1.0, 1, 100, 100]), np.zeros(4, bool)
    assert not returns.gae(0 * value, value, value, never, np.arange(4) == 1, gamma=1, lam=1).any()


def test_whole_numbers_and_empty_inputs_work():
    reward, zeros = torch.tensor([1, 2]), torch.zeros(2, dtype=torch.long)
    assert returns.gae(reward, zeros, zeros, zeros, zeros, gamma=0.5, lam=1).tolist() == [2, 2]
    assert returns.upgo(*[torch.zeros(0, 3)] * 5).shape == (0, 3)


@pytest.mark.parametrize(
    ("place", "wrong", "message"),
    [
        (1, np.zeros((17, 19, 1)), r"value has shape \[17, 19, 1\].*\[17, 19\]"),
        (3, torch.zeros(17, 19), "terminated is a Tensor"),
    ],
)
def test_a_mismatch_is_named(place, wrong, message):
    steps = trajectory(0)
    steps[place] = wrong
    with pytest.raises(UpswingError, match=message):
        ESTIMATORS["gae"](*steps)


def test_a_discount_above_one_is_refused():
    with pytest.raises(UpswingError, match="between 0 and 1"):
        returns.upgo(*trajectory(0)[:5], gamma=99)
