import pytest
import torch
from torch import nn
from torch.testing import assert_close

import upswing as up
from tests import toys
from upswing.nn import gtrxl
from upswing.nn.lru import LRU
from upswing.nn.recurrent import GRU, LSTM, RNN, Memory
from upswing.nn.trunk import Steps

MEMORIES = {
    "lstm": up.Network(memory="lstm", memory_size=6),
    "gru": up.Network(hidden=(), memory="gru", memory_size=6, shared=True),
    "mingru": up.Network(memory="mingru", memory_size=6),
    "lru": up.Network(memory="lru", memory_size=6),
    "rnn": up.Network(memory="rnn", memory_size=6),
    "gtrxl": up.Network(memory=up.GTrXL(layers=2, window=3), memory_size=6),
    "gtrxl with qk_norm": up.Network(memory=up.GTrXL(window=3, qk_norm=True), memory_size=6),
    "own": up.Network(memory=toys.Leaky),
    "talking lstm": up.Network(memory="lstm", memory_size=6, comm=up.CommNet()),
    "talking lru": up.Network(memory="lru", memory_size=6, comm=up.CommNet(attention=True)),
    "talking gtrxl": up.Network(memory=up.GTrXL(window=3), memory_size=6, comm=up.CommNet(hops=1)),
}


@pytest.fixture(params=MEMORIES)
def policy(request):
    return toys.policy(MEMORIES[request.param], agents=2)


def run(policy, obs, start, **options):
    start = start[..., None].expand(obs.shape[:3])
    return policy(Steps(obs, start), policy.initial_state(2 * obs.shape[1]), **options)


def test_one_pass_equals_single_steps(policy):
    obs, start = torch.randn(9, 4, 2, 3), torch.zeros(9, 4, dtype=torch.bool)
    start[3, 0] = start[5:7, 1] = start[8, 2] = True
    whole, state, steps = run(policy, obs, start), policy.initial_state(8), []
    for t in range(9):
        steps.append(policy(Steps(obs[t : t + 1], start[t : t + 1, :, None].expand(1, 4, 2)), state))
        state = steps[-1].state
    assert_close(whole.action, torch.cat([step.action for step in steps]))
    assert_close(whole.value, torch.cat([step.value for step in steps]))
    assert_close(whole.state, state)
    assert_close(run(policy, obs, start, carry=False)[:2], whole[:2])


def test_each_episode_equals_its_run_alone_and_depends_on_its_own_past(policy):
    obs, start = torch.randn(6, 3, 2, 3), torch.eye(6, dtype=torch.bool)[:, 1:4]
    together = run(policy, obs, start).value
    for b in range(3):
        alone = run(policy, obs[b + 1 :, b : b + 1], torch.zeros(5 - b, 1, dtype=torch.bool)).value
        assert_close(together[b + 1 :, b : b + 1], alone)
    obs[0] += 1
    changed = (run(policy, obs, start).value - together).abs().amax(-1) > 1e-6
    assert torch.equal(changed, start.cumsum(0) == 0)


@pytest.mark.parametrize("kind", [LSTM, GRU, RNN])
@pytest.mark.parametrize("resets", [0, 0.3, 1])
def test_the_fused_scan_has_the_plain_loops_gradients(kind, resets):
    torch.manual_seed(0)
    cell, x, start = kind(3, 5), torch.randn(11, 4, 3, requires_grad=True), torch.rand(11, 4) < resets
    state, slope = tuple(torch.randn(cell.parts, 4, 5)), torch.randn(11, 4, 5)
    outputs = cell.outputs(x, state, start), Memory.scan(cell, x, state, start)[0]
    assert_close(*((y, *torch.autograd.grad(y, [x, *cell.parameters()], slope)) for y in outputs))
    assert_close(cell.scan(x, state), Memory.scan(cell, x, state))


