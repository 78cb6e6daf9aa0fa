import numpy as np
import pytest

import upswing as up
from upswing.base.settings import from_json


def test_lists_and_numpy_numbers_become_plain_values():
    assert up.Network(hidden=[np.int64(3), 4.0]) == up.Network(hidden=(3, 4))
    assert type(up.PPO(lr=np.float32(0.5), epochs=1e1).epochs) is int


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: up.PPO(epochs=2.5), "PPO.epochs must be a whole number"),
        (lambda: up.PPO(epochs=True), "whole number"),
        (lambda: up.AWR(beta=0), "AWR.beta must be above 0"),
        (lambda: up.Network(hidden=64), "must be a tuple"),
        (lambda: up.Network(hidden=(64, 0)), "at least 1"),
        (lambda: up.Network(memory="LSTM"), "one of 'auto', 'lru', 'lstm'"),
        (lambda: up.Network(memory="gtrxl", memory_size=7), "heads must divide"),
        (lambda: from_json(up.PPO, {"warp": 9}), "no option 'warp'"),
    ],
)
def test_a_bad_value_is_named(make, message):
    with pytest.raises(up.UpswingError, match=message):
        make()
