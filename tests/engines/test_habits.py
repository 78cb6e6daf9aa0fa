"""Whatever is done to a policy between steps, the native engine follows it as torch does, or it is refused by name."""

import copy
import io
import os
import pickle
import random
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import upswing as up
from tests import toys

OBSERVATION = np.float32([0.6, -0.8, 2.0])


class Scaled(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layers, self.gain = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.0), nn.Tanh()), 0.5
        self.register_buffer("shift", torch.zeros(3))

    def forward(self, x):
        return self.layers(x - self.shift) * self.gain


def own(policy):
    return policy.actor.encoder.module


def sent_away(thing):
    """As to another process, which moves every tensor to shared memory."""
    ForkingPickler.loads(ForkingPickler.dumps(thing))


def saved_and_loaded(policy, **options):
    torch.save({name: 0.9 * value for name, value in policy.state_dict().items()}, file := io.BytesIO())
    policy.load_state_dict(torch.load(io.BytesIO(file.getvalue())), **options)


def transposed_in_memory(weight):
    weight.data = weight.data.T.contiguous().T


def stepped_by_sgd(policy):
    policy.zero_grad()
    policy.distribution(OBSERVATION[None])[1].sum().backward()
    with torch.no_grad():
        for weight in policy.parameters():
            weight -= 0 if weight.grad is None else 1e-4 * weight.grad


HABITS = {
    "send": sent_away,
    "send the state": lambda policy: sent_away(policy.state_dict()),
    "share": lambda policy: policy.share_memory(),
    "copy": lambda policy: (copy.deepcopy(policy), pickle.dumps(policy.state_dict())),
    "round trip": lambda policy: policy.double().float(),
    "halve": lambda policy: policy.half().float(),
    "load": saved_and_loaded,
    "write": lambda policy: policy.actor.dense[0].weight.data.mul_(0.8),
    "write by NumPy": lambda policy: policy.action_head.linear.bias.detach().numpy().fill(0.2),
    "new data": lambda policy: nn.utils.vector_to_parameters(1.1 * toys.weights(policy), policy.parameters()),
    "transpose": lambda policy: transposed_in_memory(policy.actor.dense[0].weight),
    "new buffer": lambda policy: setattr(policy.inputs, "mean", policy.inputs.mean + 0.3),
    "new own buffer": lambda policy: setattr(own(policy), "shift", own(policy).shift + 0.3),
    "write a buffer": lambda policy: own(policy).shift.sub_(0.2),
    "attribute": lambda policy: setattr(own(policy), "gain", own(policy).gain + 0.4),
    "freeze": lambda policy: own(policy).requires_grad_(False),
    "thaw": lambda policy: policy.requires_grad_(True),
    "train mode": lambda policy: policy.train(),
    "eval mode": lambda policy: policy.eval(),
    "own optimizer": stepped_by_sgd,
    "activation": lambda policy: policy.actor.dense.__setitem__(1, nn.ReLU()),
    "append": lambda policy: policy.actor.dense.append(nn.Softsign()),
    "patch": lambda policy: setattr(own(policy).layers[2], "forward", torch.sin),
    "hook": lambda policy: own(policy).register_forward_hook(halved),
    "gradient hook": lambda policy: policy.action_head.linear.weight.register_hook(torch.neg),
}
REFUSED = {
    "double": lambda policy: policy.double(),
    "assign": lambda policy: saved_and_loaded(policy, assign=True),
    "new head": lambda policy: setattr(policy, "value_head", nn.Linear(6, 1)),
    "parametrize": lambda policy: parametrize.register_parametrization(policy.value_head, "bias", nn.Tanh()),
    "prune": lambda policy: prune.l1_unstructured(policy.value_head, "weight", 2),
}


def halved(module, given, result):
    return result / 2


def make(engine, memory=None, **options):
    network = up.Network((6,), encoder=Scaled, memory=memory, memory_size=6)
    objective = up.PPO(epochs=2, minibatches=2)
    return toys.trainer("upswing/Pendulum-v1", objective, network, engine=engine, **options)


def habits_of(seed):
    """The first seeds go through all of them. A hook ends the native engine's part, so it comes last."""
    names = list(HABITS)
    chosen = names[seed::6] if seed < 6 else random.Random(seed).choices(names, k=6)
    return sorted(random.Random(seed).sample(chosen, len(chosen)), key=lambda name: "hook" in name)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_HABITS", "8"))))
def test_the_native_engine_follows_as_torch_does(seed):
    trainers = [make(engine, "gru" if seed % 3 == 2 else None) for engine in ("auto", "torch")]
    agents = [trainer.agent() for trainer in trainers]
    for name in habits_of(seed):
        found = []
        for trainer, agent in zip(trainers, agents, strict=True):
            trainer.step()
            agent.act(OBSERVATION)
            HABITS[name](trainer.policy)
            HABITS[name](agent.policy)
            trainer.step()
            actions = [each.act(OBSERVATION) for each in (agent, trainer.agent())]
            found.append([value.clone() for value in trainer.policy.state_dict().values()] + actions)
        torch.testing.assert_close(*found, atol=2e-4, rtol=1e-3, msg=lambda text, name=name: f"{name}: {text}")
        assert trainers[0].engine_name == ("torch" if "hook" in name else "native")


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["native", "torch"])
@pytest.mark.parametrize("name", REFUSED)
def test_what_an_optimizer_cannot_follow_is_refused_before_any_step(engine, name):
    trainer = make(engine)
    trainer.step()
    REFUSED[name](trainer.policy)
    with pytest.raises(up.UpswingError, match=r"policy's (parameter )?\w+\.[\w.]+ was"):
        trainer.step()
    assert trainer.steps == 16


@pytest.mark.parametrize("name", ["activation", "append"])
def test_a_run_is_never_saved_with_layers_that_it_would_not_load(name, tmp_path):
    trainer = make("native", run_dir=tmp_path / "run")
    trainer.step()
    before = copy.copy(trainer.policy.actor.dense._modules)
    HABITS[name](trainer.policy)
    for refused in (trainer.step, trainer.save):
        with pytest.raises(up.UpswingError, match=r"has (ReLU|Softsign) at actor.dense.\d, where its settings build"):
            refused()
    trainer.policy.actor.dense._modules = before
    assert up.load(trainer.save(), network=trainer.policy.network).act(OBSERVATION) == trainer.agent().act(OBSERVATION)


def test_an_agent_that_was_sent_away_scores_the_same_on_both_sides():
    agent = make("native").agent()
    before = up.evaluate(agent, "upswing/Pendulum-v1", episodes=2, seed=0).mean
    for each in (ForkingPickler.loads(ForkingPickler.dumps(agent)), agent):
        assert up.evaluate(each, "upswing/Pendulum-v1", episodes=2, seed=0).mean == before
