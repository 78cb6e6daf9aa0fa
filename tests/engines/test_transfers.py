"""The torch engine stays on its device. On a CPU, that shows in the calls that would cross to a GPU and back."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import upswing as up
from tests import toys
from upswing.engines.torch.transfers import upload, upload_packed

READS = {"item", "tolist", "numpy", "cpu", "__array__", "__bool__", "__float__", "__int__", "__index__"}


class Crossings(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.count = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count["down"] += func.__name__ in READS
        if func.__name__ == "to" and any(isinstance(each, torch.device) for each in args):
            self.count["up"] += not args[0].untyped_storage().resizable()  # Only NumPy's memory is the host's.
        return func(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr("upswing.base.tensors.is_plain_memory", lambda tensor: False)
    monkeypatch.setattr("upswing.engines.torch.engine.upload", upload_packed)


def test_packed_arrays_arrive_as_plain_copies_do():
    numbers = np.arange(30).reshape(5, 6)
    arrays = [numbers[:1, :3] > 0, numbers.T.astype(np.float32), numbers[:0], numbers.astype(np.uint8), numbers[::-2]]
    torch.testing.assert_close(*(each(arrays, torch.device("cpu")) for each in (upload_packed, upload)))


def crossings(objective, memory, steps):
    """In acting, and in learning."""
    trainer = toys.trainer(toys.Random, objective, up.Network((5,), memory=memory), engine="torch", rollout_steps=steps)
    for _ in range(2):
        trainer.step()
    with Crossings() as acting:
        rollout = trainer._state.source.collect()
    with Crossings() as learning:
        toys.learn(trainer, rollout)
    return acting.count, learning.count


@pytest.mark.slow
@pytest.mark.parametrize("memory", [None, "lstm", "gtrxl"])
def test_one_transfer_each_way_for_a_step_and_one_read_for_an_update(memory):
    short, long = crossings(up.PPO(epochs=1, minibatches=1), memory, 4), crossings(up.PPO(epochs=3), memory, 9)
    assert long[0] - short[0] == {"up": 5, "down": 5}
    assert long[1]["down"] == short[1]["down"] == 1
    assert abs(long[1]["up"] - short[1]["up"]) <= 1  # Truncations need an index of their own.


@pytest.mark.slow
@pytest.mark.parametrize(
    "objective", [up.IMPALA(upgo_weight=1), up.AWR(batches=3), up.Reinforce(), up.PPO(value_clip=1)]
)
def test_every_objective_reads_back_once(objective):
    assert crossings(objective, None, 4)[1]["down"] == 1


def test_target_kl_reads_back_once_an_epoch():
    assert crossings(up.PPO(epochs=3, target_kl=9), None, 4)[1]["down"] == 3 + 1


@pytest.mark.parametrize("memory", [None, "gru"])
def test_bf16_keeps_float32_weights_and_nearly_the_same_update(memory, monkeypatch):
    monkeypatch.setattr("upswing.training.setup.has_bf16", lambda device: True)
    network = up.Network((16,), memory=memory)
    exact, rough = (
        toys.trainer(toys.Random, up.PPO(epochs=1), network, engine="torch", precision=each)
        for each in ("float32", "bf16")
    )
    losses = [trainer.step()["value_loss"] for trainer in (exact, rough)]
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.05)
    assert {weight.dtype for weight in rough.policy.parameters()} == {torch.float32}


def test_hardware_without_bf16_is_named(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    with pytest.warns(up.UpswingWarning, match="no bf16 arithmetic"):
        assert toys.trainer(toys.Random, precision="bf16").engine_name == "native"
