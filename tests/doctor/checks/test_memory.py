from functools import partial

import pytest
import torch
from torch import nn

from upswing.base.errors import ConfigError
from upswing.doctor import check_memory


class Cell(nn.Module):
    output_size = 6

    def __init__(self, input_size, fault=None):
        super().__init__()
        self.fault, self.gru, self.kept = fault, nn.GRUCell(input_size, 6), 0
        self.norm = nn.BatchNorm1d(6) if fault == "batch norm" else nn.Dropout(0.1)
        self.gate = nn.Parameter(torch.zeros(6))

    def initial_state(self):
        if self.fault == "erases":
            return (self.gate.data.zero_().clone(),)
        if self.fault == "weight":
            return (self.gru.weight_hh.data.zero_(),)
        return {"bare": torch.zeros(6), "batched": (torch.zeros(1, 6),)}.get(self.fault, (torch.zeros(6),))

    def forward(self, x, state):
        hidden = self.gru(x, None if self.fault == "ignores" else self.gate * state[0])
        if self.fault == "mean":
            hidden = hidden - hidden.mean(0)
        if self.fault == "on self":
            hidden = self.kept = hidden + 0.5 * self.kept
        if self.fault == "grows":
            hidden = hidden + 1e3 * state[0]
        return self.norm(hidden), state if self.fault == "returns old" else (hidden,)


@pytest.mark.parametrize(
    ("fault", "codes"),
    [
        (None, []),
        ("bare", ["state-shape"]),
        ("batched", ["state-shape"]),
        ("erases", ["weights-overwritten"]),
        ("weight", ["weights-overwritten", "state-shape"]),
        ("mean", ["state-leak"]),
        ("batch norm", ["state-leak"]),
        ("on self", ["state-leak"]),
        ("ignores", ["state-unused"]),
        ("returns old", ["state-unused"]),
        ("grows", ["non-finite"]),
    ],
)
def test_each_fault_is_named_in_the_cells_own_file(fault, codes):
    findings = check_memory(partial(Cell, fault=fault)).findings
    assert [(finding.code, finding.file) for finding in findings] == [(code, __file__) for code in codes]


def test_the_random_stream_is_left_alone():
    before = torch.get_rng_state()
    check_memory(Cell)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_cell_is_not_a_factory():
    with pytest.raises(ConfigError, match="such as its class"):
        check_memory(Cell(5))