@torch.no_grad()
def test_an_lru_that_is_steered_back_undoes_its_turns_and_its_still_units_only_sum():
    memory, x = LRU(2, 16), torch.randn(5, 1, 2)
    memory.log_lifetime.fill_(30)
    memory.steer.bias.fill_(10)
    memory.write_first.weight.zero_()
    _, first = memory.scan(x[:1], tuple(part[None] for part in memory.initial_state()))
    _, summed = memory.scan(x[:1].expand(4, 1, 2), first)
    assert_close(summed[0][:, :3], 5 * first[0][:, :3])
    memory.write.weight.zero_()
    _, turned = memory.scan(x, first)
    assert not torch.allclose(turned[0], first[0], atol=0.01)
    memory.steer.bias.fill_(-10)
    assert_close(memory.scan(x, turned)[1], first)


def test_gtrxl_sees_exactly_its_window_also_across_chunks(monkeypatch):
    monkeypatch.setattr(gtrxl, "CHUNK", 3)
    torch.manual_seed(0)
    memory, x = gtrxl.GatedTransformer(2, 8, up.GTrXL(window=4)), torch.randn(10, 1, 2, requires_grad=True)
    y, _ = memory.scan(x, tuple(part[None] for part in memory.initial_state()))
    reach = torch.autograd.grad(y[7].sum(), x)[0].abs().sum((1, 2)) > 0
    assert reach.nonzero().flatten().tolist() == [3, 4, 5, 6, 7]


@pytest.mark.parametrize("qk_norm", [False, True])
def test_longer_queries_and_keys_sharpen_attention_only_without_qk_norm(qk_norm):
    torch.manual_seed(0)
    memory, x = gtrxl.GatedTransformer(2, 8, up.GTrXL(window=4, qk_norm=qk_norm)), torch.randn(10, 1, 2)
    state = tuple(part[None] for part in memory.initial_state())
    before, _ = memory.scan(x, state)
    for weight in memory.blocks[0].project.parameters():
        weight.data[:16] *= 30
    assert torch.allclose(memory.scan(x, state)[0], before, atol=1e-5) == qk_norm


def test_a_gtrxl_step_projects_only_itself():
    memory, rows = gtrxl.GatedTransformer(2, 8, up.GTrXL(window=50)), []
    for module in memory.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(lambda _, given, __: rows.append(given[0].shape[:-1].numel()))
    memory(torch.zeros(3, 2), tuple(part.expand(3, *part.shape) for part in memory.initial_state()))
    assert set(rows) == {3}


@pytest.mark.parametrize(
    ("initial_state", "message"),
    [
        (lambda self: torch.zeros(5), r"tensor of shape \[5\]\. Expected a tuple.*\[5\]"),
        (lambda self: (torch.zeros(1, 5),), r"gives shapes \[\[1, 5\]\], but expected \[\[5\]\]"),
        (lambda self: (torch.zeros(1, 8, 5),), r"gives shapes \[\[1, 8, 5\]\], but expected \[\[5\]\]"),
        (lambda self: (torch.zeros(4),), r"states \[\[3, 4\]\].*Expected \(y \[3, 5\]"),
        (lambda self: (self.mix.weight.data,), r"weight mix.weight, of shape \[5, 64\].*shape \[5\]"),
        (lambda self: (torch.zeros(5, dtype=torch.long),), "int64 tensor of shape .* into floats"),
        (lambda self: (self.mix.bias,), "weight mix.bias"),
    ],
)
def test_a_wrong_initial_state_is_refused_at_construction(initial_state, message):
    cell = type("Cell", (toys.Leaky,), {"initial_state": initial_state})
    with pytest.raises(up.UpswingError, match=message):
        toys.trainer(toys.Counter, network=up.Network(memory=cell))


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (up.Network(memory=lambda size: nn.GRUCell(size, 4)), "GRUCell has no output_size"),
        (up.Network(memory=toys.Leaky(64)), "takes a factory"),
        (up.Network(encoder=lambda space: nn.Linear(7, 4)), r"encoder Linear, given 3 .*\[3, 1\], raises"),
        (up.Network(encoder=lambda space: nn.Flatten(0)), r"returns .*\[3\]\. Expected .*\[3, features\]"),
    ],
)
def test_a_broken_protocol_is_named(network, message):
    with pytest.raises(up.UpswingError, match=message):
        toys.trainer(toys.Counter, network=network)
