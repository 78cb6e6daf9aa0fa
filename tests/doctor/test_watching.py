"""Watching changes nothing, leaves nothing behind, and keeps only so much."""

import gc
import pickle
import random
import runpy
import threading
import weakref
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import distributions, nn
from torch.autograd import Variable
from torch.optim import optimizer as optimizers

from upswing.base.errors import ConfigError
from upswing.doctor import watch
from upswing.doctor.tracing import history
from upswing.doctor.tracing.provenance import Node

PROGRAMS = Path(__file__).parent / "corpus" / "programs"


def train(updates, *, clear=True):
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(updates):
        if clear:
            optimizer.zero_grad()
        model(torch.randn(4, 3)).square().mean().backward()
        optimizer.step()


def codes(report):
    return [finding.code for finding in report.findings]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo_single_file", "sac", "language_model", "classifier", "sequence_reward"])
def test_weights_and_random_streams_are_the_same_to_the_bit(name):
    def run(context):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        with context():
            names = runpy.run_path(str(PROGRAMS / f"{name}.py"))
        models = [value for value in names.values() if isinstance(value, nn.Module)]
        weights = torch.cat([weight.flatten() for model in models for weight in model.parameters()])
        return weights.tolist(), random.random(), np.random.random(), torch.rand(1).item()

    assert run(watch) == run(nullcontext)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_transformer_keeps_its_fused_path():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 8)
    padding = torch.arange(5) >= torch.tensor([[3], [5]])
    with torch.no_grad():
        plain = encoder(x, src_key_padding_mask=padding)
        with watch():
            assert torch.equal(encoder(x, src_key_padding_mask=padding), plain)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4)

    def forward(self, x):
        return self.lstm(x)[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "compiler",
    [
        lambda model, x: torch.jit.script(model),
        lambda model, x: torch.compile(model, backend="eager"),
        lambda model, x: torch.export.export(model, (x,)).module(),
    ],
)
def test_a_compiled_model_still_runs(compiler):
    model, x = Recurrent(), torch.randn(5, 2, 3)
    with watch() as report:
        output = compiler(model, x)(x)
    assert torch.allclose(output, model(x), atol=1e-6)
    assert report.findings == []


def test_a_watched_tensor_carries_no_mark():
    with watch():
        tensor = nn.Linear(2, 2)(torch.ones(2)).detach()
    assert vars(pickle.loads(pickle.dumps(tensor))) == {}


class Failing(torch.optim.SGD):
    def step(self):
        raise ZeroDivisionError


@pytest.mark.parametrize("block", [lambda: 1 / 0, lambda: Failing(nn.Linear(1, 1).parameters()).step()])
def test_nothing_is_left_behind(block):
    def state():
        patched = (
            distributions.Normal,
            nn.LSTM,
            nn.TransformerEncoder,
            type(Variable),
            torch.optim.Optimizer,
        )
        hooks = (optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks)
        return [
            *(dict(vars(kind)) for kind in patched),
            *map(dict, hooks),
            torch._C._len_torch_function_stack(),
        ]

    before = state()
    with pytest.raises(ZeroDivisionError), watch():
        assert state() != before
        block()
    assert state() == before


def test_no_tensor_is_kept_alive():
    with watch():
        model = nn.Linear(3, 3)
        output = model(torch.ones(3)).softmax(0)
        output[0].log().backward()
        references = [weakref.ref(output), weakref.ref(model.weight)]
        del model, output
        gc.collect()
        assert [reference() for reference in references] == [None, None]


@pytest.mark.slow
def test_an_endless_history_is_forgotten(monkeypatch):
    monkeypatch.setattr(history, "REMEMBERED_OPERATIONS", 200)
    with watch(), torch.no_grad():
        layer, state = nn.Linear(2, 2), torch.ones(2)
        gc.collect()
        for _ in range(4000):
            state = layer(state).tanh()
        assert sum(type(thing) is Node for thing in gc.get_objects()) < 2000


def test_updates_ends_the_block():
    steps = []
    with watch(updates=5) as report:
        handle = optimizers.register_optimizer_step_pre_hook(lambda *_: steps.append(1))
        train(10**9, clear=False)
    handle.remove()
    assert (len(steps), codes(report)) == (5, ["stale-gradient"])


def test_updates_ends_a_loop_that_never_steps():
    with watch(updates=1) as report:
        model = nn.Linear(3, 1)
        _ = torch.optim.SGD(model.parameters())
        while True:
            model(torch.ones(3)).backward()
    assert codes(report) == ["not-optimized"]


def test_updates_must_be_positive():
    with pytest.raises(ConfigError, match="updates"), watch(updates=0):
        pass


def test_an_error_passes_through_with_the_report_under_it():
    with pytest.raises(RuntimeError, match="does not require grad") as caught, watch() as report:
        nn.Linear(2, 1)(torch.ones(2)).detach().backward()
    assert codes(report) == ["detached-graph"]
    assert "[detached-graph]" in caught.value.__notes__[0]


def test_a_model_built_before_the_block_is_understood():
    model = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 1)])
    optimizer = torch.optim.SGD(model[0].parameters())
    with watch() as report:
        model[1](model[0](torch.ones(3))).backward()
        optimizer.step()
    assert codes(report) == ["not-optimized"]


def test_another_thread_is_not_watched():
    with watch() as report:
        thread = threading.Thread(target=train, args=(5,), kwargs={"clear": False})
        thread.start()
        thread.join()
    assert report.findings == []


def test_what_cannot_be_inspected_still_runs():
    with watch() as report:
        result = torch.vmap(torch.exp)(torch.zeros(2, 3))
    assert result.tolist() == [[1.0] * 3] * 2
    assert "could not be inspected" in report.notes[0]


def test_an_overflow_is_traced_to_the_first_one_and_its_growth():
    with watch() as report:
        layer, state = nn.Linear(2, 2), torch.tensor([1.0, -1.0])
        for _ in range(70):
            state = layer(state * 0) + state * 8
    (finding,) = report.findings
    assert "`mul` is the first operation to overflow" in finding.message
    assert "growing about 8x a pass" in finding.message
